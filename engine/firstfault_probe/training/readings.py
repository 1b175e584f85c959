"""Takes small samples of tensors, and reads many of them back from the device at once."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from firstfault_probe.tensors import FLOATS, all_tensors_in, is_dense
from firstfault_probe.training import taps

WEIGHT_VALUES = 24  # sampled of a weight or a gradient
BATCH_VALUES = 61  # sampled of each tensor of a batch
MAX_TENSORS = 8  # of a batch

Item = TypeVar("Item")
Values = list[float]


class Readings:
    def __init__(self) -> None:
        self._parts: dict[Hashable, Tensor] = {}  # by key, or by the function that waits for the values

    def __bool__(self) -> bool:
        return bool(self._parts)

    def ask(self, numbers: list[Tensor], answer: Callable[[Values], object]) -> None:
        """Have the next reading call back with all their values."""
        self._parts[functools.partial(taps.safely, answer)] = joined(numbers)

    def sample(self, key: Hashable, tensor: Tensor | None) -> None:
        """Take a few values from all over the tensor, always the same ones."""
        with torch._C.DisableTorchFunction():
            if (values := _values_of(tensor)) is not None:
                count = min(WEIGHT_VALUES, values.numel())
                stride = (values.numel() - 1) // max(count - 1, 1)
                self._parts[key] = values.as_strided([count], [stride]).to(torch.float32, copy=True)

    def peak(self, key: Hashable, tensor: Tensor | None) -> None:
        """Take the tensor's largest magnitude."""
        with torch._C.DisableTorchFunction():
            if (values := _values_of(tensor)) is not None:
                self._parts[key] = torch.linalg.vector_norm(values, float("inf")).float().reshape(1)

    def read(self, *others: Readings) -> dict[Any, Values]:
        """Return all that it and the others have taken since their last reading, in one read-back for each device."""
        parts: dict[Hashable, Tensor] = {}
        for each in (self, *others):
            parts |= each._parts
            each._parts = {}
        found: dict[Hashable, Values] = {}
        with torch._C.DisableTorchFunction():
            for device in {part.device for part in parts.values()}:  # Each copy between devices would wait too.
                there = {key: part for key, part in parts.items() if part.device == device}
                values = iter(torch.cat(list(there.values())).tolist())
                found |= {key: [next(values) for _ in range(len(part))] for key, part in there.items()}
        for answer in filter(callable, parts):
            answer(found.pop(answer))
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


def plain_tensors(value: Any) -> list[Tensor]:
    """Those whose values can be read, and on which an operation runs no code of a subclass."""
    return [each for each in all_tensors_in(value) if type(each) is Tensor and is_dense(each) and not each.is_complex()]


def samples_of(tensors: list[Tensor]) -> list[Tensor]:
    """A few numbers that tell one batch from another."""
    flat = [each.detach().reshape(-1) for each in tensors[:MAX_TENSORS]]
    return [part for each in flat for part in (each[:: len(each) // BATCH_VALUES + 1], each.sum(dtype=torch.float32))]


def fingerprint(values: list[float]) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()


def joined(numbers: list[Tensor]) -> Tensor:
    """All their values in one row, on the device that any of them is on."""
    device = next((each.device for each in numbers if not each.is_cpu), numbers[0].device)
    return torch.cat(
        [each.detach().reshape(-1).to(device, torch.float32, non_blocking=each.is_cpu) for each in numbers]
    )
