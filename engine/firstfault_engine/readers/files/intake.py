"""Takes the inputs of one job, each by its kind, and keeps account of those that were not read."""

import errno
import io
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, BinaryIO, NamedTuple, cast

from firstfault_engine.errors import InputError
from firstfault_engine.model.job_log import JobLog, Unread
from firstfault_engine.readers.files import kinds
from firstfault_engine.readers.files.encodings import is_binary, is_known_binary, lacks_its_mark
from firstfault_engine.readers.files.folders import name_of, natural_order, reason_of
from firstfault_engine.readers.files.formats import format_of
from firstfault_engine.readers.files.kinds import Kind
from firstfault_engine.readers.files.log_text import LogFeeder
from firstfault_engine.readers.files.problems import DataSet, NoLog, Unreadable
from firstfault_engine.readers.files.streams import HEAD_BYTES, MAX_HELD_BYTES, Stream, decompressed
from firstfault_engine.readers.text.job import JobReader, list_names

if TYPE_CHECKING:
    from firstfault_engine.readers.metrics.files.collector import MetricFiles

Progress = Callable[[int, int | None], None]

EARLIER_RUN_DAYS = 30  # copying renews the time of a plain log and not of an archive's member, so less proves little

_YEAR_1981 = 347e6  # an archive that keeps no times gives 1970 or 1980
_READ_LAST = (Kind.TRAINER_STATE, Kind.CONFIG)
_DOCUMENTS = (".pdf", ".docx", ".xlsx", ".png", ".jpg", ".jpeg")  # in which someone may have saved a log
_BINARY = "is a binary file, not a log"
_NO_LOG = "is not a log"


class Input(NamedTuple):
    name: str
    content: Path | IO[bytes] | Callable[[], Stream]  # a file, an open one, or a member of an archive
    is_named: bool  # by the user
    size: int = 0
    modified: float | None = None


class Intake:
    def __init__(self, keep: Collection[str], logs: int, progress: Progress | None, total: int | None) -> None:
        self.unread: list[Unread] = []
        self.passed_over: dict[str, list[str]] = {}  # by reason
        self._reader = JobReader(keep)
        self._feeder = LogFeeder(self._reader, logs, self._show_progress)
        self._progress, self._total = progress, total
        self._done = self._shown = self._held = 0
        self._position: Callable[[], int] = int  # in the file that is being read
        self._later: dict[Kind, list[Input]] = {kind: [] for kind in _READ_LAST}
        self._metrics: MetricFiles | None = None
        self._modified: dict[str, float] = {}
        self._strays: set[str] = set()
        self._trained = 0.0  # when a plain log that has metrics last changed
        self._data_sets: set[str] = set()  # their names without digits, which all of their shards share

    def take(self, given: Input, kind: Kind | None) -> None:
        """Reads an input, or puts it by until the logs are read. Without a `kind`, its content says what it is."""
        if kind is Kind.OTHER:
            self.give_up(given, NoLog(_NO_LOG))
        elif kind is not None and kind in _READ_LAST and isinstance(given.content, Path):
            self._later[kind].append(given)
        else:
            self._open(given, partial(self._read, given, kind))

    def give_up(self, given: Input, problem: OSError, is_partly_read: bool = False) -> None:
        """Notes an input that gave no more. Unless it plainly is no log, it also rules out a clean verdict."""
        reason = str(problem) if isinstance(problem, Unreadable) else f"cannot be read ({reason_of(problem)})"
        is_gone = isinstance(problem, FileNotFoundError) or problem.errno == errno.ELOOP  # a dead link, mostly
        may_be_log = kinds.may_be_log(given.name) and (not is_gone or kinds.has_text_suffix(given.name))
        if not isinstance(problem, NoLog) and (given.is_named or is_partly_read or may_be_log):
            self.unread.append(Unread(given.name, reason))
        else:
            self.passed_over.setdefault(reason, []).append(given.name)

    def has_content(self) -> bool:
        """Whether there is any text or metric. Call it once all inputs were taken."""
        states = self._later[Kind.TRAINER_STATE]
        # The state repeats what the log printed, and may be an earlier run's.
        if states and not any(series.role == "loss" for series in self._reader.series):
            # To the minute: the files of a copied folder differ by less, in no useful order.
            self.take(max(states, key=lambda state: ((state.modified or 0) // 60, natural_order(state.name))), Kind.LOG)
        states.clear()
        return self._feeder.blocks > 0 or bool(self._metrics)

    def job(self) -> JobLog:
        """All that was read."""
        self.has_content()
        for config in self._later[Kind.CONFIG]:
            self.take(config, Kind.LOG)
        job = self._reader.job()
        self._feeder.add_origins(job.lines)
        job.modified, job.strays = self._modified, self._strays
        if self._metrics is not None:
            self._metrics.add_to(job)
        job.unread += self.unread
        for reason, names in self.passed_over.items():
            job.notes.append(f"Passed over ({reason.removeprefix('is ')}): {list_names(names)}.")
        return job

    def advance(self, size: int) -> None:
        self._done += size
        self._show_progress()

    def _show_progress(self) -> None:
        done = self._done + self._position()
        if self._progress and done > self._shown:
            self._shown = done
            self._progress(done, self._total and max(self._total, done))

    def _open(self, given: Input, read: Callable[[Stream], None]) -> None:
        """Calls `read` with the input's decompressed content, and accounts for a problem with either."""
        before = self._feeder.blocks
        try:
            with ExitStack() as stack:
                if callable(given.content):
                    stream = given.content()
                else:
                    content = given.content
                    file = stack.enter_context(content.open("rb")) if isinstance(content, Path) else content
                    stream = Stream.of(file)
                    self._position = file.tell if stream.file else lambda: stream.position
                    stack.callback(self._finish_file, given)
                read(decompressed(stream))
        except OSError as problem:
            if given.is_named and not isinstance(problem, Unreadable) and self._feeder.blocks == before:
                raise InputError(f"{given.name}: {reason_of(problem)}") from problem
            self.give_up(given, problem, self._feeder.blocks > before)

    def _finish_file(self, given: Input) -> None:
        self._done += given.size or self._position()
        self._position = int

    def _read(self, given: Input, kind: Kind | None, stream: Stream) -> None:
        kind = kind or kinds.kind_of(given.name, given.is_named, lambda: stream.head)
        if kind is Kind.LOG:
            self._read_log(given, stream)
        elif kind is Kind.ARCHIVE:
            self._read_archive(given, stream)
        elif kind is Kind.METRICS:
            self._read_metrics(given, stream)
        elif kind in _READ_LAST:
            data = stream.read(MAX_HELD_BYTES - self._held)
            if stream.read(1):
                raise Unreadable("is too large to be read from an archive or a pipe")
            self._held += len(data)
            self._later[kind].append(given._replace(content=lambda: Stream.of(io.BytesIO(data))))
        elif kind is Kind.DUMP:
            raise Unreadable("is a Flight Recorder dump, which is read only as a file of its own")
        elif kind is Kind.UNKNOWN_ARCHIVE:
            raise Unreadable("is packed in a format that is not supported: unpack it first")
        else:
            raise NoLog(_NO_LOG)

    def _read_metrics(self, given: Input, stream: Stream) -> None:
        from firstfault_engine.readers.metrics.files import collector, reading

        if not (kind := reading.format_of(kinds.plain_name(given.name), stream.head)):
            raise Unreadable("changed while it was read")
        file = cast(BinaryIO, io.BufferedReader(stream))
        self._metrics = self._metrics or collector.MetricFiles()
        self._metrics.add(reading.read_metric_file(given.name, file, kind, given.modified, given.is_named))

    def _read_log(self, given: Input, stream: Stream) -> None:
        head, name = stream.head, kinds.plain_name(given.name)
        if is_binary(head):
            may_be_damaged = kinds.has_text_suffix(name) and not is_known_binary(head)
            is_document = given.is_named and name.lower().endswith(_DOCUMENTS)
            raise (Unreadable if may_be_damaged or is_document else NoLog)(_BINARY)
        if lacks_its_mark(head):
            raise Unreadable("is UTF-16 without a byte-order mark: save it as UTF-8")
        is_blank = bool(head) and not head.strip(b"\0")  # as is the start of a log that was truncated under its writer
        if not given.is_named and not kinds.has_text_suffix(name) and is_blank:
            raise NoLog(_BINARY)
        is_bulk = stream.depth and len(head) == HEAD_BYTES and not callable(given.content)
        if is_bulk and not given.is_named and not kinds.is_evidently_log(Path(name).name, head):
            raise NoLog(_NO_LOG)
        first, before = len(self._reader.sources), self._feeder.blocks
        try:
            self._feeder.feed(
                given.name, stream, format_of(name, head), given.is_named or kinds.is_named_as_console(name)
            )
        finally:
            if not (given.is_named or kinds.is_named_as_log(name) or kinds.is_named_as_console(name)):
                self._strays |= {source.name for source in self._reader.sources[first:]}
            if given.modified is not None:
                self._modified |= {source.name: given.modified for source in self._reader.sources[first:]}
                if isinstance(given.content, Path) and any(source.series for source in self._reader.sources[first:]):
                    self._trained = max(self._trained, given.modified)
        if is_blank and self._feeder.blocks == before:
            raise Unreadable(_BINARY)

    def _read_archive(self, given: Input, stream: Stream) -> None:
        from firstfault_engine.readers.files.members import logs_in

        shards = re.sub(r"\d+", "", given.name)
        if shards in self._data_sets:
            raise NoLog("is a shard of a data set")
        first = len(self._reader.sources)
        oldest = self._trained - EARLIER_RUN_DAYS * 86400 if isinstance(given.content, Path) else 0
        try:
            for member, kind in logs_in(stream, given.name, given.size, given.is_named):
                inner = Input(f"{given.name}/{name_of(member.path)}", member.open, False, 0, member.modified)
                if _YEAR_1981 < member.modified < oldest and not given.is_named:
                    self.give_up(inner, NoLog(f"is of an earlier run, over {EARLIER_RUN_DAYS} days older than the log"))
                else:
                    self.take(inner, kind)
                self._show_progress()
        except DataSet:
            self._data_sets.add(shards)
            raise
        finally:
            sources = self._reader.sources
            sources[first:] = sorted(sources[first:], key=lambda source: natural_order(source.name))
