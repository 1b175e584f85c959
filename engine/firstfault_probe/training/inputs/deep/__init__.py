"""The checks of `--deep`, which run a batch again on a copy of the model."""
