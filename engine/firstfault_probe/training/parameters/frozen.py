"""Checks that what is frozen can be meant to be."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor, nn

from firstfault_probe.crash.construction import built_sites
from firstfault_probe.crash.frames import Site
from firstfault_probe.crash.objects import registered
from firstfault_probe.identity import ById
from firstfault_probe.training.atlas import built_line
from firstfault_probe.training.graph import nodes_under
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.parameters.evidence import STRIKES, Step, Strikes
from firstfault_probe.training.parameters.intent import UNTRAINED_WORDS


class Frozen(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._steps = Strikes()
        self._idle = Strikes()
        self._told: ById[tuple[str, Site | None]] = ById()
        self._outputs: ById[int] = ById()  # for the frozen layers that were not loaded, the number of their last node
        self._in_loss: ById[bool] = ById()

    def module_returned(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        weight = next(iter(module._parameters.values()), None)
        if weight is None or weight.requires_grad or self._history.of(weight).is_loaded:
            return
        if isinstance(output, Tensor) and output.grad_fn is not None:
            self._outputs[module] = output.grad_fn._sequence_nr()

    def before_backward(self, roots: list[Tensor]) -> None:
        """The last layer need not be a head: the loss may ignore it, as it does many a pooler."""
        if len(self._outputs):
            numbers = {node._sequence_nr() for node in nodes_under(root.grad_fn for root in roots)}
            for module, number in self._outputs.items():
                self._in_loss[module] = number in numbers or bool(self._in_loss.get(module))
            self._outputs = ById()

    def judge(self, step: Step) -> None:
        for parameter, told in self._told.items():
            if parameter.requires_grad:
                self._told.pop(parameter)
                self.findings.withdraw(*told, "These weights have been unfrozen.")
        has_nothing = not (step.has_gradient or any(each.requires_grad for each in step.held))
        # Another optimizer may be training, or the weights may be frozen in turns.
        has_nothing = has_nothing and not any(isinstance(each, nn.Parameter) for each in step.reached.values())
        has_nothing = has_nothing and not any(id(each) in step.reached for each in step.held)
        if self._idle.count(step.optimizer, has_nothing and step.backward_site is not None) == STRIKES:
            summary = f"All {len(step.held):,} parameters in the optimizer are frozen, so nothing learns."
            self._tell("everything-frozen", summary, step, step.held, is_certain=True)
        if self._steps.count(step.optimizer, True) == STRIKES and step.reached and not has_nothing:
            self._fresh_layers(step)

    def _fresh_layers(self, step: Step) -> None:
        """A layer with random weights that was frozen along with the old ones around it."""
        calls = sorted(step.calls.values(), key=lambda each: each[1].order)
        layers = [module for module, call in calls if call.has_grad and registered(module, "_parameters")]
        for layer in layers if self.findings.wants("new-layer-frozen") else ():
            weights = list(registered(layer, "_parameters").values())
            sites = {self._history.of(each).frozen_at for each in weights}
            if any(each.requires_grad for each in weights) or None in sites or all(each.dim() < 2 for each in weights):
                continue
            new = self._new_part(step, layer, is_last=layer is layers[-1])
            if new is None or step.atlas.words(layer) & UNTRAINED_WORDS:
                continue
            inside = set(map(id, new.parameters()))
            others = (each for each in step.atlas.root(layer).parameters() if id(each) not in inside)
            is_fresh = all(self._history.is_fresh(each, layer) and step.atlas.owner(each) is layer for each in weights)
            if is_fresh and any(self._history.of(each).frozen_at in sites for each in others):
                name = step.atlas.name(new)
                summary = f"`{name}` is new, but was frozen with the rest, so it keeps its random first weights."
                self._tell("new-layer-frozen", summary, step, weights, layers=f"`{name}`", built=built_line(new))

    def _new_part(self, step: Step, layer: nn.Module, is_last: bool) -> nn.Module | None:
        """The wholly frozen part with this layer that was put into a finished model, or is its only unloaded head."""
        for part in step.atlas.lineage(layer):
            if attachment := self._history.attachments.get(part):
                if any(each.requires_grad for each in part.parameters()):
                    break
                root = built_line(step.atlas.root(layer))
                sites = built_sites(layer)
                # A wrapper around an old layer is attached too.
                is_made_for_it = root not in sites and any(code is attachment.site[0] for code, _ in sites)
                return part if is_made_for_it else None
        if not (is_last and self._in_loss.get(layer)):
            return None
        others = [each for each in step.atlas.root(layer).modules() if each is not layer]
        states = [self._history.is_fresh(w, each) for each in others for w in registered(each, "_parameters").values()]
        is_old = [self._history.of(each).is_loaded for each in step.atlas.root(layer).parameters()]
        return layer if any(is_old) or (states and not any(states)) else None

    def _tell(self, check: str, summary: str, step: Step, weights: list[Tensor], **facts: Any) -> None:
        sites = Counter(self._history.of(each).frozen_at for each in weights)
        origin = sites.most_common(1)[0][0]
        for weight in weights:
            self._told[weight] = check, origin or step.site
        self.findings.tell(check, summary, origin=origin, at=step.site, step=self.loop.step, **facts)
