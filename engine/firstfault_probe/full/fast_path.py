"""On a CPU: lets nearly every operation through with one sum of its result, and picks out those that need judging."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.full.operations import CAST, COMPUTE, Operation, flatten
from firstfault_probe.full.recorder import Before, Recorder
from firstfault_probe.full.taint import Origin, Source, Taint
from firstfault_probe.places import here
from firstfault_probe.run import Run
from firstfault_probe.tensors import ALL_FLOATS, SeenTensors, extent, is_dense, is_finite


class FastPath:
    def __init__(self, run: Run, recorder: Recorder) -> None:
        self._run = run
        self._recorder = recorder
        self._is_marked = recorder.memories.is_marked
        self._optimized = SeenTensors()

    def before_update(self, operation: Operation, args: tuple[Any, ...], tensors: list[Tensor]) -> Before:
        """Just enough to tell afterwards whether a tensor was bad before it was updated in place."""
        before: Before = {}
        for tensor in tensors:
            if self._is_marked(tensor):
                before.update(self._recorder.before_update([tensor]))
            elif self._is_known_finite(tensor) or operation.is_bounded(args):
                before[id(tensor)] = None
            else:
                before[id(tensor)] = extent(tensor)
        return before

    def passes(self, operation: Operation, args: tuple[Any, ...], result: Tensor) -> bool:
        """Whether the one result of an ordinary operation is plainly good. If not, `needs_judging` looks closer."""
        if operation.is_bounded(args):
            return isinstance(args[0], Tensor) and is_dense(args[0]) and not self._is_marked(args[0])
        total = result.sum().item()
        return math.isfinite(total) or (total < 0 and self._adds_mask(operation, args, result))

    def needs_judging(
        self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor], follows: bool
    ) -> bool:
        """False if it made nothing bad and touched nothing marked. `follows` says that a suspect is being followed."""
        role = operation.role
        if (role == COMPUTE and not operation.is_bounded(args)) or (
            role == CAST and operation.can_overflow(args, kwargs)
        ):
            for result in results:
                if result.dtype in ALL_FLOATS and is_dense(result) and not is_finite(result):
                    return True
            if not (operation.written or follows):
                return False
        elif operation.name == "lift_fresh":
            return args[0].dtype in ALL_FLOATS and is_dense(args[0]) and not is_finite(args[0])
        values = (*args, *kwargs.values())
        for value in values:
            if type(value) is float and not math.isfinite(value):
                return True
        return any(is_dense(tensor) and self._is_marked(tensor) for tensor in flatten(values))

    def _adds_mask(self, operation: Operation, args: tuple[Any, ...], result: Tensor) -> bool:
        """Whether a result whose sum is -inf has that from a mask, as in every attention layer. If so, it is marked."""
        if operation.name != "add" or not all(type(each) is Tensor and is_dense(each) for each in args):
            return False
        mask, scores = sorted(args, key=Tensor.numel)
        memories = self._recorder.memories
        memory = memories.of(mask.untyped_storage())
        origin = memory.taint.origin if memory.taint else Origin(Source.MASK, here(self._run.layers.current))
        is_mask = origin.source is Source.MASK and memory.label is None and mask.amin().item() == -math.inf
        if not is_mask or self._is_marked(scores):
            return False
        memories.of(result.untyped_storage()).taint = Taint(origin)
        return True

    def _is_known_finite(self, tensor: Tensor) -> bool:
        """The optimizer updates the same tensors over and over, and each update is checked. Once is enough before."""
        return self._run.in_optimizer and tensor.dtype is not torch.float16 and not self._optimized.add(tensor)
