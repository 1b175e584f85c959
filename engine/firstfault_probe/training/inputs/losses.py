"""Has the graph of the first losses checked."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from firstfault_probe.training import taps
from firstfault_probe.training.graph import Graph
from firstfault_probe.training.inputs.activations import Activations
from firstfault_probe.training.inputs.broadcasting import check_broadcasting
from firstfault_probe.training.inputs.labels import Labels
from firstfault_probe.training.inputs.timeline import Timeline
from firstfault_probe.training.loop import Loop, Observer

PASSES = 3  # that are checked for each new optimizer
MAX_OPTIMIZERS = 8
MAX_IGNORED_PASSES = 256  # in which a label that counts is waited for


class Losses(Observer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.timeline = Timeline()
        self.labels = Labels(loop, self.timeline)
        self._passes_left = PASSES
        self._optimizers = 0
        self._may_have_hooks = False
        loop.on_stop(taps.tap(torch.autograd.graph.saved_tensors_hooks, "__init__", self._on_hooks))

    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers += 1
        if self._optimizers <= MAX_OPTIMIZERS:
            self._passes_left = PASSES

    def module_called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._passes_left and torch.is_grad_enabled():
            self.timeline.mark(module)
            self.labels.module_called(module, args)

    def module_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._passes_left and torch.is_grad_enabled():
            self.timeline.mark(next(reversed(self.loop.running[:-1]), None))

    def hooks_changed(self, is_hooked: bool) -> None:
        self.timeline.clear()
        self.labels.clear()

    def before_backward(self, roots: list[Tensor]) -> None:
        is_waiting = bool(self.labels.ignored_passes) and self.loop.passes < MAX_IGNORED_PASSES
        if not (self._passes_left or is_waiting):
            return
        graph, step = Graph(roots, self._may_have_hooks), self.loop.step
        if self._passes_left:
            self._passes_left -= 1
            taps.safely(Activations(self.findings, self.timeline, graph, step).check)
            taps.safely(check_broadcasting, self.loop, self.timeline, graph)
        taps.safely(self.labels.check, graph, step)
        self.labels.clear()
        if not self._passes_left:
            self.timeline.clear()

    def _on_hooks(self, *args: Any, **kwargs: Any) -> None:
        self._may_have_hooks = True
