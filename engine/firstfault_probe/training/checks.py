"""Adds the checks of parameters, order, modes, ranks and memory to the loop."""

from __future__ import annotations

from firstfault_probe.training.clearing import Clearing
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop
from firstfault_probe.training.memory import Memory
from firstfault_probe.training.modes import Modes
from firstfault_probe.training.order import Order
from firstfault_probe.training.parameters.evidence import Evidence
from firstfault_probe.training.parameters.frozen import Frozen
from firstfault_probe.training.parameters.gradients import Gradients
from firstfault_probe.training.parameters.membership import Membership
from firstfault_probe.training.parameters.rounding import Rounding
from firstfault_probe.training.parameters.zeros import Zeros
from firstfault_probe.training.ranks import Ranks
from firstfault_probe.training.schedule import Schedule


def watch_loop(loop: Loop) -> None:
    history = History(loop)
    evidence = Evidence(loop, history)
    membership, gradients, rounding = Membership(loop, history), Gradients(loop, history), Rounding(loop, history)
    frozen, ranks = Frozen(loop, history), Ranks(loop, history)
    evidence.judges += [each.judge for each in (membership, gradients, frozen, rounding, ranks, Zeros(loop))]
    # The history comes first, and `rounding` asks for a step to be inspected before `evidence` looks.
    observers = [history, rounding, evidence, membership, gradients, frozen, ranks]
    observers += [Order(loop, history), Clearing(loop, history), Schedule(loop, history), Modes(loop), Memory(loop)]
    for observer in observers:
        loop.add(observer)
