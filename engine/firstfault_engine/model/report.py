"""The diagnosis of one job: the JSON of `firstfault diagnose`, and what every renderer reads."""

from typing import Literal

from pydantic import Field

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.base import Model
from firstfault_engine.model.crash import CrashState
from firstfault_engine.model.findings import Finding, TextEdit
from firstfault_engine.model.progress import Progress

PLACEHOLDER = lazy_pattern(r"<[a-zA-Z][\w ]{0,60}>")  # in a verify command, for the reader to fill in

Category = Literal[
    "numerics", "dtype", "shape", "device", "index", "autograd", "gpu-memory", "host-memory", "collective", "network",
    "hardware", "environment", "checkpoint", "data", "storage", "compile", "scheduler", "config", "crash", "user-code",
    "training",
]  # fmt: skip
Confidence = Literal["confirmed", "likely", "possible"]
Verdict = Literal["failure", "inconclusive", "no-failure"]
State = Literal["finished", "failed", "running", "stalled"]
Comparison = Literal["same-failure", "different-failure", "passed", "not-there-yet"]


class Evidence(Model):
    source: str
    line: int
    text: str


class Location(Model):
    path: str  # as the log prints it
    line: int
    function: str | None = None
    code: str | None = None
    package: str | None = None  # for a frame inside a library
    version: str | None = None
    local_path: str | None = None  # the file on this machine that the path was matched to
    cell: int | None = None  # where that is a notebook: the 1-based cell, within which the line counts


class Link(Location):
    """One line on the way from the mistake to the crash."""

    note: str  # what happens to the value here


class OutdatedUse(Location):
    """A keyword, name or module in the project that the installed release does not have."""

    column: int  # where `old` starts, in characters from 0
    old: str
    new: str | None = None  # what to write in its place, where that is certain
    note: str

    @property
    def location(self) -> Location:
        return Location(path=self.path, line=self.line, code=self.code, local_path=self.local_path)


class RepairEdit(TextEdit):
    checksum: int  # CRC-32 of the text that it was made for, in UTF-8


class Repair(Model):
    """The exact change that mends a cause."""

    title: str
    diff: str | None  # for people: of a notebook's cells, where the patch is of its JSON. None if it holds a secret.
    edits: list[RepairEdit]


class Hypothesis(Model):
    """One possible mechanism behind a symptom that has several."""

    title: str
    check: str  # what tells it from the others
    id: str | None = None  # its catalogue entry


class Trace(Model):
    """What is needed to follow an exception, or a live check's finding, back through the source."""

    message: str  # `Type: message`
    frames: list[Location]  # those in the user's code, outermost first
    facts: dict[str, str] = {}
    places: dict[str, Location] = {}  # the lines that a finding names, by their part in it


class Cause(Model):
    id: str
    category: Category
    title: str
    error: str | None = None  # in its own words, where the cause is one
    explanation: str
    confidence: Confidence
    rank: int | None = None  # global
    local_rank: int | None = None
    host: str | None = None
    step: int | None = None  # as the log or the probe counts
    is_after_step: bool = False  # `step` is only the last that was logged, and the failure came later
    epoch: int | None = None  # where the log shows one beside that step
    location: Location | None = None  # the deepest frame of the user's code
    library_location: Location | None = None  # the failing frame, where that is in a library
    origin: Location | None = None  # the line to change, where the evidence leads there; in the source folder
    chain: list[Link] = []  # from the origin to the crash
    patch: str | None = None  # a unified diff for `patch -p1` in the source folder, where the change is exact
    repair: Repair | None = None  # the same change, for `--fix` and the editor
    observations: list[str] = []  # what the live process or the environment showed, a sentence each
    outdated: list[OutdatedUse] = []  # the one that failed, then all others that the same release breaks
    crash_state: CrashState | None = None
    trace: Trace | None = None
    is_observed: bool = False  # the probe saw the fault at run time
    is_catch_all: bool = False  # its entry takes any error of a kind, and knows nothing of this one
    evidence: list[Evidence] = []
    hypotheses: list[Hypothesis] = []  # most likely first
    fix: list[str] = []
    snippet: str | None = None  # code or configuration for the first fix that has one, in the job's own stack
    command: str | None = None  # the job's own, where the log or the caller gives it
    verify: str | None = None  # a part that the log does not show is a placeholder in angle brackets
    verify_note: str | None = None  # what the command needs, and what its output should be
    traceback: list[str] = []
    lint_rules: list[str] = []  # rules whose findings could explain this failure
    references: list[str] = []


class Collateral(Model):
    id: str
    title: str
    ranks: list[int] = []


class Alternative(Model):
    """A candidate for the cause that lost."""

    id: str
    title: str
    rank: int | None = None
    evidence: Evidence
    reason: str


class RankGroup(Model):
    """Ranks that met the same fate: one row of the timeline, which lists causes before their effects."""

    ranks: list[int]
    role: Literal["initiator", "collateral", "silent"]
    title: str
    time: str | None = None  # as the log prints it
    evidence: Evidence | None = None


class Series(Model):
    """A metric thinned for plotting, with its spikes kept. None stands for NaN or Inf."""

    name: str  # "loss", "grad_norm" or "loss_scale"
    points: list[tuple[int, float | None]]
    first_bad_step: int | None = None
    axis: Literal["step", "line"] = "step"  # "line": the log shows no steps, so both of the above are line numbers


class Resume(Model):
    checkpoint: str | None = None  # None: nothing usable was saved
    step: int | None = None
    epoch: int | None = None  # where `step` counts within it
    flag: str | None = None
    steps_lost: int | None = None
    advice: str  # the above in a sentence
    warnings: list[str] = []


class BadTensor(Model):
    """A saved tensor, with how many of its values are bad."""

    name: str
    file: str
    dtype: str
    size: int
    nan: int
    inf: int
    beyond_fp16: int


class CheckedCheckpoint(Model):
    path: str
    state: Literal["clean", "not-finite", "cut", "unread"]
    tensors: int  # of floats, that were read
    bad: list[BadTensor] = []


class OtherJob(Model):
    name: str
    verdict: Verdict
    title: str | None = None


class Suspect(Model):
    """A lint finding that fits the failure. It is proof only where the probe saw that very line overflow."""

    finding: Finding
    proven: bool = False
    diff: str | None = None  # of the finding's first fix


class ExcerptLine(Model):
    line: int
    text: str  # with its prefixes
    priority: int  # where room is short, the lowest are shown
    alike: int = 0  # how many lines, at least, are left out that differ from it only in their numbers
    alike_ranks: list[int] = []  # those that wrote them


class ExcerptFile(Model):
    source: str
    lines: list[ExcerptLine]  # in the file's order


class Excerpt(Model):
    """The job's own words: what an expert would read of its logs."""

    command: str | None = None  # where the log or the caller gives it
    files: list[ExcerptFile] = []


class Report(Model):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    state: State | None = "running"  # None: only checkpoints were read, which say nothing of the job
    last_step: int | None = None
    last_epoch: int | None = None  # where the steps count within each epoch
    progress: Progress | None = None
    cause: Cause | None = None
    warnings: list[Cause] = []  # what spoils a run without ending it, the gravest first
    collateral: list[Collateral] = []
    alternatives: list[Alternative] = []  # the strongest first
    missing: list[str] = []
    stops_at: Evidence | None = None  # the last line of logs that show no error, but neither work nor an end
    unread: list[str] = []  # the inputs that could not be read to their end
    notes: list[str] = []  # what was left out or could not be worked out
    timeline: list[RankGroup] = []
    metrics: list[Series] = []
    environment: dict[str, str] = {}  # versions, device and dtype
    settings: dict[str, str] = {}  # the job's own, as it spells them
    resume: Resume | None = None
    checkpoints: list[CheckedCheckpoint] = []  # those whose tensors were read
    other_jobs: list[OtherJob] = []
    comparison: Comparison | None = None
    suspects: list[Suspect] = []
    excerpt: Excerpt | None = None

    @property
    def causes(self) -> list[Cause]:
        """The cause, if there is one, and then the warnings."""
        return [*([self.cause] if self.cause else []), *self.warnings]

    @property
    def shows_trouble(self) -> bool:
        """Whether it is no all-clear, for a better reason than that there is too little to judge."""
        return self.verdict != "no-failure" and self.stops_at is None
