"""Checks that the weights in an optimizer get gradients."""

from __future__ import annotations

import ast
import os
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.crash.frames import Site
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.training import source
from firstfault_probe.training.atlas import variable_of
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.optimizers import is_torchs
from firstfault_probe.training.parameters.evidence import STRIKES, Step, Strikes
from firstfault_probe.training.parameters.intent import BACKBONE_WORDS, UNTRAINED_WORDS
from firstfault_probe.training.parameters.tracing import FLAT, NO_GRAD, Cut, Tracer

CHECK = "graph-cut"
MAX_TRACES = 4
STOPS = {"detach", "detach_", "data", NO_GRAD}  # the ways in which people stop gradients on purpose
STOP_WORDS = UNTRAINED_WORDS | {"stop", "probe", "probing"}
# These take a faster path, with other rounding, unless a torch function mode is on.
FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_COPY = "Making a new tensor from a result"
_CAUSES = {NO_GRAD: "Running without gradients", "data": "`.data`", "tensor": _COPY, "as_tensor": _COPY}


class Gradients(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._starved = Strikes()
        self._idle = Strikes()
        self._settled = IdSet()  # the weights that have had a gradient, or have been traced
        self._told: ById[tuple[str, Site | None]] = ById()
        self._tracer: Tracer | None = None
        self._traced: weakref.ref[Optimizer] | None = None
        self._traces = 0
        self._paused_in: int | None = None  # the id of the layer with a fast path that runs untraced
        loop.on_stop(self._stop, or_compile=True)
        if hasattr(os, "register_at_fork"):  # A DataLoader's worker would be traced for as long as it lives.
            os.register_at_fork(after_in_child=self._stop)

    def judge(self, step: Step) -> None:
        tracer = self._tracer
        if tracer is not None and self._traced is not None and self._traced() in (step.optimizer, None):
            self._stop()
            self._name_cuts(step, tracer)
        trainable = [each for each in step.held if each.requires_grad]
        for parameter in trainable:
            # Weight decay moves a weight whose gradient is zero.
            if id(parameter) in step.has_gradient or id(parameter) in step.has_moved - step.is_zero:
                self._settled.add(parameter)
                if told := self._told.pop(parameter):
                    self.findings.withdraw(*told, "These weights get gradients after all.")
        if step.backward_site is None:
            self._no_backward(step, trainable)
            return
        self._idle.count(step.optimizer, False)
        # What the backward pass reached and has no gradient now was cleared, which another check tells.
        starved = [each for each in trainable if each not in self._settled]
        starved = [each for each in starved if id(each) in step.is_zero or id(each) not in step.reached]
        due = [each for each in starved if self._starved.count(each, True) >= STRIKES - 1]
        if due and step.is_direct and not step.is_differentiated and self._tracer is None:
            self._trace(step, [each for each in due if not step.has_gradient or step.call_of(each)])

    def _no_backward(self, step: Step, trainable: list[Tensor]) -> None:
        is_idle = not (step.has_gradient or step.has_moved or step.is_differentiated) and is_torchs(step.optimizer)
        is_idle = is_idle and any(map(step.call_of, trainable))
        if self._idle.count(step.optimizer, is_idle) == STRIKES:
            site = source.if_it_says(step.site, "step")
            origin = site and (source.uncalled(site, "backward") or site)
            summary = "The optimizer steps, but `backward()` is never called, so there are no gradients to apply."
            self._tell("backward-never-called", summary, origin, trainable, at=step.site, is_certain=True)

    def _trace(self, step: Step, weights: list[Tensor]) -> None:
        if self.loop.is_compiled:
            self._name_cuts(step, Tracer([]))
        elif weights and self._traces < MAX_TRACES and self.findings.wants(CHECK):
            self._traces += 1
            self._tracer, self._traced = Tracer(weights), weakref.ref(step.optimizer)
            self._tracer.enter()
            self.loop.inspect(4)
        for weight in weights:
            self._settled.add(weight)

    def _stop(self) -> None:
        if self._tracer is not None:
            self._tracer.is_done = True
            if self._tracer.leave() or self._paused_in is not None:
                self._tracer = self._paused_in = None

    def hooks_changed(self, is_hooked: bool) -> None:
        if not is_hooked:
            self._stop()

    def before_backward(self, roots: list[Tensor]) -> None:
        if self._tracer is not None:
            self._tracer.note_loss(roots)

    def mode_set(self, module: nn.Module, is_training: bool) -> None:
        if self._tracer is not None and self._tracer.is_done:
            self._stop()

    def module_called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._tracer is not None and isinstance(module, FAST_PATHS) and not module.training and self._tracer.leave():
            self._paused_in = id(module)

    def module_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self._paused_in == id(module) and self._tracer is not None:
            self._paused_in = None
            self._tracer.enter()

    def _name_cuts(self, step: Step, tracer: Tracer) -> None:
        starved = {id(each): each for each in step.held if id(each) not in step.has_gradient}
        # Of a GAN's passes, the last one before the step is the one that is meant to train these weights.
        cuts = next((each for each in reversed(tracer.in_loss) if each), frozenset())
        for cut in sorted(cuts, key=lambda each: (-len(tracer.behind[each]), each.site[1])):
            keys = [key for key in starved if key in tracer.behind[cut]]
            weights = [starved[key] for key in keys if (key in step.reached) == (cut.how.rstrip("_") in FLAT)]
            weights = [each for each in weights if id(each) not in step.has_moved - step.is_zero]
            for weight in weights:
                del starved[id(weight)]
            weights = [each for each in weights if not self._is_meant(step, cut, each)]
            if weights:
                names = step.atlas.names(step.atlas.owners(weights)) or "a tensor in the optimizer"
                cause = _CAUSES.get(cut.how) or f"`{cut.how.strip('_')}()`"
                summary = f"{cause} cuts the graph between {names} and the loss, so no gradient reaches those weights."
                facts = {"layers": names, "cut": cut.how.strip("_"), "is_certain": not step.has_gradient}
                self._tell(f"{CHECK}{_kind_of(cut)}", summary, cut.site, weights, at=step.backward_site, **facts)
        if not (cuts or step.has_gradient or any(isinstance(each, nn.Parameter) for each in step.reached.values())):
            weights = [each for each in step.held if each.requires_grad and id(each) not in step.reached]
            if weights and not step.is_zero and not any(id(each) in step.reached for each in step.held):
                summary = "The loss is not connected to any weight, so `backward()` gives none of them a gradient."
                origin = _rewrapping(step.backward_site)
                self._tell(CHECK, summary, origin, weights, at=step.backward_site, is_certain=True)

    def _is_meant(self, step: Step, cut: Cut, weight: Tensor) -> bool:
        """Whether the cut is how the user freezes this weight, having given the optimizer the whole model."""
        owner, atlas = step.atlas.owner(weight), step.atlas
        if not step.has_gradient:
            return False
        if cut.how not in source.text_at(cut.site) and cut.how in STOPS - {NO_GRAD}:  # a library's own
            return True
        if owner is None:
            return False
        root = atlas.root(owner)
        # A model of its own is in the optimizer only if the user has put it there.
        if all(atlas.root(each) is not root for each in step.learners) and variable_of(root):
            return False
        part = atlas.path(owner).partition(".")[0]
        if f".{part}.parameters()" in source.text_at(step.making.site):
            return False
        words = atlas.words(owner) | source.words_in(source.comments_at(cut.site), cut.site[0].co_name)
        if cut.how not in STOPS:
            return bool(words & STOP_WORDS)
        is_switched = any(isinstance(each.node, ast.If) for each in source.enclosing(cut.site))
        is_switched |= "set_grad_enabled" in source.text_at(cut.site) or " if " in source.text_at(cut.site)
        is_resting = not owner.training and any(each.training for each in step.learners)
        is_fixed = bool(words & (STOP_WORDS | BACKBONE_WORDS)) or step.is_copy(owner)
        return is_fixed or is_switched or is_resting or not self._history.is_fresh(weight, owner)

    def _tell(self, check: str, summary: str, origin: Site | None, weights: list[Tensor], **facts: Any) -> None:
        for weight in weights:
            self._told[weight] = check, origin or facts["at"]
        self.findings.tell(check, summary, origin=origin, step=self.loop.step, **facts)


def _kind_of(cut: Cut) -> str:
    """The ending of the check's name, since each kind of cut has another cure."""
    if cut.how == NO_GRAD:
        return "-by-no-grad"
    is_copy = cut.how in STOPS | {"item", "tolist", "numpy", "__array__", "__float__", "tensor", "as_tensor", "asarray"}
    return "" if is_copy else "-by-hard-choice"


def _rewrapping(backward: Site | None) -> Site | None:
    """The last line before the backward pass that makes a tensor require gradients."""
    if backward is None:
        return None
    earlier = (each for each in reversed(source.statements_beside(backward)) if each.node.lineno <= backward[1])
    loss = source.text_at(backward).partition(".")[0]
    return next((each.site for each in earlier if "requires_grad" in each.text and loss in each.text), None)
