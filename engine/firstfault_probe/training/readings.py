"""Takes small samples of weights and gradients, and reads many of them back from the device at once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.tensors import FLOATS, is_dense

SAMPLE_SIZE = 24

Item = TypeVar("Item")
Values = list[float]


class Readings:
    def __init__(self) -> None:
        self._parts: dict[Hashable, Tensor] = {}

    def sample(self, key: Hashable, tensor: Tensor | None) -> None:
        """Take a few values from all over the tensor, always the same ones."""
        with torch._C.DisableTorchFunction():
            if (values := _values_of(tensor)) is not None:
                count = min(SAMPLE_SIZE, values.numel())
                stride = (values.numel() - 1) // max(count - 1, 1)
                self._parts[key] = values.as_strided([count], [stride]).to(torch.float32, copy=True)

    def peak(self, key: Hashable, tensor: Tensor | None) -> None:
        """Take the tensor's largest magnitude."""
        with torch._C.DisableTorchFunction():
            if (values := _values_of(tensor)) is not None:
                self._parts[key] = torch.linalg.vector_norm(values, float("inf")).float().reshape(1)

    def read(self) -> dict[Any, Values]:
        """Return all that was taken since the last reading, with one read-back for each device."""
        parts, self._parts = self._parts, {}
        found: dict[Hashable, Values] = {}
        with torch._C.DisableTorchFunction():
            for device in {part.device for part in parts.values()}:  # Each copy between devices would wait too.
                there = {key: part for key, part in parts.items() if part.device == device}
                values = iter(torch.cat(list(there.values())).tolist())
                found |= {key: [next(values) for _ in range(len(part))] for key, part in there.items()}
        return found


def _values_of(tensor: Tensor | None) -> Tensor | None:
    """This rank's values, or None where they are sparse, quantised, freed or not floats."""
    if tensor is None:
        return None
    tensor = cast(Tensor, vars(tensor).get("_local_tensor", tensor))
    # On XLA each new reading would compile a program.
    is_plain = (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.device.type != "xla"
        and tensor.dtype in FLOATS
        and is_dense(tensor)
    )
    if is_plain and tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + tensor.numel()) * tensor.itemsize:
        return tensor.detach()
    return None


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, evenly apart, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[at * (len(items) - 1) // (count - 1)] for at in range(count)]


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def rate_of(optimizer: Optimizer) -> float | None:
    """The highest learning rate of its groups, or None where one is no plain number."""
    rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    return max(rates) if rates and all(isinstance(rate, (int, float)) for rate in rates) else None


def is_torchs(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's own, of which we know that they apply the gradients and nothing else."""
    return type(optimizer).__module__.startswith("torch.optim.")


def nodes_under(roots: Iterable[Any]) -> set[Any]:
    """The nodes of the autograd graph, from these down."""
    nodes = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [each for each, _ in node.next_functions]
    return nodes


def leaves_of(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
