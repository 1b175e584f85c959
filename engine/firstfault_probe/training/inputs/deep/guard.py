"""Stops a copy of the model before an operation that would harm the job."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Unrepeatable(Exception):
    """The model's forward pass cannot be run again without a trace."""


class Guard(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """No other rank would answer a collective. And on a GPU, one bad index in a changed batch ends the process."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Unrepeatable
        given = dict(zip((each.name for each in func._schema.arguments), args), **(kwargs or {}))
        for indices, lowest, size in _lookups(func.overloadpacket.__name__, given) if func.namespace == "aten" else ():
            if indices.numel() and not lowest <= int(indices.min()) <= int(indices.max()) < size:
                raise Unrepeatable
        return func(*args, **(kwargs or {}))


def _lookups(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices that an operation is given, with the lowest that is allowed and the size of its axis."""
    values, index, indices = given.get("self"), given.get("index"), given.get("indices")
    if "embedding" in name and isinstance(indices, Tensor) and "weight" in given:
        yield indices, 0, len(given["weight"])
    elif not isinstance(values, Tensor) or not values.dim():
        return
    elif isinstance(index, Tensor) and "dim" in given:  # gather, scatter, index_select and their like
        yield index, 0, values.shape[given["dim"]]
    elif isinstance(indices, (list, tuple)):  # a subscript
        axis = 0
        for each in indices:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            if each is not None and not is_mask:
                yield each, -values.shape[axis], values.shape[axis]
            axis += each.dim() if is_mask else 1
    elif name.startswith("masked_scatter"):
        yield given["mask"].expand_as(values).sum(), 0, given["source"].numel() + 1
    elif name.startswith("nll_loss"):
        target = given["target"]
        yield target[target != given["ignore_index"]], 0, values.shape[min(1, values.dim() - 1)]
