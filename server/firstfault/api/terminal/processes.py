"""Tells what the ranks of a silent job are doing, from Linux's /proc. Elsewhere nothing is seen."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Literal, NamedTuple

Activity = Literal[
    "working",  # a rank computes, reads or writes
    "blocked",  # all ranks of the job are in sight, and each waits for something that sets no time
    "unknown",
]

_BY_WEIGHT: tuple[Activity, ...] = ("working", "unknown", "blocked")  # the first that is seen holds for the job
_PROC = Path("/proc")
# Each by the second. The threads of a logger or a watchdog stay below them.
_BUSY_SECONDS = 0.05
_BUSY_BYTES = 100_000
_BUSY_FAULTS = 10
# Where the kernel may hold a sleep: up to Python 3.10 that is a `select`. With "0" it does not tell.
_SLEEPS = re.compile(r"nanosleep|select|poll_schedule_timeout|^0$")
_GPU_FILES = ("/dev/nvidia", "/dev/kfd")


class _Process(NamedTuple):
    rank: int
    is_job_here: bool  # no rank of it is on another machine
    seconds: float  # of CPU time, with that of its children that have ended
    faults: int
    transferred: int  # bytes
    is_running: bool  # or waits for a core
    will_wake: bool  # it may sleep for a set time, or waits for a disk
    has_gpu: bool


class Ranks(NamedTuple):
    activity: Activity
    numbers: list[int]
    alone_at_work: int | None = None  # the one rank that works, if all the others are blocked


class RankProcesses:
    """The ranks under a terminal's shell, with their workers."""

    def __init__(self, shell: int | None, looks_kept: int) -> None:
        self._shell = shell
        self._looks: deque[tuple[float, dict[int, _Process]]] = deque(maxlen=looks_kept)

    def look(self, silence: float) -> Ranks:
        """Returns what they have done since the oldest of the kept looks that lies within the silence."""
        now, found = monotonic(), dict(_ranks_under(self._shell)) if self._shell else {}
        then, before = next((look for look in self._looks if now - look[0] < silence), (now, found))
        self._looks.append((now, found))
        numbers = sorted({process.rank for process in found.values()})
        if not found or now == then:
            return Ranks("unknown", numbers)
        seen = {(process.rank, _activity(process, before.get(pid), now - then)) for pid, process in found.items()}
        activity = next(each for each in _BY_WEIGHT if any(each == other for _, other in seen))
        awake = {rank for rank, each in seen if each != "blocked"}
        is_alone = activity == "working" and len(awake) == 1 < len(numbers)
        return Ranks(activity, numbers, awake.pop() if is_alone else None)


def _activity(now: _Process, before: _Process | None, seconds: float) -> Activity:
    before = before or now._replace(seconds=0, faults=0, transferred=0)
    is_busy = now.is_running or now.seconds - before.seconds > _BUSY_SECONDS * seconds
    # A process that waits for its GPU spins, so there CPU time alone shows no work.
    computes = is_busy and (not now.has_gpu or now.faults - before.faults > _BUSY_FAULTS * seconds)
    if computes or now.transferred - before.transferred > _BUSY_BYTES * seconds:
        return "working"
    return "unknown" if is_busy or now.will_wake or not now.is_job_here else "blocked"


def _ranks_under(shell: int) -> Iterator[tuple[int, _Process]]:
    children: dict[int, list[tuple[int, list[bytes]]]] = {}
    for folder in _PROC.glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            status = (folder / "stat").read_bytes().rpartition(b")")[2].split()  # proc(5), from the third field on
            children.setdefault(int(status[1]), []).append((int(folder.name), status))
    pending = children.pop(shell, [])
    for pid, status in pending:
        pending += children.pop(pid, [])
        with suppress(OSError, KeyError, ValueError):  # no rank, or not ours to see
            yield pid, _read(_PROC / str(pid), status)


def _read(folder: Path, status: list[bytes]) -> _Process:
    variables = dict(each.partition(b"=")[::2] for each in (folder / "environ").read_bytes().split(b"\0"))
    counts = dict(line.split(": ") for line in (folder / "io").read_text().splitlines())
    return _Process(
        rank=int(variables[b"RANK"]),
        is_job_here=variables[b"WORLD_SIZE"] in (variables.get(b"LOCAL_WORLD_SIZE"), variables.get(b"LOCAL_SIZE")),
        seconds=sum(map(int, status[11:15])) / os.sysconf("SC_CLK_TCK"),
        faults=sum(map(int, status[7:11])),
        transferred=int(counts["rchar"]) + int(counts["wchar"]),
        is_running=status[0] == b"R",
        will_wake=status[0] == b"D" or bool(_SLEEPS.search((folder / "wchan").read_text())),
        has_gpu=any(target.startswith(_GPU_FILES) for target in _open_files(folder)),
    )


def _open_files(folder: Path) -> Iterator[str]:
    for link in (folder / "fd").iterdir():
        with suppress(OSError):  # it has just been closed
            yield os.readlink(link)
