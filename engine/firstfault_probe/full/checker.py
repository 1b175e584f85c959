"""Checks each operation, at once on a CPU and through a tape on any other device.

On a CPU, reading a number costs nothing, so a fast path lets nearly every operation through with one sum. A GPU would
stall on each, so there every call goes on a tape with its checks still on the device. The same code judges both.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.full.call import Call, Purpose, Use
from firstfault_probe.full.flow import Flow
from firstfault_probe.full.forward_places import ForwardPlaces
from firstfault_probe.full.headroom import Headroom
from firstfault_probe.full.host_filters import caller_filters_nan
from firstfault_probe.full.operations import ALLOCATE, CAST, COMMUNICATE, COMPUTE, READ, SKIP, Operation, flatten
from firstfault_probe.full.provenance import Provenance
from firstfault_probe.full.recorder import ALL_FLOATS, Before, Recorder, has_values
from firstfault_probe.record import NumericFault
from firstfault_probe.run import Run
from firstfault_probe.tensors import FLOATS, SeenTensors, all_tensors_in, extent, is_dense, is_finite, unobserved

# Read back early rather than grow without bound in a loop that has no model and no optimizer.
MAX_TAPE_LENGTH = 50_000

without_overrides = torch._C.DisableTorchFunction


def must_wait_for(tensor: Tensor) -> bool:
    """Whether reading a number back from the tensor's device stalls it."""
    return not (tensor.is_cpu or tensor.is_meta)


class Checker:
    def __init__(self, run: Run, headroom: Headroom | None) -> None:
        self.is_on = False
        self.provenance = Provenance()
        self._run = run
        self._headroom = headroom
        self._forward_places = ForwardPlaces(run)
        self._recorder = Recorder(run, self._forward_places, self.provenance)
        self._reader, self._memories = self._recorder.reader, self._recorder.memories
        self._flow = Flow(run)
        self._operations: dict[Any, Operation] = {}
        self._optimized = SeenTensors()
        self._tape: list[Call | Use] = []
        self._lock = threading.RLock()
        # Both need the tensors themselves.
        self._may_defer = not (headroom or run.options.save)
        if hasattr(os, "register_at_fork"):
            start_afresh = weakref.WeakMethod(self._start_afresh)
            os.register_at_fork(after_in_child=lambda: (method := start_afresh()) and method())

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operation = self._operations.get(func) or self._learn(func)
        if operation is None or operation.role == SKIP or not self.is_on or self._run.stopped:
            return func(*args, **kwargs)
        before: Before = {}
        if operation.written or operation.asserts:
            with self.guarded(operation.title):
                before = self._look_before(operation, args, kwargs)
        returned = func(*args, **kwargs)
        try:  # The same as `guarded`, which is too slow for every operation.
            with unobserved(), without_overrides():
                self._look_after(operation, args, kwargs, returned, before)
        except NumericFault:
            raise
        except Exception as error:
            self._note_failure(operation.title, error)
        return returned

    @contextlib.contextmanager
    def guarded(self, subject: str) -> Iterator[None]:
        """For the probe's own work. A device may lack a kernel or the memory for it, and that must not end the job."""
        try:
            with unobserved(), _untraced(), torch._C._DisableFuncTorch(), without_overrides(), torch.no_grad():
                yield
        except NumericFault:
            raise
        except Exception as error:
            self._note_failure(subject, error)

    def note_use(self, purpose: Purpose, value: Any) -> None:
        if self.is_on and not self._run.stopped:
            with self.guarded(purpose.value), self._lock:
                self._add([self._recorder.use(purpose, all_tensors_in(value))])

    def note_shown(self, tensor: Tensor) -> None:
        if self._flow.has_ends or self._reader.is_deferring:
            if tensor.dtype is torch.bool:
                self.note_use(Purpose.BRANCH, ())
            elif tensor.dtype in FLOATS:
                self.note_use(Purpose.FILTERED if caller_filters_nan() else Purpose.SHOWN, tensor)

    def note_unchecked(self, value: Any) -> None:
        with self.guarded("a higher-order operator"):
            self._recorder.unchecked(all_tensors_in(value))

    def settle(self, gradients: bool = False, updates: bool = False) -> None:
        """Read the tape back, and judge the values that have come to an end."""
        if self.is_on and not self._run.stopped:
            with self.guarded("a step"), self._lock:
                self._play_tape()
                self._flow.judge_ends(gradients, updates)

    def finish(self, has_failed: bool) -> None:
        if not self._run.stopped:
            with self.guarded("the last step"), self._lock:
                self._play_tape()
                self._flow.finish(has_failed)

    def _start_afresh(self) -> None:
        """A forked process, such as a DataLoader's worker, cannot use the device or judge its parent's values."""
        self._tape, self._flow, self._lock = [], Flow(self._run), threading.RLock()
        self._reader.reset()

    def _learn(self, func: Any) -> Operation | None:
        with self.guarded(str(func)):
            self._operations[func] = Operation(func)
        return self._operations.get(func)

    def _note_failure(self, subject: str, error: Exception) -> None:
        self._run.note(f"some results of {subject} were not checked: {type(error).__name__}")

    def _look_before(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Before:
        arguments = operation.named(args, kwargs)
        if operation.asserts:
            self.note_use(Purpose.REQUIRED, args)
            self.settle()
        if operation.role in (ALLOCATE, COMMUNICATE):
            return {}
        updated = flatten([arguments.get(name) for name in operation.updated])
        if outputs := flatten([arguments.get(name) for name in operation.overwritten]):
            inputs = flatten([value for name, value in arguments.items() if name not in operation.unread])
            updated += [output for output in outputs if any(output is tensor for tensor in inputs)]
        updated = [tensor for tensor in updated if tensor.dtype in ALL_FLOATS and is_dense(tensor)]
        if self._defers(updated) or self._run.options.save:
            return self._recorder.before_update(updated)
        before: Before = {}
        for tensor in updated:
            if self._memories.is_marked(tensor):
                before.update(self._recorder.before_update([tensor]))
            elif self._is_known_finite(tensor) or operation.is_bounded(args):
                before[id(tensor)] = None
            else:
                before[id(tensor)] = extent(tensor)
        return before

    def _is_known_finite(self, tensor: Tensor) -> bool:
        """The optimizer updates the same tensors over and over, and each update is checked. Once is enough before."""
        return self._run.in_optimizer and tensor.dtype is not torch.float16 and not self._optimized.add(tensor)

    def _look_after(
        self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any, before: Before
    ) -> None:
        role, run = operation.role, self._run
        if role == READ:
            self.note_shown(args[0])
            return
        self._forward_places.note_operation()
        if role == COMMUNICATE:
            with self._lock:
                self._add([self._recorder.collective(operation, args, kwargs, returned)])
            return
        results = operation.results(args, kwargs, returned)
        is_deferring = self._defers(results)
        if role == ALLOCATE:
            self._recorder.allocated(returned)
        elif is_deferring or self._needs_judging(operation, args, kwargs, results):
            with self._lock:
                self._add(self._recorder.calls(operation, args, kwargs, returned, before))
        if len(results) == 1 and not (run.backward_depth or run.in_optimizer):
            self.provenance.note(operation, args, results[0], bool(run.layers.running))
        if self._headroom and role in (COMPUTE, CAST) and not run.backward_depth and (layer := run.layers.current):
            for result in results:
                self._headroom.computed(layer, operation, result)

    def _needs_judging(
        self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor]
    ) -> bool:
        """The fast path: False for an operation that made nothing bad, and touched nothing that is being followed."""
        role = operation.role
        computes = (
            not operation.is_bounded(args) if role == COMPUTE else role == CAST and operation.can_overflow(args, kwargs)
        )
        if computes:
            for result in results:
                if result.dtype in ALL_FLOATS and is_dense(result) and not is_finite(result):
                    return True
            if not (operation.written or self._flow.has_ends):
                return False
        elif any(type(value) is float and not math.isfinite(value) for value in (*args, *kwargs.values())):
            return True
        elif operation.name == "lift_fresh":
            return args[0].dtype in FLOATS and has_values(args[0]) and not is_finite(args[0])
        is_marked = self._memories.is_marked
        return any(is_dense(tensor) and is_marked(tensor) for tensor in flatten((*args, *kwargs.values())))

    def _defers(self, tensors: list[Tensor]) -> bool:
        """From the first tensor on a device, all calls go on the tape, so that they stay in order."""
        if not self._reader.is_deferring and self._may_defer and tensors and must_wait_for(tensors[0]):
            self._reader.is_deferring = True
        return self._reader.is_deferring

    def _add(self, entries: Sequence[Call | Use]) -> None:
        if self._reader.is_deferring:
            self._tape += entries
            if len(self._tape) > MAX_TAPE_LENGTH:
                self.settle()
        else:
            for entry in entries:
                self._flow.follow(entry)

    def _play_tape(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
            return
        tape, self._tape = self._tape, []
        self._memories.sweep()
        self._reader.read_back()
        for entry in tape:
            try:
                self._flow.follow(entry)
            except NumericFault:
                raise
            except Exception as error:
                self._note_failure(entry.operation.title if isinstance(entry, Call) else entry.purpose.value, error)


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    """In a hook, torch.jit.trace would record the checks. Within an operation it is already paused."""
    trace = torch._C._get_tracing_state()
    if trace is not None:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if trace is not None:
            torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]
