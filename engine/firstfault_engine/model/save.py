"""One checkpoint that a job wrote, began to write, or started from."""

from dataclasses import dataclass
from typing import Literal

from firstfault_engine.model.checkpoint import Contents
from firstfault_engine.model.lines import Line

SaveState = Literal[
    "complete",
    "unfinished",  # nothing shows that it was written to its end
    "failed",
    "deleted",
    "overwritten",
    "not-finite",  # its tensors hold NaN or Inf
    "absent",  # from a folder that could be seen
]


@dataclass(slots=True, eq=False)
class Save:
    """One checkpoint, as the log or the disk shows it."""

    path: str | None
    step: int | None = None  # as its name or its line states it
    epoch: int | None = None  # the same
    line: Line | None = None  # the first that tells of it
    state: SaveState = "complete"
    finish: Line | None = None  # the word that the training ended, where only that shows it to be complete
    is_on_disk: bool = False
    has_trainer_state: bool = False
    contents: Contents | None = None  # where its tensors were read
    is_before_start: bool = False  # the job was resumed from it
    # The diagnosis places a copy in the training, as far as that can be told.
    index: int | None = None  # of the last of the training's lines before it, or -1
    total_steps: int | None = None
