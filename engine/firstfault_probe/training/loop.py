"""Follows the training loop, and tells the checks what happens in it.

Only some steps are inspected: the first ones, a few after each change, and ever rarer ones. In the others no module
is hooked.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from firstfault_probe.crash.construction import is_replica
from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.files import is_users
from firstfault_probe.patching import Undo, when_imported, wrap
from firstfault_probe.training import taps
from firstfault_probe.training.board import Board
from firstfault_probe.training.findings import Findings
from firstfault_probe.training.readings import Readings
from firstfault_probe.training.taps import hook, is_real, tap

FIRST_STEPS = 8  # that are inspected for each new optimizer
STEPS_AFTER_CHANGE = 3
LONGEST_GAP = 1024  # steps between two inspected ones
PASSES = 8  # backward passes of one step for which modules are hooked
CALLS = 64  # outermost calls for which they are hooked, with no backward pass in between
GLANCE = 8  # the same, where gradients have been switched off outside an inspected step
LONGEST_WAIT = 64  # backward passes after which readings are read, though no optimizer has stepped


class Observer:
    """A check. It overrides the events that it needs, and may raise: the job never sees it."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.findings = loop.findings

    # While modules are hooked. A "model" is a module that no other is calling, so a loss module is one too.
    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def module_called(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...
    def module_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None: ...
    def model_returned(self, model: nn.Module, args: tuple[Any, ...], output: Any) -> None: ...
    def hooks_changed(self, is_hooked: bool) -> None: ...

    # In every step, so these must return at once unless `loop.is_inspecting` or `loop.is_hooked`.
    def before_backward(self, roots: list[Tensor]) -> None: ...
    def after_backward(self) -> None: ...
    def differentiated(self) -> None: ...  # by torch.autograd.grad
    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...
    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None: ...
    def mode_set(self, module: nn.Module, is_training: bool) -> None: ...  # before it takes effect
    def optimizer_made(self, optimizer: Optimizer) -> None: ...
    def compiler_used(self) -> None: ...
    def job_ended(self) -> None: ...  # and not by an exception


class Loop:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.board = Board(findings.channel)
        self.readings = Readings()  # that are read when the step ends
        self.steps = 0  # optimizer steps that have ended
        self.passes = 0  # backward passes that have ended
        self.is_hooked = False
        self.is_compiled = False  # Hooks that come and go would make the compiler warn and compile again.
        self._listeners: dict[str, list[taps.Listener]] = {name: [] for name in vars(Observer) if name[0] != "_"}
        self._is_stopped = False
        self._has_optimizer = False
        self._steps_left = FIRST_STEPS
        self._passes_left = PASSES
        self._calls_left = CALLS
        self._backward_depth = 0
        self._step_depth = 0  # A wrapper's step holds another.
        self._changes: Counter[Hashable] = Counter()
        self._thread = threading.local()
        self._trainers: list[int] = []  # the threads that have started backward passes, in order
        self._handles: list[Any] = []
        self._undo = contextlib.ExitStack()
        self._until_compiled = self._undo.enter_context(contextlib.ExitStack())

    @property
    def step(self) -> int:
        """The step under way, from 1. Until an optimizer steps, each backward pass is one."""
        return (self.steps or self.passes) + 1

    @property
    def is_inspecting(self) -> bool:
        """Whether the optimizer step that is under way, or comes next, is inspected."""
        return self._steps_left > 0

    @property
    def running(self) -> list[nn.Module]:
        """The modules whose calls are under way, outermost first."""
        return vars(self._thread).setdefault("running", [])  # type: ignore[no-any-return]

    def add(self, observer: Observer) -> None:
        for name, listeners in self._listeners.items():
            if getattr(type(observer), name) is not getattr(Observer, name):
                listeners.append(getattr(observer, name))

    def on_stop(self, undo: Undo, *, or_compile: bool = False) -> None:
        (self._until_compiled if or_compile else self._undo).callback(undo)

    def inspect(self, steps: int = STEPS_AFTER_CHANGE) -> None:
        """Inspect at least this many steps from now."""
        self._steps_left = max(self._steps_left, steps)
        self._hook(PASSES, CALLS)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hide a check's own forward and backward passes, as if they ran within a backward pass of the job's."""
        self._backward_depth += 1
        running, self._thread = self._thread, threading.local()
        try:
            yield
        finally:
            self._thread = running
            self._backward_depth -= 1

    def is_news(self, change: Hashable) -> bool:
        """Count a change. One that keeps coming is worth a look ever more rarely."""
        self._changes[change] = count = self._changes[change] + 1
        return count <= 2 or is_sparse(count)

    def start(self) -> None:
        for handle in (
            register_optimizer_step_pre_hook(hook(self._before_step)),
            register_optimizer_step_post_hook(hook(self._after_step)),
        ):
            self.on_stop(handle.remove)
        self.on_stop(tap(torch.autograd, "backward", self._before_backward, self._after_backward))
        self.on_stop(tap(torch.autograd, "_make_grads", self._on_differentiation))
        self.on_stop(tap(Optimizer, "__init__", after=self._on_optimizer))
        self.on_stop(tap(nn.Module, "train", self._on_mode, is_recursive=True))
        for owner in (Optimizer, nn.Module):
            self.on_stop(tap(owner, "zero_grad", after=self._on_clear))
        # `no_grad` goes through this, and cannot be tapped itself: TorchScript compiles it from its source.
        self.on_stop(tap(torch.set_grad_enabled, "__init__", self._on_no_grad), or_compile=True)
        self.on_stop(tap(torch.inference_mode, "__enter__", self._on_no_grad), or_compile=True)
        self.on_stop(when_imported("torch._dynamo", functools.partial(taps.safely, self._watch_compiler)))
        atexit.register(self.end)
        self.on_stop(functools.partial(atexit.unregister, self.end))
        self._hook(PASSES, CALLS)
        # TorchScript knows this function by its identity, and would try to compile our wrapper.
        builtins = torch.jit._builtins._get_builtin_table()  # type: ignore[no-untyped-call]
        number = id(torch.autograd.backward)
        builtins[number] = "aten::backward"
        self.on_stop(lambda: builtins.pop(number, None))  # Another function may get its id.

    def stop(self) -> None:
        self._is_stopped = True
        self._unhook()
        self._undo.close()

    def _give_up(self) -> None:
        """Tell the checks nothing more. Unlike `stop`, it is safe while torch runs through its hooks."""
        self._is_stopped = True
        self._unhook()
        for listeners in self._listeners.values():
            listeners.clear()

    def end(self) -> None:
        if getattr(sys, "last_value", None) is None:
            self._emit("job_ended")

    def _emit(self, event: str, *args: Any) -> None:
        for listener in self._listeners[event]:
            taps.safely(listener, *args)

    def _hook(self, passes: int, calls: int) -> None:
        self._passes_left, self._calls_left = max(self._passes_left, passes), max(self._calls_left, calls)
        if not (self.is_hooked or self.is_compiled or self._is_stopped):
            self.is_hooked = True  # first, since DataParallel's threads come here together
            hooks = nn.modules.module
            self._thread = threading.local()
            self._handles.append(hooks.register_module_forward_pre_hook(hook(self._before_module)))
            self._handles.append(hooks.register_module_forward_hook(hook(self._after_module), always_call=True))
            self._emit("hooks_changed", True)

    def _unhook(self) -> None:
        self._passes_left = self._calls_left = 0
        if self.is_hooked:
            while self._handles:
                self._handles.pop().remove()
            self._thread = threading.local()
            self.is_hooked = False
            self._emit("hooks_changed", False)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # A checkpoint runs its modules again in the backward pass, and DataParallel runs replicas in threads.
        if self._backward_depth or is_replica(module):
            return
        running, calls = self.running, _frames_running(nn.Module._call_impl.__code__, at_most=2)
        is_outermost = len(calls) == 1
        if is_outermost:
            running.clear()  # torch calls no hook after a Ctrl-C.
        if not is_real():
            if is_outermost:
                self._count_call()
        elif torch.utils.data.get_worker_info() is not None:
            self._give_up()
        elif is_outermost or running:
            if is_outermost:
                self._emit("model_called", module, args, calls[0].f_locals.get("kwargs", {}))
            running.append(module)
            self._emit("module_called", module, args)
        else:  # The hooks came on within a call.
            self._count_call()

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        running = self.running
        if running and running[-1] is module:
            self._emit("module_returned", module, args, output)
            running.pop()
            if not running:
                self._emit("model_returned", module, args, output)
                # After an error torch is iterating over its hooks, and would raise another if ours were removed.
                if output is not None or sys.exc_info()[1] is None:
                    self._count_call()

    def _count_call(self) -> None:
        self._calls_left -= 1
        if self._calls_left <= 0:
            self._unhook()

    def _before_backward(self, tensors: Any = (), *args: Any, **kwargs: Any) -> None:
        self._backward_depth += 1
        if torch._C._current_graph_task_id() < 0:  # not one of autograd's threads, within a backward pass
            self._note_trainer(threading.get_ident())
        if self._backward_depth == 1 and is_real():
            roots = tensors if isinstance(tensors, (list, tuple)) else [tensors]
            self._emit("before_backward", [root for root in roots if isinstance(root, Tensor)])

    def _note_trainer(self, thread: int) -> None:
        """Threads that train side by side, as a search's trials do, would be taken for one loop with mistakes."""
        if thread not in self._trainers:
            self._trainers.append(thread)
        elif thread != self._trainers[-1]:
            self._give_up()

    def _after_backward(self, *args: Any, **kwargs: Any) -> None:
        self._backward_depth -= 1
        if self._backward_depth or not is_real():
            return
        self._emit("after_backward")
        if self.readings and (not self._has_optimizer or (self.passes + 1) % LONGEST_WAIT == 0):
            taps.safely(self.readings.read)
        self.passes += 1
        self._passes_left -= 1
        if self._passes_left > 0 or (not self.steps and (self.passes == 1 or is_sparse(self.passes))):
            self._hook(PASSES if self.passes == 1 else 1, CALLS)
        elif self.is_hooked:
            self._unhook()

    def _on_differentiation(self, *args: Any, **kwargs: Any) -> None:
        if not self._backward_depth:
            self._emit("differentiated")

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A step that raised has never been counted out, so the stack is asked.
        self._step_depth = len(_frames_running(_HOOKED_STEP)) if self._step_depth else 1
        if self._step_depth == 1 and not self._backward_depth and is_real():
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            self._emit("before_step", optimizer, closure is not None)

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._step_depth:
            return
        self._step_depth -= 1
        if self._step_depth or self._backward_depth or not is_real():
            return
        self._emit("after_step", optimizer)
        if self.readings:
            taps.safely(self.readings.read)
        self.steps += 1
        self._steps_left = max(self._steps_left - 1, is_sparse(self.steps + 1))
        if self._steps_left:
            self._hook(PASSES, CALLS)
        elif self.is_hooked:
            self._unhook()

    def _on_optimizer(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if vars(optimizer).get("param_groups"):
            self._has_optimizer = True
            self._emit("optimizer_made", optimizer)
            if self.is_news(tuple(running_sites())):
                self.inspect(FIRST_STEPS)

    def _on_clear(self, owner: Optimizer | nn.Module, *args: Any, **kwargs: Any) -> None:
        if not self._backward_depth:  # where each parameter may have an optimizer of its own
            self._emit("gradients_cleared", owner)

    def _on_mode(self, module: nn.Module, mode: bool = True) -> None:
        if self._backward_depth:
            return
        self._emit("mode_set", module, mode)
        if module.training != mode:
            code, line = users_line() or (None, 0)
            if self.is_news((id(code), line, mode)):  # Hashing code is slow.
                self.inspect()

    def _on_no_grad(self, switch: object, mode: bool = False) -> None:
        """An evaluation that forgets `eval()` shows in nothing else."""
        if self.passes and not (mode or self.is_hooked or self._step_depth or self._backward_depth):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "firstfault_probe.")):
                frame = frame.f_back
            if self.is_news((id(frame.f_code), frame.f_lasti)):
                self._hook(1, GLANCE)

    def _watch_compiler(self, dynamo: Any) -> None:
        self.on_stop(tap(dynamo.eval_frame.OptimizeContext, "__init__", self._on_compile))
        # A strict export comes only this way, fails if a global hook is on, and is by then past what `tap` tells.
        if hasattr(dynamo.convert_frame, "get_traced_fn"):
            self.on_stop(wrap(dynamo.convert_frame, "get_traced_fn", self._around_capture))

    def _around_capture(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        taps.safely(self._on_compile)
        return original(*args, **kwargs)

    def _on_compile(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_compiled:
            self.is_compiled = True
            self._unhook()
            self._until_compiled.close()
            self._emit("compiler_used")
            taps.hide_from_compiler()


def is_sparse(count: int) -> bool:
    """Whether it is one of 16, 32, 64 and so on, and later of every 1,024th."""
    return count >= 16 and (count & (count - 1) == 0 or count % LONGEST_GAP == 0)


def users_line() -> Site | None:
    """The innermost of the user's lines that are running."""
    frame: Any = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)


def _frames_running(code: Any, at_most: int = sys.maxsize) -> list[Any]:
    """The frames of this code that are under way, innermost first."""
    found: list[Any] = []
    frame: Any = sys._getframe(1)
    while frame is not None and len(found) < at_most:
        if frame.f_code is code:
            found.append(frame)
        frame = frame.f_back
    return found


_HOOKED_STEP = Optimizer.profile_hook_step(Optimizer.step).__code__
