"""What the probe was asked to do, and how `firstfault probe` hands that to the processes that it starts."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

VARIABLE = "FIRSTFAULT_PROBE"
FAULT_STATUS = 3

# What a process appends to the launcher's status file.
ATTACHED = "attached"
STOPPED = "stopped"


@dataclass(frozen=True)
class Options:
    light: bool = False
    from_step: int = 1
    headroom: bool = False
    keep_going: bool = False
    save: str | None = None  # folder for the operands of a fault
    command: str | None = None  # shell-quoted and without its secrets; set only under `firstfault probe`
    status_file: str | None = None

    def __post_init__(self) -> None:
        if self.from_step < 1:
            raise ValueError("steps count from 1, so the first step to probe must be at least 1")
        if self.light and (self.headroom or self.save):
            raise ValueError("the headroom table and saved operands need the full probe, not the light one")

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> Options:
        return cls(**json.loads(text))

    def tell_launcher(self, status: str) -> None:
        if self.status_file is None:
            return
        try:
            with open(self.status_file, "a", encoding="ascii") as file:
                file.write(status + "\n")
        except OSError:
            pass  # The launcher is on another machine, or has ended.
