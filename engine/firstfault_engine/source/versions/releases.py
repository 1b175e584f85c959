"""Versions as the fixes need them."""

Release = tuple[int, int]  # major and minor
