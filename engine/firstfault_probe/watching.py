"""The hooks of `firstfault run` and of the notebook extension. Each waits for the job to import its library."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from firstfault_probe.channel import IGNORE_VARIABLE, Channel
from firstfault_probe.crash.catching import Catcher
from firstfault_probe.patching import Undo, when_imported

if TYPE_CHECKING:
    from firstfault_probe.training.loop import Loop

Hook = Callable[[ModuleType], Undo]


class Watch:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.catcher = Catcher(channel, lambda: self._loop.passes + self._loop.steps if self._loop else None)
        self._loop: Loop | None = None
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        hooks: list[tuple[str, Hook]] = [
            ("traceback", self.catcher.watch_formatting),
            ("threading", self.catcher.watch_threads),
            ("torch", self._watch_torch),
            ("torch", self._watch_training),
            ("transformers.tokenization_utils_base", _watch_tokenizers),
        ]
        for name, hook in hooks:
            self._once_imported(name, hook)

    def stop(self) -> None:
        self._undo.close()

    def _once_imported(self, name: str, hook: Hook) -> None:
        def install(module: ModuleType) -> None:
            with contextlib.suppress(Exception):  # A version that we do not know must still import.
                self._undo.callback(hook(module))

        self._undo.callback(when_imported(name, install))

    def _watch_torch(self, torch: ModuleType) -> Undo:
        from firstfault_probe.crash.construction import watch_construction

        if self.channel.size == 0:  # once for the job, whose workers may be started anew in every epoch
            self.channel.send("state", "started", python=sys.executable)
        return watch_construction(torch)

    def _watch_training(self, torch: ModuleType) -> Undo:
        if os.environ.get(IGNORE_VARIABLE) == "all":
            return lambda: None
        from firstfault_probe.training.findings import Findings
        from firstfault_probe.training.watching import watch_training

        self._loop = watch_training(Findings(self.channel))
        return self._loop.stop


def watch_process(channel: Channel) -> None:
    """Watch until the process ends."""
    if channel.is_open:
        watch = Watch(channel)
        watch.start()
        watch.catcher.watch_uncaught()


def _watch_tokenizers(library: ModuleType) -> Undo:
    from firstfault_probe.crash.tokens import watch_tokenizers

    return watch_tokenizers(library)
