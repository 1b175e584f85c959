"""Compares two runs of a copy operation by operation, to find where a change of one input spread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.training.readings import plain_tensors

RELATIVE_CHANGE = 1e-4  # of a tensor's largest value, below which a difference is rounding
ROUNDING = 4  # units in the last place, which is more in 16 bits


class Operation(NamedTuple):
    name: str
    site: Site | None  # the user's innermost line within the model
    layer: nn.Module | None  # the innermost that was running
    operands: list[int]  # the operations that made them
    shapes: list[torch.Size]  # of the operands
    result: Tensor


class Trace(TorchFunctionMode):
    def __init__(self, running: list[nn.Module]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self._running = running
        self._depth = len(running_sites())
        self._makers: dict[int, tuple[Tensor, int]] = {}  # The tensor is held, so that its id stays its own.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        operands = plain_tensors([args, kwargs])
        made = plain_tensors(args[0] if name == "__setitem__" else result)
        makers = [maker for each in operands if (maker := self.maker_of(each)) is not None]
        site = next(reversed(running_sites()[self._depth :]), None)
        layer = next(reversed(self._running), None)
        for each in made:
            self._makers[id(each)] = each, len(self.operations)
            self.operations.append(Operation(name, site, layer, makers, [one.shape for one in operands], each.clone()))
        return result

    def maker_of(self, tensor: Tensor) -> int | None:
        return self._makers.get(id(tensor), (None, None))[1]


def changes(first: Tensor, second: Tensor) -> Tensor:
    """Where two results differ by more than rounding."""
    if not first.is_floating_point():
        return first != second
    share = max(RELATIVE_CHANGE, ROUNDING * torch.finfo(first.dtype).eps)
    first, second = (each.float().nan_to_num(0.0, 0.0, 0.0).clamp(min=-1e4) for each in (first, second))
    return (first - second).abs() > share * first.where(first > -1e4, 0.0).abs().amax()


def spread_along(changed: Tensor, axis: int) -> Tensor:
    """For each index of the axis, whether anything there changed."""
    return changed.movedim(axis, 0).reshape(changed.shape[axis], -1).any(dim=1)


def is_confined(changed: Tensor, parts: int) -> bool:
    """Whether the changes lie in one of so many parts of an axis, which may be merged with another."""
    spreads = [spread_along(changed, axis) for axis, size in enumerate(changed.shape) if size % parts == 0]
    return any(int(each.sum()) * parts <= len(each) for each in spreads)


def spreading(
    first: Trace, second: Trace, last: int, is_confined: Callable[[Operation, Tensor], bool]
) -> list[Operation]:
    """The operations up to the last one through which the change was no longer confined, from the first of them."""
    chains: list[list[int]] = []
    for at, (one, other) in enumerate(zip(first.operations[: last + 1], second.operations)):
        if one.name != other.name or one.result.shape != other.result.shape:
            return []  # The runs went different ways, as tokens do between experts.
        changed = changes(one.result, other.result)
        if not changed.any() or is_confined(one, changed):
            chains.append([])
        else:
            chains.append([*min(filter(None, (chains[each] for each in one.operands)), default=[]), at])
    return [first.operations[at] for at in chains[last]] if len(chains) > last else []
