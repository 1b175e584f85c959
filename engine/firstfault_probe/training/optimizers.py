"""What an optimizer holds, and what kind it is."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def rate_of(optimizer: Optimizer) -> float | None:
    """The highest learning rate of its groups, or None where one is no plain number."""
    rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    return max(rates) if rates and all(isinstance(rate, (int, float)) for rate in rates) else None


def is_torchs(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own, of which we know that they apply the gradients and nothing else."""
    return type(optimizer).__module__.startswith("torch.optim.")
