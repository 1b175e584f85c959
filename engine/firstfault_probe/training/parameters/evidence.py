"""Gathers what happened to the weights in an inspected step, for the checks that judge it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.crash.construction import are_copies
from firstfault_probe.crash.frames import Site
from firstfault_probe.identity import ById
from firstfault_probe.training import taps
from firstfault_probe.training.atlas import Atlas
from firstfault_probe.training.graph import leaves_of, nodes_under
from firstfault_probe.training.history import History, Making
from firstfault_probe.training.loop import PASSES, Loop, Observer, users_line
from firstfault_probe.training.optimizers import held_by
from firstfault_probe.training.readings import Readings, Values, spread

MAX_SAMPLED = 96  # tensors in the optimizer, and as many outside it
STRIKES = 3  # inspected steps in a row that make a finding


class Call(NamedTuple):
    step: int
    order: int  # of its first call in that step
    has_grad: bool


@dataclass
class Step:
    """One step of one optimizer, with all that happened since its last. Tensors are keyed by id."""

    optimizer: Optimizer
    making: Making
    site: Site | None
    held: list[Tensor]
    reached: dict[int, Tensor]  # the leaves of the backward passes
    strays: list[Tensor]  # those of them that are in no optimizer
    calls: dict[int, tuple[nn.Module, Call]]
    has_gradient: set[int]  # and one that is not known to be all zeros
    is_zero: set[int]
    has_moved: set[int]  # in this step, or since it was last sampled
    values: dict[tuple[str, int], Values]  # samples "before", "after" and of the "gradient"
    backward_site: Site | None  # None if there was no backward pass
    is_differentiated: bool

    @functools.cached_property
    def atlas(self) -> Atlas:
        return Atlas(module for module, _ in self.calls.values())

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether the optimizer holds the very tensors that the model uses, and no master copies or shards."""
        return self.has_gradient <= self.reached.keys()

    @functools.cached_property
    def learners(self) -> list[nn.Module]:
        """The layers to whose weights it applies a gradient."""
        return self.atlas.owners(each for each in self.held if id(each) in self.has_gradient)

    def is_copy(self, layer: nn.Module) -> bool:
        """Whether it is a copy of a layer that learns, as those of a target network are."""
        return any(are_copies(layer, each) for each in self.learners)

    def call_of(self, parameter: Tensor) -> Call | None:
        """The call of its module, or of the parent of a module that is never called itself."""
        owner = self.atlas.owner(parameter)
        for module in self.atlas.lineage(owner)[: 1 + isinstance(owner, nn.ParameterList)] if owner is not None else ():
            if id(module) in self.calls:
                return self.calls[id(module)][1]
        return None


class Strikes:
    """Counts for how many inspected steps in a row something has held of an object."""

    def __init__(self) -> None:
        self._counts: ById[int] = ById()

    def count(self, owner: object, holds: bool) -> int:
        count = (self._counts.get(owner) or 0) + 1 if holds else 0
        self._counts[owner] = count
        return count


@dataclass
class _Pending:
    readings: Readings = field(default_factory=Readings)
    has_gradient: set[int] = field(default_factory=set)
    has_closure: bool = False


class Evidence(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self.judges: list[Callable[[Step], None]] = []
        self._history = history
        self._calls: ById[Call] = ById()
        self._reached: ById[int] = ById()  # for each leaf, the last step whose graph had it
        self._samples: ById[Values] = ById()  # the last of each weight
        self._since: ById[int] = ById()  # for each optimizer, the count of steps after its last
        self._order = itertools.count()
        self._backward: tuple[int, Site | None] = (-1, None)
        self._differentiated = -1  # the last step that used `torch.autograd.grad`
        self._walked = -1  # the last step in which a graph was walked
        self._walks = 0  # in that step
        self._pending: _Pending | None = None

    def module_called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        known, has_grad = self._calls.get(module), torch.is_grad_enabled()
        if known is None or known.step != self.loop.steps or has_grad > known.has_grad:
            self._calls[module] = Call(self.loop.steps, next(self._order), has_grad)

    def before_backward(self, roots: list[Tensor]) -> None:
        now = self.loop.steps
        if self.loop.is_inspecting:
            self._backward = now, users_line()
            self._walks = self._walks + 1 if self._walked == now else 1
            self._walked = now
            if self._walks <= PASSES:
                for leaf in leaves_of(nodes_under(root.grad_fn for root in roots)):
                    self._reached[leaf] = now

    def differentiated(self) -> None:
        self._differentiated = self.loop.steps

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._pending = None
        if self.loop.is_inspecting:
            pending, held = _Pending(has_closure=has_closure), held_by(optimizer)
            for parameter in _sampled(held):
                pending.readings.sample(("before", id(parameter)), parameter)
            if not has_closure:
                _read_gradients(pending, held)
            self._pending = pending

    def after_step(self, optimizer: Optimizer) -> None:
        pending, self._pending = self._pending, None
        since = self._since.get(optimizer)
        self._since[optimizer] = self.loop.steps + 1
        if pending is not None:
            step = self._step(optimizer, pending, max(self.loop.steps - 1, 0) if since is None else since)
            for judge in self.judges:
                taps.safely(judge, step)

    def _step(self, optimizer: Optimizer, pending: _Pending, since: int) -> Step:
        held = held_by(optimizer)
        if pending.has_closure:
            _read_gradients(pending, held)
        reached = {id(leaf): leaf for leaf, step in self._reached.items() if step >= since}
        anywhere = {id(each) for other, _ in self._history.optimizers.items() for each in held_by(other)}
        strays = [leaf for key, leaf in reached.items() if key not in anywhere]
        sampled = _sampled(held) + spread(strays, MAX_SAMPLED)
        for parameter in sampled:
            pending.readings.sample(("after", id(parameter)), parameter)
        values = pending.readings.read(self.loop.readings)
        has_moved = set()
        for parameter in sampled:
            if (after := values.get(("after", id(parameter)))) is not None:
                if after != (self._samples.get(parameter) or values.get(("before", id(parameter)), after)):
                    has_moved.add(id(parameter))
                self._samples[parameter] = after
        is_zero = {key for (kind, key), value in values.items() if kind == "peak" and value == [0]}
        calls = {id(module): (module, call) for module, call in self._calls.items() if call.step >= since}
        # A pass before another optimizer's step is not that of a forward pass after it.
        latest = max([since, *(call.step for _, call in calls.values() if call.has_grad)])
        return Step(
            optimizer=optimizer,
            making=self._history.making(optimizer),
            site=users_line(),
            held=held,
            reached=reached,
            strays=strays,
            calls=calls,
            has_gradient=pending.has_gradient - is_zero,
            is_zero=is_zero,
            has_moved=has_moved,
            values=values,
            backward_site=self._backward[1] if self._backward[0] >= latest else None,
            is_differentiated=self._differentiated >= since,
        )


def _sampled(held: list[Tensor]) -> list[Tensor]:
    return spread([each for each in held if each.requires_grad], MAX_SAMPLED)


def _read_gradients(pending: _Pending, held: list[Tensor]) -> None:
    pending.has_gradient = {id(each) for each in held if each.grad is not None}
    for parameter in _sampled(held):
        pending.readings.peak(("peak", id(parameter)), parameter.grad)
        if parameter.element_size() == 2:
            pending.readings.sample(("gradient", id(parameter)), parameter.grad)
