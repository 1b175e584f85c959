"""Keeps secrets out of reports, and on request the names of users and hosts."""
