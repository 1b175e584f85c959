"""Which tensors hold the batch's own values, so that a zero in the data is told from one that the code computed."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.full.operations import COMPUTE, COPIES, Operation, flatten
from firstfault_probe.tensors import is_dense

COUNTS = ("count_nonzero", "sum")


class Made(IntEnum):
    """How a storage got its values. One that is not listed came from outside, or is older than the step."""

    BATCH = 1
    COUNT = 2
    BY_SCRIPT = 3
    BY_MODEL = 4


class Provenance:
    """Storages are known by address alone. One that is reused is listed anew by the operation that made it."""

    def __init__(self) -> None:
        self._made: dict[int, Made | None] = {}
        self._batch_size: int | None = None

    def model_called(self, inputs: list[Tensor]) -> None:
        given = [tensor for tensor in inputs if tensor.dim() and tensor.grad_fn is None and _has_key(tensor)]
        for tensor in given:
            if self._made.get(_key(tensor)) is not Made.BY_MODEL and not isinstance(tensor, torch.nn.Parameter):
                self._made[_key(tensor)] = Made.BATCH
                self._batch_size = len(given[0])

    def step_ended(self) -> None:
        self._made.clear()

    def note(self, operation: Operation, args: tuple[Any, ...], result: Tensor, in_module: bool) -> None:
        if not _has_key(result):
            return
        made: Made | None
        if operation.name in COPIES or _keeps_zero_and_sign(operation, args):
            sources = flatten(args[1:2] if operation.name == "copy" else args[:1])
            made = max(filter(None, map(self._of, sources)), default=None)
        elif operation.name in COUNTS:
            made = Made.COUNT
        elif in_module or any(self._of(tensor) is Made.BY_MODEL for tensor in flatten(args)):
            made = Made.BY_MODEL
        elif operation.role != COMPUTE and operation.written:
            return  # The script edits its data.
        else:
            made = Made.BY_SCRIPT if flatten(args) and operation.name != "lift_fresh" else None
        self._made[_key(result)] = made

    def is_batch(self, tensor: Tensor, in_module: bool) -> bool:
        made = self._of(tensor)
        if made is not None or in_module:
            return made is Made.BATCH
        # A target is never given to the model, but it has a row for each of the model's inputs.
        return not tensor.requires_grad and tensor.dim() > 0 and len(tensor) == self._batch_size

    def is_count(self, tensor: Tensor) -> bool:
        return not tensor.requires_grad and (self._of(tensor) is Made.COUNT or not tensor.is_floating_point())

    def _of(self, tensor: Tensor) -> Made | None:
        return self._made.get(_key(tensor)) if _has_key(tensor) else None


def _keeps_zero_and_sign(operation: Operation, args: tuple[Any, ...]) -> bool:
    """Whether a result that is zero or negative was so before, as after scaling or adding an epsilon."""
    return operation.name in ("add", "div", "mul") and isinstance(args[1], (int, float)) and args[1] > 0


def _has_key(tensor: Tensor) -> bool:
    return is_dense(tensor) and torch._C._has_storage(tensor)


def _key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
