"""What reading a job's files gives: the lines worth keeping, the metrics, and what could not be read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from firstfault_engine.model.lines import Line
from firstfault_engine.model.series import MetricSeries


class Unread(NamedTuple):
    """An input that may hold the answer, and could not be read to its end. It rules out a verdict of no failure."""

    source: str
    reason: str  # follows the name in a sentence: "is encrypted"


@dataclass(slots=True)
class JobLog:
    """Everything that was read. Lines are in file order, one file after another."""

    lines: list[Line] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    strays: set[str] = field(default_factory=set)  # sources that lay in a folder, under a name that is no log's
    notes: list[str] = field(default_factory=list)  # what was passed over, and why
    unread: list[Unread] = field(default_factory=list)
    modified: dict[str, float] = field(default_factory=dict)  # by source, when its file last changed
    series: list[MetricSeries] = field(default_factory=list)  # every value, also of lines not kept
    dumps: list[Path] = field(default_factory=list)  # Flight Recorder dumps, found and not read
    on_dump_read: Callable[[int], None] | None = None  # is told each one's bytes, for the reader's progress
    checkpoints: list[Path] = field(default_factory=list)  # checkpoint folders and files, found and not read
    named_checkpoints: list[Path] = field(default_factory=list)  # those that the user asked about
    has_log: bool = True  # False where the input is checkpoints and what lies in them
    on_progress: Callable[[int, int | None], None] | None = None  # is told a checkpoint's bytes read, and their total
    records: list[dict[str, Any]] = field(default_factory=list)  # what the job's processes sent to `firstfault run`
    streams: Literal["together", "apart"] | None = None  # where standard error was surely read: in one pipe or two
    is_growing: bool = False  # the job is being watched, so its last lines are not its last words
