"""Starts the training checks in a process that has imported torch."""

from __future__ import annotations

from collections.abc import Callable

from firstfault_probe.patching import Undo
from firstfault_probe.training import taps
from firstfault_probe.training.checks import watch_loop
from firstfault_probe.training.findings import Findings
from firstfault_probe.training.inputs.watching import watch_inputs
from firstfault_probe.training.loop import Loop

# Each adds one group of checks to the loop.
WATCHERS: list[Callable[[Loop], None]] = [
    watch_loop,
    watch_inputs,
]


def watch_training(findings: Findings) -> Undo:
    loop = Loop(findings)
    for watch in WATCHERS:
        taps.safely(watch, loop)  # A torch that one group does not know must not cost the others.
    taps.safely(loop.start)
    return loop.stop
