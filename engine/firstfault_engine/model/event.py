"""One thing that happened in a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

from firstfault_engine.model.crash import CrashState
from firstfault_engine.model.entry import Entry, Role
from firstfault_engine.model.lines import Line
from firstfault_engine.model.report import Category, Confidence, Location, OutdatedUse
from firstfault_engine.model.traceback import Traceback

Kind = Literal[
    "exception",  # a Python traceback, or its last line alone
    "message",  # any other line that tells of an error
    "exit",  # a process's end, as a launcher, shell or scheduler reports it
    "metric",  # a loss, gradient norm or loss scale that went wrong
    "check",  # the user's own test for NaN or Inf
    "inferred",  # worked out by comparing ranks, or read from a record or a dump
]
CONFIDENCES: tuple[Confidence, ...] = ("possible", "likely", "confirmed")


class Severity(IntEnum):
    """How surely an event was the end of its process."""

    WARNING = 1  # logged as a warning
    ERROR = 2  # logged or caught: the process may have gone on
    FATAL = 3  # uncaught, or stated by the kernel or the scheduler
    PROOF = 4  # observed at its origin; it explains whatever follows


@dataclass(frozen=True, slots=True, eq=False)
class Event:
    """A reader gives `kind`, `line` and what else it knows. The diagnosis makes a copy that has the `entry`."""

    kind: Kind
    line: Line  # the deciding one
    signal: str | None = None  # what catalogue entries match, where they do not match text
    severity: Severity = Severity.FATAL
    facts: Mapping[str, str] = field(default_factory=dict)
    evidence: Sequence[Line] = ()  # further lines, the most telling first
    rank: int | None = None
    local_rank: int | None = None
    host: str | None = None
    step: int | None = None  # the one in which it happened, where that is known
    location: Location | None = None
    library_location: Location | None = None
    origin: Location | None = None  # the line to change, where a reader knows it
    places: Mapping[str, Location] = field(default_factory=dict)  # the lines that a live check names, by their part
    outdated: Sequence[OutdatedUse] = ()
    observations: Sequence[str] = ()  # what the live process or the environment showed, a sentence each
    crash_state: CrashState | None = None
    rank_is_certain: bool = False  # `rank` started it, whatever the other ranks say
    last_seen: Line | None = None  # where it ends or last recurs, if that is not `line`
    traceback: Traceback | None = None
    entry: Entry | None = None
    confidence: Confidence = "confirmed"
    topic: Category | None = None  # for an error whose entry is a general one

    @property
    def role(self) -> Role:
        return self.entry.role if self.entry else "wrapper"

    @property
    def category(self) -> Category | None:
        return self.topic or (self.entry.category if self.entry else None)

    @property
    def is_general(self) -> bool:
        """Whether its entry is a catch-all, which tells little about the mechanism."""
        return self.entry is None or self.entry.priority < 0

    @property
    def is_numeric_symptom(self) -> bool:
        """Whether it is a bad value in a metric or a print, which by itself stops no job."""
        return self.kind in ("metric", "check")

    @property
    def is_timeout(self) -> bool:
        """Whether a rank waited for another that was still connected."""
        text = self.line.text.lower() if self.role == "victim" else ""
        return any(words in text for words in ("timed out", "timeout", "timing out")) and "connection" not in text

    @property
    def ended_a_thread(self) -> bool:
        frames = self.traceback.frames if self.traceback and self.location else []
        is_error = self.role == "cause" and self.severity == Severity.ERROR
        return is_error and any(frame.function == "_bootstrap_inner" for frame in frames)

    @property
    def last_line(self) -> Line:
        """The line after which to look for signs that the job went on."""
        return self.last_seen or self.line

    def follows_from(self, other: "Event") -> bool:
        """Whether the catalogue says that `other` brings this about."""
        explainers = self.entry.consequence_of if self.entry and self.entry is not other.entry else []
        return other.entry is not None and (other.entry.id in explainers or other.category in explainers)

    def at_most(self, ceiling: Confidence) -> "Event":
        """A copy whose confidence is no higher than `ceiling`."""
        return replace(self, confidence=min(self.confidence, ceiling, key=CONFIDENCES.index))

    def quoting(self, line: Line, index: int = 1) -> "Event":
        """A copy with `line` among its evidence, at `index` or else at the end."""
        return replace(self, evidence=[*self.evidence[:index], line, *self.evidence[index:]])

    def with_facts(self, **facts: str) -> "Event":
        return replace(self, facts={**self.facts, **facts})
