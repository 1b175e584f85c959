"""Checks what must hold in any training run, while the job runs."""
