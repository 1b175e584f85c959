"""Whether an optimizer's step cannot make an Inf or a NaN, so that its ten operations a weight need no watching."""

from __future__ import annotations

import weakref

import torch
from torch.optim import Optimizer

from firstfault_probe.tensors import WIDE_FLOATS, is_dense

# Adam squares a gradient, which fp32 and bf16 can do up to 1e19, and divides by at least eps.
LARGEST_GRADIENT = 1e12
SMALLEST_EPS = 1e-20


class SafeUpdates:
    def __init__(self) -> None:
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def is_safe(self, optimizer: Optimizer) -> bool:
        """True only for torch's own Adam on a CPU, with ordinary settings and gradients."""
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        if optimizer not in self._watched:  # Its first step shows whether the weights and a loaded state are finite.
            self._watched.add(optimizer)
            return False
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return False
        gradients = []
        for group in optimizer.param_groups:
            shares = [group["lr"], group["weight_decay"], *group["betas"]]
            if not (all(0 <= share < 1 for share in shares) and SMALLEST_EPS <= group["eps"] < 1):
                return False
            gradients += [weight.grad for weight in group["params"] if weight.grad is not None]
        if not gradients or not all(each.dtype in WIDE_FLOATS and each.is_cpu and is_dense(each) for each in gradients):
            return False
        return bool(torch.stack(torch._foreach_norm(gradients)).max() < LARGEST_GRADIENT)
