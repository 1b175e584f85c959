"""Checks that gradients do not outlive the step that applied them."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.identity import ById, IdSet
from firstfault_probe.training import source
from firstfault_probe.training.atlas import Atlas
from firstfault_probe.training.graph import leaves_of, nodes_under
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop, Observer, users_line
from firstfault_probe.training.optimizers import held_by, is_torchs
from firstfault_probe.training.order import STRIKES, Mark, can_clear_after, mark_of
from firstfault_probe.training.readings import Readings

CHECK = "gradients-never-cleared"
MAX_PASSES = 8  # that are followed in one step


@dataclass
class _Leftovers:
    """The gradients that an optimizer's last step applied, and that nothing has touched since but backward passes."""

    marks: ById[Mark] = field(default_factory=ById)
    added_to: set[int] = field(default_factory=set)
    passes: int = 0
    strikes: int = 0
    peaks: Readings = field(default_factory=Readings)  # since `grad.data.zero_()` leaves no mark


class Clearing(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._leftovers: ById[_Leftovers] = ById()
        self._is_following = False
        self._has_closure = False
        self._backward: Site | None = None
        self._cleared_at: Site | None = None
        self._by_hand = Readings()
        self._by_hand_leaf = IdSet()

    def gradients_cleared(self, owner: Optimizer | nn.Module) -> None:
        if self.loop.is_inspecting and source.loop_depth(sites := running_sites()):
            self._cleared_at = source.if_it_says(sites[-1], "zero_grad")

    def before_backward(self, roots: list[Tensor]) -> None:
        if self.loop.passes <= STRIKES and not (self.loop.steps or len(self._history.optimizers)):
            self._follow_hand_updates(roots)
        for _, left in self._leftovers.items() if self._is_following else ():
            self._backward = users_line()
            left.passes += 1
            for parameter, mark in left.marks.items():
                if mark_of(parameter) != mark or left.passes > MAX_PASSES:
                    left.marks.pop(parameter)
            for parameter, _ in list(left.marks.items())[-1:]:
                left.peaks.peak((left.strikes, left.passes), parameter.grad)

    def after_backward(self) -> None:
        for _, left in self._leftovers.items() if self._is_following else ():
            for parameter, mark in left.marks.items():
                if (now := mark_of(parameter)) and now[0] == mark[0] and now != mark:
                    left.marks[parameter] = now
                    left.added_to.add(id(parameter))

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._has_closure = has_closure

    def after_step(self, optimizer: Optimizer) -> None:
        if not (self._is_following or self.loop.is_inspecting):
            return
        left = self._leftovers.setdefault(optimizer, _Leftovers())
        kept = [each for each, mark in left.marks.items() if (mark_of(each) or (0,))[0] == mark[0]]
        kept = [each for each in kept if id(each) in left.added_to]
        left.strikes += bool(kept)
        if kept and left.strikes == STRIKES and _are_all_nonzero(left.peaks):
            self._tell(optimizer, kept)
        left.marks, left.added_to, left.passes = ById(), set(), 0
        if not kept and not left.strikes:
            left.peaks = Readings()
        # An optimizer of another kind may keep its momentum in the gradients.
        if self.loop.is_inspecting and left.strikes < STRIKES and is_torchs(optimizer):
            for parameter in held_by(optimizer):
                if mark := mark_of(parameter):
                    left.marks[parameter] = mark
        self._is_following = any(len(each.marks) for _, each in self._leftovers.items())

    def _tell(self, optimizer: Optimizer, kept: list[Tensor]) -> None:
        step = users_line()
        is_all = len(kept) == sum(each.grad is not None for each in held_by(optimizer))
        atlas = Atlas()
        whose = "The gradients" if is_all else f"The gradients of {atlas.names(atlas.owners(kept)) or 'some weights'}"
        summary = f"{whose} are not cleared after a step, so each step applies the earlier ones again."
        # A `zero_grad` that this loop has is in the wrong place, or is called on the wrong thing.
        is_alone = len(self._history.optimizers) == 1
        misplaced = self._cleared_at if is_alone else None
        called = source.if_it_says(step, "step")
        origin = misplaced or (called and (source.uncalled(called, "zero_grad") or called))
        facts: dict[str, object] = {"optimizer_step": step, "backward": self._backward, "zero_grad": misplaced}
        facts["can_clear_after_step"] = (not self._has_closure and can_clear_after(step, self._history)) or None
        self.findings.tell(CHECK, summary, origin=origin, at=step, step=self.loop.step, is_certain=True, **facts)

    def _follow_hand_updates(self, roots: list[Tensor]) -> None:
        """Without an optimizer, a step is a change of the weights between two backward passes."""
        if not self.loop.passes:
            leaves = leaves_of(nodes_under(root.grad_fn for root in roots))
            for leaf in sorted(leaves, key=Tensor.numel)[-1:]:
                self._by_hand_leaf.add(leaf)
        for leaf in self._by_hand_leaf:
            self._by_hand.sample(("weights", self.loop.passes), leaf)
            self._by_hand.peak(("peak", self.loop.passes), leaf.grad)
        if self.loop.passes < STRIKES:
            return
        values, later = self._by_hand.read(), range(1, STRIKES + 1)
        is_kept = all(values.get(("peak", at), [0]) != [0] for at in later)
        if is_kept and all(values["weights", at] != values["weights", at - 1] for at in later):
            site = users_line()
            text = "".join(each.text for each in source.statements_beside(site))
            if ".grad.mul_(" not in text and ".grad *=" not in text:  # momentum
                summary = "The gradients are not cleared after an update, so each one applies the earlier ones again."
                self.findings.tell(CHECK, summary, origin=site, step=self.loop.step, backward=site)


def _are_all_nonzero(peaks: Readings) -> bool:
    values = peaks.read()
    return bool(values) and [0] not in values.values()
