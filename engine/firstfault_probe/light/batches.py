"""Describes a batch without keeping it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from firstfault_probe.record import Field
from firstfault_probe.steps import nodes_near, signed
from firstfault_probe.tensors import type_and_shape

IGNORE_INDEX = -100
MAX_DESCRIBED_INPUTS = 6


class Batch:
    def __init__(self, inputs: tuple[Any, ...], named_inputs: Mapping[str, Any]) -> None:
        if len(inputs) == 1 and isinstance(batch := inputs[0], Mapping):
            inputs, named_inputs = (), {**batch, **named_inputs}
        named = [*((f"input {index}", value) for index, value in enumerate(inputs)), *named_inputs.items()]
        tensors = [(name, value) for name, value in named if isinstance(value, Tensor) and not value.is_nested]
        self._inputs = [f"{name} {type_and_shape(value)}" for name, value in tensors if value.dim()]
        labels = dict(tensors).get("labels")
        # The count stays on the device, and is read only for a record.
        self._unmasked = None if labels is None else (labels != IGNORE_INDEX).sum()
        self._labels = 0 if labels is None else labels.numel()

    def learn_from_loss(self, loss: Tensor) -> None:
        """Count the labels in the cross-entropy's autograd node, if the model was not given them."""
        if self._unmasked is not None:
            return
        for node in nodes_near(loss):
            if node.name().startswith("NllLoss"):
                labels = node._saved_target
                self._unmasked, self._labels = (labels != signed(node._saved_ignore_index)).sum(), labels.numel()
                return

    def fields(self, which: str) -> list[Field]:
        fields = [("batch", which + ", ".join(self._inputs[:MAX_DESCRIBED_INPUTS]))] if self._inputs else []
        if self._unmasked is not None:
            fields.append(("labels", f"{int(self._unmasked):,} of {self._labels:,} unmasked"))
        return fields
