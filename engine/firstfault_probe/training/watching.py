"""Starts the training checks in a process that has imported torch."""

from __future__ import annotations

from firstfault_probe.training import taps
from firstfault_probe.training.checks import watch_loop
from firstfault_probe.training.findings import Findings
from firstfault_probe.training.inputs.watching import watch_inputs
from firstfault_probe.training.loop import Loop


def watch_training(findings: Findings) -> Loop:
    loop = Loop(findings)
    for watch in (watch_loop, watch_inputs):
        taps.safely(watch, loop)  # A torch that one group does not know must not cost the others.
    taps.safely(loop.start)
    return loop
