"""Remembers what was done to each parameter, module and optimizer, and by which of the user's lines."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.crash.construction import built_sites, is_replica
from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.files import is_users
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.training import source
from firstfault_probe.training.loop import Loop, Observer, users_line
from firstfault_probe.training.optimizers import held_by
from firstfault_probe.training.readings import spread
from firstfault_probe.training.taps import hook, tap

SENTINELS = 16  # frozen parameters that are looked at in each step, to notice an unfreezing
HALVES = (torch.float16, torch.bfloat16)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
LOADING_WORDS = {"pretrained", "load", "weights", "hub", "checkpoint", "ckpt"}
LOADED_MARK = "_is_hf_initialized"  # which transformers sets on its models, and on the parameters that it has loaded


@dataclass
class Past:
    """What has been done to a parameter."""

    born: int = 0  # on the history's clock; 0 is before any optimizer
    born_at: Site | None = None
    frozen_at: Site | None = None
    frozen_for: int = 0  # the time of the last optimizer that was made while it was frozen
    cast_at: Site | None = None
    is_loaded: bool = False
    is_missing: bool = False  # from the checkpoint that its model was loaded from
    is_trained: bool = False


class Attachment(NamedTuple):
    """Where and when the user put a module into one that was already complete."""

    site: Site
    time: int
    has_replaced: bool


@dataclass
class Making:
    """Where and when an optimizer was made, and how often it has stepped."""

    site: Site | None
    time: int
    steps: int = 0


class History(Observer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.optimizers: ById[Making] = ById()
        self.attachments: ById[Attachment] = ById()
        self._pasts: ById[Past] = ById()
        self.now = 0  # a clock that starts with the first optimizer
        self._frozen = IdSet()
        self._setters: contextlib.ExitStack | None = None
        hooks = nn.modules.module
        loop.on_stop(hooks.register_module_parameter_registration_hook(hook(self._on_parameter)).remove)
        loop.on_stop(hooks.register_module_module_registration_hook(hook(self._on_child)).remove)
        loop.on_stop(tap(nn.Module, "_load_from_state_dict", after=self._on_load))
        loop.on_stop(self._leave_setters, or_compile=True)
        self._watch_setters()

    def of(self, parameter: Tensor) -> Past:
        return self._pasts.get(parameter) or self._pasts.setdefault(parameter, Past())

    def making(self, optimizer: Optimizer) -> Making:
        return self.optimizers.get(optimizer) or self.optimizers.setdefault(optimizer, Making(None, self.now))

    def is_fresh(self, parameter: Tensor, owner: nn.Module) -> bool:
        """Whether it still has its random start, as far as can be told."""
        past, sites = self.of(parameter), built_sites(owner)
        if past.is_loaded or past.is_trained or not sites:
            return False
        return past.is_missing or not source.words_in(*map(source.text_at, sites)) & LOADING_WORDS

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.now += 1
        self.optimizers[optimizer] = Making(source.line_making(optimizer, "optim"), self.now)
        if self.loop.is_news(("frozen", self.making(optimizer).site)):
            frozen = [each for each, past in self._pasts.items() if past.frozen_at and not each.requires_grad]
            for parameter in frozen:
                self.of(parameter).frozen_for = self.now
            self._frozen = IdSet(spread(frozen, SENTINELS))

    def after_step(self, optimizer: Optimizer) -> None:
        self.making(optimizer).steps += 1
        for thawed in (each for each in self._frozen if each.requires_grad):
            self._frozen.pop(thawed)
            self.loop.inspect(4)
        for parameter in held_by(optimizer) if self.loop.is_inspecting else ():
            if parameter.grad is not None:
                self.of(parameter).is_trained = True

    def mode_set(self, module: nn.Module, is_training: bool) -> None:
        """`from_pretrained` ends with `eval()`, and has not gone through `load_state_dict`."""
        if module.training and not is_training and LOADED_MARK in vars(module) and is_loading():
            marks = [(self.of(each), LOADED_MARK in vars(each)) for each in module.parameters()]
            for past, is_marked in marks if any(is_marked for _, is_marked in marks) else ():
                past.is_loaded |= is_marked
                past.is_missing = not past.is_loaded

    def after_backward(self) -> None:
        self._leave_setters()

    def _watch_setters(self) -> None:
        """Only while a model is being set up, since each step sets `grad`."""
        if self._setters is None and not self.loop.is_compiled:
            self._setters = contextlib.ExitStack()
            self._setters.callback(tap(nn.Parameter, "__setattr__", self._on_set))
            self._setters.callback(tap(nn.Parameter, "requires_grad_", self._on_requires_grad))

    def _leave_setters(self) -> None:
        if self._setters is not None:
            self._setters.close()
            self._setters = None

    def _on_set(self, parameter: Tensor, name: str, value: Any) -> None:
        if name == "requires_grad":
            self._on_requires_grad(parameter, value)
        elif name == "data" and value.dtype in HALVES and value.dtype != parameter.dtype:
            self.of(parameter).cast_at = users_line()

    def _on_requires_grad(self, parameter: Tensor, requires_grad: bool = True) -> None:
        if parameter.requires_grad and not requires_grad:
            self.of(parameter).frozen_at = users_line()

    def _on_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if self.now and parameter is not None and parameter not in self._pasts:
            self.now += 1
            self._pasts[parameter] = past = Past(self.now, users_line())
            if self.loop.is_news(past.born_at):
                self._watch_setters()
                self.loop.inspect()

    def _on_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None or is_replica(parent):
            return
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith(("torch.nn.modules.", "firstfault_probe.")):
            if frame.f_code.co_name == "__init__":
                return
            frame = frame.f_back
        old = vars(parent)["_modules"].get(name)
        if not is_users(frame.f_code.co_filename) or old is child or (old is None and isinstance(parent, CONTAINERS)):
            return
        sites = running_sites()
        constructors = {code for code in source.methods_of(type(parent)) if code.co_name == "__init__"}
        if old is not None or not any(code in constructors for code, _ in sites):
            self.now += bool(self.now)
            self.attachments[child] = Attachment(sites[-1], self.now, old is not None)
            if self.loop.steps and self.loop.is_news(sites[-1]):
                self.loop.inspect()

    def _on_load(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._watch_setters()
        for name, parameter in module._parameters.items():
            if parameter is not None and prefix + name in state:
                self.of(parameter).is_loaded = True


def is_loading() -> bool:
    """Whether a `from_pretrained` is under way."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "from_pretrained":
        frame = frame.f_back
    return frame is not None
