"""Starts the training checks in a process that has imported torch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from firstfault_probe.patching import Undo
from firstfault_probe.training.findings import Findings

# Each installs the hooks of one group of checks.
WATCHERS: list[Callable[[Findings], Undo]] = []


def watch_training(findings: Findings) -> Undo:
    undo = contextlib.ExitStack()
    for watch in WATCHERS:
        with contextlib.suppress(Exception):  # A torch that one group does not know must not cost the others.
            undo.callback(watch(findings))
    return undo.close
