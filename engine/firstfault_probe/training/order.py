"""Checks the order of `zero_grad`, `backward` and `step`: each gradient is applied, and only once."""

from __future__ import annotations

import ast
import weakref
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.training import source
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop, Observer, users_line
from firstfault_probe.training.optimizers import held_by
from firstfault_probe.training.readings import Readings, spread

STRIKES = 3  # steps that show a mistake before it is told
PROBES = 4  # parameters of each optimizer that stand for the others
FIRST_STEPS = 16  # of an optimizer, in which the order is followed
DROPS_ALONE = 8  # passes that are cleared without a step, where no optimizer steps
DROPS_AMONG_OTHERS = 48  # the same, where another does
LONGEST_ACCUMULATION = 4096

Stack = tuple[Site, ...]
Mark = tuple[int, int]


def mark_of(parameter: Tensor) -> Mark | None:
    """What tells one state of its gradient from another, without a look at the values."""
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), gradient._version)


@dataclass
class _Round:
    """What has happened to an optimizer's gradients since its last step."""

    fresh: Stack | None = None  # the backward pass whose gradients are waiting
    dropped: list[tuple[Stack, Site | None]] = field(default_factory=list)  # passes, and the lines that cleared them
    is_used: bool = False  # by another optimizer
    is_in_closure: bool = False  # which an optimizer may call as often as it likes


@dataclass(eq=False)
class _Ledger:
    """What has happened to one optimizer. It outlives the optimizer, which may be gone when the job ends."""

    optimizer: weakref.ref[Optimizer]
    site: Site | None
    probes: IdSet = field(default_factory=IdSet)  # a few of its parameters
    marks: list[Mark | None] = field(default_factory=list)
    round: _Round = field(default_factory=_Round)
    steps: int = 0
    passes: int = 0
    drops: int = 0
    misses: int = 0  # passes that reached none of its parameters
    last_pass: Stack = ()
    emptied: int = 0  # steps in a row whose gradients had all been cleared
    wasted: list[int] = field(default_factory=list)  # for the last steps, the passes cleared before each
    samples: Readings = field(default_factory=Readings)  # of the weights, read only if it seems never to step
    is_excused: bool = False  # its weights change without its steps
    told: Site | None = None

    def sample_weights(self) -> None:
        for parameter in self.probes:
            self.samples.sample((id(parameter), self.passes), parameter)

    def have_weights_stayed(self) -> bool:
        """Whether all samples of each weight are the same. Something other than the optimizer may update them."""
        self.sample_weights()
        first: dict[int, list[float]] = {}
        samples = self.samples.read().items()
        return bool(samples) and all(first.setdefault(weight, values) == values for (weight, _), values in samples)


class Order(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._ledgers: list[_Ledger] = []
        self._by_optimizer: ById[_Ledger] = ById()
        self._stack: Stack = ()

    def optimizer_made(self, optimizer: Optimizer) -> None:
        ledger = _Ledger(weakref.ref(optimizer), self._history.making(optimizer).site)
        self._by_optimizer[optimizer] = ledger
        self._ledgers = [each for each in self._ledgers[-15:] if each.optimizer() or not each.steps] + [ledger]

    def before_backward(self, roots: list[Tensor]) -> None:
        self._stack = tuple(running_sites()) if self._ledgers else ()
        for ledger in self._ledgers:
            ledger.marks = [mark_of(each) for each in ledger.probes]

    def after_backward(self) -> None:
        for ledger in list(self._ledgers):
            if not ledger.probes:
                self._choose_probes(ledger)
            marks = [mark_of(each) for each in ledger.probes]
            if any(marks) and marks != ledger.marks:
                ledger.round.fresh = ledger.last_pass = self._stack
                ledger.round.is_used = False
                ledger.passes += 1
                if not ledger.steps and ledger.passes in (2, DROPS_ALONE):
                    ledger.sample_weights()
                if ledger.passes == LONGEST_ACCUMULATION:
                    self._tell_no_step(ledger)

    def _choose_probes(self, ledger: _Ledger) -> None:
        optimizer = ledger.optimizer()
        held = [each for each in held_by(optimizer) if each.grad is not None] if optimizer else []
        ledger.probes = IdSet(spread(held, PROBES))
        ledger.misses += not held
        if ledger.misses > DROPS_AMONG_OTHERS:  # It has shards or copies, or its turn has not come.
            self._ledgers.remove(ledger)

    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None:
        for ledger in self._ledgers:
            fresh = ledger.round.fresh
            if fresh is None or not _clears(owner, ledger):
                continue
            ledger.round.fresh = None
            if (
                not (ledger.round.is_used or ledger.round.is_in_closure)
                and len(ledger.round.dropped) < LONGEST_ACCUMULATION
            ):
                ledger.round.dropped.append((fresh, users_line()))
            ledger.drops += 1
            if not ledger.steps and ledger.drops == (DROPS_AMONG_OTHERS if self.loop.steps else DROPS_ALONE):
                self._tell_no_step(ledger)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure and (ledger := self._by_optimizer.get(optimizer)):
            ledger.round.is_in_closure = True

    def after_step(self, optimizer: Optimizer) -> None:
        ledger = self._by_optimizer.get(optimizer)
        if ledger is None or ledger.steps > FIRST_STEPS:
            return
        done, ledger.round = ledger.round, _Round()
        ledger.steps += 1
        if ledger.steps > FIRST_STEPS and ledger in self._ledgers:
            self._ledgers.remove(ledger)
        for other in self._ledgers:
            # Gradients that another optimizer has used are a by-product, as a discriminator's are of its generator's.
            other.round.is_used |= other.round.fresh is not None and other.round.fresh == done.fresh
        if ledger.told:
            self.findings.withdraw("optimizer-never-steps", ledger.told, "The optimizer has stepped after all.")
        self._judge(ledger, done)

    def _judge(self, ledger: _Ledger, done: _Round) -> None:
        is_empty = done.fresh is None and bool(done.dropped) and self._has_no_gradients(ledger)
        ledger.emptied = ledger.emptied + 1 if is_empty else 0
        if ledger.emptied == STRIKES:
            summary = "The gradients are cleared between `backward()` and `step()`, so the step has nothing to apply."
            self._tell("gradients-cleared-before-step", summary, done, is_certain=True)
        same = [each for each in done.dropped if each[0] == done.fresh]
        ledger.wasted = [*ledger.wasted[1 - STRIKES :], len(same)]
        # Steps that are skipped for an overflow or a spike do not come at even distances.
        if same and ledger.wasted == [len(same)] * STRIKES and not _uses_gradients(same[0][0]):
            summary = (
                f"Of the {len(same) + 1:,} backward passes before each step, only the last one counts: the gradients "
                "of the others are cleared before they are applied."
            )
            self._tell("accumulated-gradients-cleared", summary, _Round(done.fresh, same))

    def _has_no_gradients(self, ledger: _Ledger) -> bool:
        """Code may have put the gradients back, and an optimizer of another kind may have kept them."""
        optimizer = ledger.optimizer()
        readings = Readings()
        for at, parameter in enumerate(ledger.probes):
            readings.peak(at, parameter.grad)
        is_unknown = optimizer is None or not type(optimizer).__module__.startswith(("torch.optim.", "transformers."))
        return not is_unknown and all(peak == [0] for peak in readings.read().values())

    def _tell(self, check: str, summary: str, done: _Round, is_certain: bool = False) -> None:
        stack, clearing = done.dropped[-1]
        origin, at = source.if_it_says(clearing, "zero_grad"), users_line()
        if at and stack and at[0] is stack[-1][0] and source.loop_depth([at]) < source.loop_depth(stack[-1:]):
            origin = at  # The step stands after the loop over batches.
        facts: dict[str, object] = {
            "backward": stack[-1] if stack else None,
            "optimizer_step": at,
            "zero_grad": clearing,
        }
        facts["can_clear_after_step"] = (is_certain and can_clear_after(at, self._history)) or None
        self.findings.tell(check, summary, origin=origin, at=at, step=self.loop.step, is_certain=is_certain, **facts)

    def job_ended(self) -> None:
        for ledger in self._ledgers:
            if ledger.passes >= DROPS_ALONE and not ledger.steps:
                self._tell_no_step(ledger, is_over=True)

    def _tell_no_step(self, ledger: _Ledger, is_over: bool = False) -> None:
        if (
            ledger.steps
            or ledger.is_excused
            or ledger.told
            or not ledger.last_pass
            or _uses_gradients(ledger.last_pass)
        ):
            return
        if any(self._history.of(each).is_trained for each in ledger.probes):
            return
        # A step may be waiting for the end of an epoch. A loss scaler may skip it, and the compiler may hide it.
        is_due = is_over or ledger.passes >= LONGEST_ACCUMULATION
        is_hidden = self.loop.is_compiled or "scale" in source.text_at(ledger.last_pass[-1])
        at = ledger.last_pass[-1]
        backward = source.if_it_says(at, "backward")  # Otherwise a trainer runs the loop.
        if (is_hidden or not is_due) and (not backward or any(map(_may_step, ledger.last_pass))):
            return
        if not ledger.have_weights_stayed():
            ledger.is_excused = True
            return
        origin = backward and (source.uncalled(backward, "step") or backward)
        ledger.told = origin or at
        summary = f"After {ledger.passes:,} backward passes the optimizer has not stepped, so its weights never change."
        facts = {"optimizer": ledger.site, "backward": backward}
        is_certain = bool(ledger.drops) and not self.loop.steps
        self.findings.tell(
            "optimizer-never-steps", summary, origin=origin, at=at, step=self.loop.step, is_certain=is_certain, **facts
        )


def _clears(owner: Optimizer | nn.Module, ledger: _Ledger) -> bool:
    if isinstance(owner, nn.Module):
        return set(map(id, ledger.probes)) <= set(map(id, nn.Module.parameters(owner)))
    optimizer = ledger.optimizer()
    return optimizer is not None and optimizer.param_groups is owner.param_groups  # as a wrapper's are


def can_clear_after(step: Site | None, history: History) -> bool:
    """Whether a `zero_grad()` just after the step is right: no later line reads gradients or adds to them."""
    return step is not None and len(history.optimizers) == 1 and not _uses_gradients((step,))


def _uses_gradients(stack: Stack) -> bool:
    """Whether the code around a backward pass reads `.grad` itself, as for a Fisher matrix or an attack."""
    return any("grad" in code.co_names for code, _ in stack)


def _may_step(site: Site) -> bool:
    """Whether the site's file has a call that could step an optimizer later."""
    calls = (each.func for each in ast.walk(source.tree_of(site[0].co_filename)) if isinstance(each, ast.Call))
    steps = (ast.unparse(each) for each in calls if isinstance(each, ast.Attribute) and each.attr == "step")
    return any("sched" not in text.lower() for text in steps)
