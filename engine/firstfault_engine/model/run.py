"""All that is known of one run of a job. Readers fill it in, and analyzers only read it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.model.checkpoint import Contents
from firstfault_engine.model.event import Event
from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.indexed_log import IndexedLog
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.lines import Line
from firstfault_engine.model.rank_state import RankState, Stack
from firstfault_engine.model.ranks import RankMap
from firstfault_engine.model.report import OtherJob
from firstfault_engine.model.save import Save
from firstfault_engine.model.timeline import Timelines
from firstfault_engine.model.traceback import Traceback


@dataclass(slots=True)
class Profile:
    """What the job says about itself."""

    facts: dict[str, str] = field(default_factory=dict)  # for the conditions and templates of catalogue entries
    environment: dict[str, str] = field(default_factory=dict)  # versions, device and dtype
    settings: dict[str, str] = field(default_factory=dict)  # as the job spells them


class Setup(NamedTuple):
    """What the caller knows of where the job ran. The paths are absolute."""

    python: Path | None = None  # the job's interpreter, or its environment's folder
    source: Path | None = None  # the folder of its code
    selected_python: Path | None = None  # the editor's interpreter, which a pasted log may have nothing to do with


class JobRecord(NamedTuple):
    """A scheduler's record of the job."""

    summary: str
    is_completed: bool
    ending: Event | None  # how the scheduler ended the job, if it did
    other_jobs: list[OtherJob]  # those that were listed with it


@dataclass(slots=True)
class Run:
    """One run of a job, with the facts that the readers have added."""

    inputs: JobLog  # its share of the files, with their metric series and what could not be read
    frameworks: Frameworks  # all that are known, whether or not the job uses them
    log: IndexedLog
    ranks: RankMap
    timelines: Timelines
    tracebacks: list[Traceback]
    name: str = ""
    is_attempt: bool = False  # its launcher restarted it, or restarted the one before
    exit_code: int | None = None
    setup: Setup = field(default_factory=Setup)
    api_history: Path | None = None  # the folder of the libraries' tables
    profile: Profile = field(default_factory=Profile)
    events: list[Event] = field(default_factory=list)  # exceptions, exits, printed NaNs and the probe's records
    logged_errors: list[Event] = field(default_factory=list)  # lines that call themselves errors, known or not
    last_words: list[Line] = field(default_factory=list)  # of each file that has ended, unless they are a step
    warnings: list[Event] = field(default_factory=list)  # what the live process found to spoil the run
    saves: list[Save] = field(default_factory=list)
    checkpoints: list[Contents] = field(default_factory=list)  # those whose tensors were read, the newest first
    job_record: JobRecord | None = None
    states: dict[int, RankState] = field(default_factory=dict)  # by rank, for those of which anything is known
    stacks_without_rank: list[Stack] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_exited_cleanly(self) -> bool:
        return self.exit_code == 0 or (self.job_record is not None and self.job_record.is_completed)

    def state_of(self, rank: int) -> RankState:
        """The state for a reader to fill, which is made if the rank has none."""
        return self.states.setdefault(rank, RankState())
