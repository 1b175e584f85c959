"""Where one rank stood when it was last seen, whichever source shows it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from firstfault_engine.model.lines import Line
from firstfault_engine.model.traceback import Frame, Traceback

DEFAULT_GROUP = "0"

State = Literal["completed", "pending", "unknown"]  # Gloo does not record which


class Collective(NamedTuple):
    op: str  # as its source spells it
    size: int | None  # elements of input, where all ranks must pass as many
    dtype: str = ""
    state: State = "pending"
    place: tuple[str, int, str] | None = None  # the path, line and function of the user's call
    is_p2p: bool = False  # a send or receive, which differs between ranks by design


@dataclass(slots=True)
class History:
    """A rank's latest collectives in one process group, with no number left out."""

    title: str
    members: tuple[int, ...] = ()  # empty where the source does not show them
    first: int = 1  # the number of the first call; with no calls, of the next
    calls: list[Collective] = field(default_factory=list)
    line: Line | None = None  # the watchdog's, which shows only the call that timed out; None for a dump
    last_time: int = 0
    has_batched_sends: bool = False  # which some releases count as collectives, on the ranks that take part

    @property
    def last(self) -> int:
        return self.first + len(self.calls) - 1


class Stack(NamedTuple):
    """The main thread of one process, from a stack dump or from the traceback of a collective that failed."""

    start: Line
    frames: list[Frame]  # the innermost first
    own: Frame  # the user's innermost
    activity: str | None  # of the library code below that: "waiting", "data", "saving", "compiling" or "network"
    call: str  # what it waits in: "barrier", "backward", "forward", "p2p", or the library function that was called
    rank: int | None
    host: str | None = None
    pid: int | None = None
    traceback: Traceback | None = None  # None for a process that was still there

    @property
    def is_unusual_call(self) -> bool:
        """Whether it waits in something that is no part of every training step, nor of every job's end."""
        return self.call not in ("barrier", "backward", "forward", "p2p")


@dataclass(slots=True)
class RankState:
    """What the inputs show of where one rank is."""

    groups: dict[str, History] = field(default_factory=dict)  # by name
    dump: str | None = None  # the name of its Flight Recorder dump
    has_all_groups: bool = False  # it never used one that is not in `groups`
    stack: Stack | None = None
    finished: Line | None = None  # its word that it is done, with no step after it
    was_stopped: bool = False  # by its launcher, so it was still there

    @property
    def last_op(self) -> str | None:
        return next((history.calls[-1].op for history in self.groups.values() if history.calls), None)
