"""The training loop as seen from inside torch: which step this is, and what the loss scaler is doing."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.tensors import has_own_dispatch, unobserved

# A smaller factor on the loss is taken for a weight, not for a loss scale.
SMALLEST_LOSS_SCALE = 128
NODES_NEAR_LOSS = 12


class Steps:
    """Steps count from 1. One is an optimizer step, taken or skipped; without an optimizer, a call of the model.

    An update may be made in several calls, each with other parameters, as ZeRO makes it. Those are one step.
    """

    def __init__(self) -> None:
        self.has_optimizer = False
        self.has_grad_scaler = False
        self.scale: float | None = None  # None: the loss is not scaled
        self.skipped_in_a_row = 0
        self._skipped = 0
        self._taken = _Tally()
        self._model_calls = _Tally()
        self._is_in_model = False
        self._updated: dict[int, set[tuple[int, ...]]] = {}  # each optimizer's shares, since the last pass
        self._is_finishing = False  # an optimizer is making a later part of a step that has been counted

    @property
    def current(self) -> int:
        """The step that is under way: one more than the number that have ended."""
        if self.has_optimizer:
            return self._taken.highest + self._skipped + (0 if self._is_finishing else 1)
        return self._model_calls.highest + (0 if self._is_in_model else 1)

    @property
    def of_output(self) -> int:
        """The step of work on a model's output, such as the loss: without an optimizer, that of the call before."""
        return self.current if self.has_optimizer else max(self._model_calls.highest, 1)

    def model_called(self, model: nn.Module) -> None:
        self._model_calls.count(model)
        self._is_in_model = True

    def model_returned(self) -> None:
        self._is_in_model = False

    def pass_began(self) -> None:
        """Note a forward or backward pass, after which the next update is of new gradients."""
        self._updated.clear()
        self._is_finishing = False

    def optimizer_called(self, optimizer: Optimizer) -> None:
        self.has_optimizer = True
        if _share_of(optimizer) in self._updated.get(id(optimizer), ()):
            self.pass_began()  # The gradients came from elsewhere, as from torch.func.
        self._is_finishing = bool(self._updated)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._updated:
            self._taken.count(optimizer)
        self._updated.setdefault(id(optimizer), set()).add(_share_of(optimizer))
        self._is_finishing = False

    def scaler_seen(self, scale: float) -> None:
        self.has_grad_scaler = True
        self.scale = scale

    def is_lower(self, scale: float) -> bool:
        """Whether the scale has dropped, which is how a scaler answers a step that it skipped."""
        return self.scale is not None and scale < self.scale

    def skip(self) -> None:
        self._skipped += 1
        self.skipped_in_a_row += 1


class _Tally:
    """The count of whichever model or optimizer is ahead, so that two of them in one loop make one step."""

    def __init__(self) -> None:
        self.highest = 0
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def count(self, owner: Any) -> None:
        self._counts[owner] = self._counts.get(owner, 0) + 1
        self.highest = max(self.highest, self._counts[owner])


def _share_of(optimizer: Optimizer) -> tuple[int, ...]:
    """A key for the optimizer's present parameters, which tells apart the sets that it is given in turn."""
    return tuple(id(first) for group in optimizer.param_groups for first in group["params"][:1])


def loss_scale_in(loss: Tensor, already_scaled: bool) -> float | None:
    """The power of two that the loss was multiplied by last, as DeepSpeed and hand-written scalers do."""
    for node in nodes_near(loss):
        if node.name().startswith("MulBackward"):
            is_loss_first = node.next_functions[0][0] is not None
            factor = getattr(node, "_saved_other" if is_loss_first else "_saved_self", None)
            if isinstance(factor, Tensor) and (
                factor.numel() != 1 or factor.requires_grad or has_own_dispatch(type(factor))
            ):
                return None
            with unobserved():  # A dispatch mode cannot read a Python number that autograd has wrapped.
                scale = float(factor) if factor is not None else 0.0
            is_scale = math.frexp(scale)[0] == 0.5 and (already_scaled or scale >= SMALLEST_LOSS_SCALE)
            return scale if is_scale else None
        if not node.name().startswith(("DivBackward", "ToCopyBackward")):
            break
    return None


def nodes_near(loss: Tensor) -> Iterator[Any]:
    """The last few autograd nodes that made the loss, following each one's first input."""
    node: Any = loss.grad_fn
    for _ in range(NODES_NEAR_LOSS):
        if node is None:
            return
        yield node
        node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)


def signed(number: int) -> int:
    """An axis or index that a node has saved. Autograd hands a negative one back as unsigned."""
    return number - 2**64 if number >= 2**63 else number
