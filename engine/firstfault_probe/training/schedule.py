"""Checks that the learning rate is not 0, and that its schedule does not end long before the run does."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.training import search, source
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.optimizers import rate_of
from firstfault_probe.training.taps import tap

ZERO = "learning-rate-always-zero"
FEWEST_STEPS = 10
MAX_WRAPPERS = 4
LONGEST_EPOCH = 5000  # steps at 0 that are taken for the first epoch of a warm-up, or a wait before it
# A schedule has ended early once the rate has been below this share of its peak for this share of the run.
# The last two are for one that counts epochs and is stepped after each batch.
ENDINGS = ((1e-9, 1 / 4), (0.9e-4, 1 / 2), (0.9e-3, 3 / 4), (1.1e-3, 1 / 2), (1.1e-2, 7 / 8))
COSINE_SPANS = 3  # times T_max, after which a cosine has climbed back and fallen again
# Their arguments are usually counted in epochs.
BY_EPOCH = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.ReduceLROnPlateau,
)


class _Zero(NamedTuple):
    """Why a rate has been 0 from the start."""

    origin: Site | None
    patience: int = FEWEST_STEPS
    reason: str = ""


@dataclass
class _Course:
    """How an optimizer's learning rate has gone under its latest scheduler."""

    made: Site | None = None
    kind: type | None = None
    stepped: list[Site] = field(default_factory=list)
    is_in_batch_loop: bool = False
    stays_at_zero: bool = False  # as its scheduler says
    advances: int = 0
    steps: int = 0
    rate: float = 0.0
    peak: float = 0.0
    low: list[int] = field(default_factory=lambda: [0] * len(ENDINGS))  # steps in a row below each ending
    zero: _Zero | None = None
    told: tuple[str, Site | None] | None = None

    @property
    def is_per_batch(self) -> bool:
        """Whether the user steps a scheduler that usually counts epochs after each batch of each epoch."""
        is_each_step = self.is_in_batch_loop and self.advances >= self.steps - 1
        return is_each_step and self.kind is not None and issubclass(self.kind, BY_EPOCH)


class Schedule(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._courses: ById[_Course] = ById()
        self._schedulers = IdSet()
        self._at_zero: list[_Course] = []  # They outlive their optimizers.
        self._last_learning = -FEWEST_STEPS  # the last step of any optimizer with a rate
        # Unlike a tap on `step`, this leaves torch's warnings pointing at the user's line.
        loop.on_stop(tap(lr_scheduler._enable_get_lr_call, "__init__", lambda _, each: self._on_scheduler(each)))
        for name in ("_reset", "step"):
            loop.on_stop(tap(lr_scheduler.ReduceLROnPlateau, name, self._on_scheduler))

    def _on_scheduler(self, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        optimizer = scheduler.optimizer
        for _ in range(MAX_WRAPPERS):  # such as accelerate's. The attribute may also be the optimizer itself, or None.
            if isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
                optimizer = inner
        course = self._courses.get(optimizer)
        if course is None or scheduler not in self._schedulers:
            self._schedulers.add(scheduler)
            made = source.line_making(scheduler, "sched")
            self._courses[optimizer] = _Course(made, type(scheduler), told=course.told if course else None)
            return
        course.advances += 1
        if course.advances <= 2:
            course.stepped = sites = running_sites()
            course.is_in_batch_loop = (
                bool(sites) and "step" in source.text_at(sites[-1]) and source.loop_depth(sites) > 1
            )
            course.stays_at_zero = not course.peak and _stays_at_zero(scheduler)
        is_cosine = type(scheduler) is lr_scheduler.CosineAnnealingLR
        if is_cosine and scheduler.last_epoch == COSINE_SPANS * scheduler.T_max and course.is_per_batch:
            summary = (
                f"The cosine schedule ended after {scheduler.T_max:,} steps, and the learning rate has been swinging "
                "up and down since."
            )
            self._tell_ended(course, summary)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        rate = rate_of(optimizer)
        if rate is None:
            return
        course = self._courses.get(optimizer) or self._courses.setdefault(optimizer, _Course())
        course.steps += 1
        # A sudden fall from the peak is no decay: it ends a search for the rate.
        is_restart = course.rate == course.peak and 0 < rate < course.peak / 100
        course.rate, course.peak = rate, rate if is_restart else max(course.peak, rate)
        if rate > 0:
            self._last_learning = self.loop.steps
        if rate > ENDINGS[-1][0] * course.peak:
            if course.low[-1]:
                course.low = [0] * len(ENDINGS)
            if course.told and course.told[0] == ZERO:
                self.findings.withdraw(*course.told, "The learning rate has risen after all.")
                course.told = None
        elif not course.told:
            course.low = [
                count + 1 if rate <= level * course.peak else 0 for count, (level, _) in zip(course.low, ENDINGS)
            ]
            self._judge(optimizer, course, rate)

    def _judge(self, optimizer: Optimizer, course: _Course, rate: float) -> None:
        # A rate of 0 is also a way to rest one of several optimizers.
        is_resting = self.loop.steps - self._last_learning < FEWEST_STEPS
        if not course.peak:
            if course.steps == FEWEST_STEPS:
                course.zero = _cause_of_zero(optimizer, course, self._history.making(optimizer).site)
                self._at_zero = [*self._at_zero[-7:], course]
            if course.zero and course.steps >= course.zero.patience and not is_resting:
                self._tell_zero(course)
            return
        is_resting = is_resting and course.kind is None
        endings = len(ENDINGS) if course.is_per_batch else 3
        if not course.is_per_batch and (not course.advances or course.kind is lr_scheduler.ReduceLROnPlateau):
            endings = 1  # A low rate may be the answer to a plateau.
        for count, (_, share) in zip(course.low[:endings], ENDINGS):
            if count >= max(FEWEST_STEPS, share * course.steps) and not is_resting:
                summary = (
                    f"The learning rate fell from {course.peak:.3g} to next to nothing within "
                    f"{course.steps - count:,} steps. It is {rate:.3g} at step {course.steps:,}, and the run goes on."
                )
                self._tell_ended(course, summary)
                return

    def job_ended(self) -> None:
        for course in self._at_zero:
            if not (course.peak or course.told) and self.loop.steps - self._last_learning >= FEWEST_STEPS:
                self._tell_zero(course)

    def _tell_zero(self, course: _Course) -> None:
        assert course.zero is not None
        summary = f"The learning rate has been 0 in all {course.steps:,} steps so far, so no weight changes."
        summary += course.zero.reason
        self._tell(ZERO, summary, course, course.zero.origin, is_certain=True, scheduler=course.made)

    def _tell_ended(self, course: _Course, summary: str) -> None:
        stepped = source.if_it_says(course.stepped[-1], "step") if course.stepped else None
        facts = {"scheduler": course.made, "scheduler_step": stepped}
        if stepped and course.is_per_batch:
            self._tell("scheduler-stepped-per-batch", summary, course, stepped, **facts)
        else:
            self._tell("schedule-ends-early", summary, course, course.made, **facts)

    def _tell(self, check: str, summary: str, course: _Course, origin: Site | None, **facts: Any) -> None:
        at = next(reversed(running_sites()), None)
        course.told = check, origin or at
        self.findings.tell(check, summary, origin=origin, at=at, step=self.loop.step, **facts)


def _cause_of_zero(optimizer: Optimizer, course: _Course, made: Site | None) -> _Zero | None:
    if optimizer.defaults.get("relative_step"):  # Adafactor chooses a rate of its own.
        return None
    if not any(group.get("initial_lr") for group in optimizer.param_groups):
        if by_hand := source.running_line_with("['lr'] =", "['lr'] *="):
            return _Zero(by_hand, LONGEST_EPOCH)
        if optimizer.defaults.get("lr") or _says_rate_is_set():
            return _Zero(None, LONGEST_EPOCH)
        return _Zero(made or source.running_line_with("learning_rate"))
    if not (course.advances or _is_stepped_somewhere()):
        return _Zero(course.made, reason=" The scheduler is never stepped, so its warm-up never starts.")
    return _Zero(course.made, FEWEST_STEPS if course.stays_at_zero else LONGEST_EPOCH)


def _stays_at_zero(scheduler: Any) -> bool:
    """Whether a schedule of transformers gives 0 from here on. Any other may keep state, and is not asked."""
    if type(scheduler) is not lr_scheduler.LambdaLR:
        return False
    steps = range(scheduler.last_epoch, scheduler.last_epoch + LONGEST_EPOCH)
    return all(
        type(factor) is functools.partial
        and factor.func.__module__ == "transformers.optimization"
        and not any(map(factor, steps))
        for factor in scheduler.lr_lambdas
    )


def _says_rate_is_set() -> bool:
    """Whether the user's code sets rates by hand, as a warm-up of its own does."""
    return bool(search.files_matching(r"""\[['"]lr['"]\]\s*=(?!=)"""))


def _is_stepped_somewhere() -> bool:
    """Whether the running code steps a scheduler, or leaves that to a trainer."""
    sites = running_sites()
    texts = (each.text.lower() for site in sites for each in source.statements_beside(site))
    is_own_loop = bool(sites and source.if_it_says(sites[-1], "step"))
    return not is_own_loop or any(".step(" in text and re.search("sched|warm|lr", text) for text in texts)
