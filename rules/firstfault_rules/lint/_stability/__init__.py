"""What the rules for unstable formulas share: how a value was made, where its gradient goes, and their fixes."""
