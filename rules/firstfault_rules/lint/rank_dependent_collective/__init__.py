"""rank-dependent-collective, and the calls that are collectives."""
