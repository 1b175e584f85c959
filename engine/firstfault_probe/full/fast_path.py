"""On a CPU: lets nearly every operation through with one sum of its result, and picks out those that need judging."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.full.operations import CAST, COMPUTE, MOVE, Operation, flatten
from firstfault_probe.full.recorder import Before, Recorder
from firstfault_probe.full.taint import Origin, Source, Taint
from firstfault_probe.identity import IdSet
from firstfault_probe.places import here
from firstfault_probe.run import Run
from firstfault_probe.tensors import ALL_FLOATS, Extent, extent, is_dense, is_finite, number_in


class FastPath:
    def __init__(self, run: Run, recorder: Recorder) -> None:
        self._run = run
        self._recorder = recorder
        self._is_marked = recorder.memories.is_marked
        self._optimized = IdSet()

    def before_update(self, operation: Operation, args: tuple[Any, ...], tensors: list[Tensor]) -> Before:
        """Return just enough to tell afterwards whether a tensor was bad before it was updated in place."""
        before: Before = {}
        for tensor in tensors:
            if self._is_marked(tensor):
                before.update(self._recorder.before_update([tensor]))
            elif self._run.in_optimizer and tensor.dtype is not torch.float16:
                # An optimizer updates the same tensors over and over, and each update is checked. One look is enough.
                before[id(tensor)] = None if tensor in self._optimized else self._first_look(tensor)
            elif operation.is_bounded(args):
                before[id(tensor)] = None
            else:
                before[id(tensor)] = extent(tensor)
        return before

    def can_update_unseen(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether an optimizer's in-place operation needs no look at its tensor beforehand."""
        tensor = args[0]
        if self._is_marked(tensor):
            return False
        if tensor in self._optimized:
            return True
        # An epsilon is added to what has just been checked. A count of steps, which has no axes, may have been loaded.
        return operation.name == "add" and tensor.dim() > 0 and operation.keeps_finite(args, kwargs)

    def update_passes(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the tensor is still finite after such an operation."""
        return operation.keeps_finite(args, kwargs) or math.isfinite(number_in(args[0].sum()))

    def passes(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> bool:
        """Whether a result of an ordinary operation is plainly good. If not, `needs_judging` looks closer."""
        if operation.role == MOVE:
            return not self._touches_marked(args, kwargs)
        if operation.is_bounded(args) or (self._run.in_optimizer and operation.keeps_finite(args, kwargs)):
            return isinstance(args[0], Tensor) and is_dense(args[0]) and not self._is_marked(args[0])
        total = number_in(result.sum())
        return math.isfinite(total) or (total < 0 and self._adds_mask(operation, args, result))

    def needs_judging(
        self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor], follows: bool
    ) -> bool:
        """Whether it made a bad value or touched a marked one. `follows` says that a suspect is being followed."""
        role = operation.role
        if (role == COMPUTE and not operation.is_bounded(args)) or (
            role == CAST and operation.can_overflow(args, kwargs)
        ):
            for result in results:
                if result.dtype in ALL_FLOATS and is_dense(result) and not is_finite(result):
                    return True
            # Bools and indices do not show a NaN that went into them.
            if not (operation.written or follows) and all(result.dtype in ALL_FLOATS for result in results):
                return False
        elif operation.name == "lift_fresh":
            return args[0].dtype in ALL_FLOATS and is_dense(args[0]) and not is_finite(args[0])
        return self._touches_marked(args, kwargs)

    def _touches_marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether an argument is a marked tensor, or a number that is not finite."""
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
        is_mask = origin.source is Source.MASK and memory.label is None and number_in(mask.amin()) == -math.inf
        if not is_mask or self._is_marked(scores):
            return False
        memories.of(result.untyped_storage()).taint = Taint(origin)
        return True

    def _first_look(self, tensor: Tensor) -> Extent:
        ends = extent(tensor)
        if all(map(math.isfinite, ends)):
            self._optimized.add(tensor)
        return ends
