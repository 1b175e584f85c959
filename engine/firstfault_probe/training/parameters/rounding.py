"""Checks that updates are not rounded away in 16-bit weights."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from firstfault_probe.crash.construction import built_sites
from firstfault_probe.crash.frames import Site
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.tensors import PRECISIONS
from firstfault_probe.training import source
from firstfault_probe.training.history import HALVES, History
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.optimizers import is_torchs, rate_of
from firstfault_probe.training.parameters.evidence import STRIKES, Step

LOST_SHARE = 2 / 3
NEAR_PEAK = 0.8  # of the schedule's highest rate
CAST_WORDS = {"dtype", "half", "bfloat", "float", "bf", "fp"}


@dataclass
class _Trial:
    """Updates are judged once, when they are largest: in the first steps after any warm-up."""

    rate: float = 0.0
    peak: float = 0.0
    is_rising: bool = True
    looks: int = 0  # steps that were inspected for it
    strikes: int = 0


class Rounding(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._trials: ById[_Trial] = ById()
        self._seen = IdSet()

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if (trial := self._trials.get(optimizer)) and (rate := rate_of(optimizer)) is not None:
            planned = max(group.get("initial_lr", 0.0) for group in optimizer.param_groups)
            trial.peak = max(trial.peak, rate)
            trial.is_rising = rate > trial.rate or rate < NEAR_PEAK * max(planned, trial.peak) or not rate
            trial.rate = rate
            if not trial.is_rising and trial.looks < STRIKES:
                trial.looks += 1
                self.loop.inspect(1)

    def judge(self, step: Step) -> None:
        is_new = self._seen.add(step.optimizer)
        if is_new and is_torchs(step.optimizer) and any(each.dtype in HALVES for each in step.held):
            self._trials[step.optimizer] = _Trial(rate_of(step.optimizer) or 0.0)
        trial = self._trials.get(step.optimizer)
        if trial is None or trial.is_rising:
            return
        share = _lost_share(step)
        trial.strikes += 1
        if share < LOST_SHARE or trial.strikes == STRIKES:
            self._trials.pop(step.optimizer)
        if share >= LOST_SHARE and trial.strikes == STRIKES:
            dtype = next(each.dtype for each in step.held if each.dtype in HALVES)
            summary = (
                f"{share:.0%} of the weights that have a gradient do not change in a step: they are stored in "
                f"{PRECISIONS[dtype]}, where updates at a learning rate of {trial.rate:.3g} round away."
            )
            facts: dict[str, Any] = {"dtype": str(dtype), "optimizer": step.making.site}
            origin = self._cast(step)
            self.findings.tell("updates-round-away", summary, origin=origin, at=step.site, step=self.loop.step, **facts)

    def _cast(self, step: Step) -> Site | None:
        halves = [each for each in step.held if each.dtype in HALVES]
        if site := Counter(self._history.of(each).cast_at for each in halves).most_common(1)[0][0]:
            return site if source.words_in(source.text_at(site)) & (CAST_WORDS | {"to", "type"}) else None
        built = (site for owner in step.atlas.owners(halves[:1]) for site in built_sites(owner))
        return next((site for site in built if source.words_in(source.text_at(site)) & CAST_WORDS), None)


def _lost_share(step: Step) -> float:
    lost = total = 0.0
    for parameter in step.held:
        before, after = (step.values.get((kind, id(parameter))) for kind in ("before", "after"))
        if before is None or after is None or id(parameter) not in step.has_gradient:
            continue
        gradient = step.values.get(("gradient", id(parameter)))
        weight = parameter.numel() / len(before)
        if gradient is None:  # 32 bits
            total += parameter.numel()
        for old, new, slope in zip(before, after, gradient or ()):
            total += weight * (slope != 0)
            lost += weight * (slope != 0 and old == new)
    return lost / total if total else 0.0
