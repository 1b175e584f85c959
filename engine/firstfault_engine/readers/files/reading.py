"""Reads files, folders, streams and pasted text into one JobLog."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from firstfault_engine.errors import InputError
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.readers.files.folders import find_inputs, name_of
from firstfault_engine.readers.files.intake import Input, Intake
from firstfault_engine.readers.files.intake import Progress as Progress
from firstfault_engine.readers.files.kinds import Kind
from firstfault_engine.readers.files.log_text import LogFeeder
from firstfault_engine.readers.text.cleaning import strip_escapes, tidy
from firstfault_engine.readers.text.job import JobReader, list_names

_READ = (Kind.LOG, Kind.ARCHIVE, Kind.METRICS, Kind.DUMP)
_TRACKERS = ("latest", "latest_checkpointed_iteration.txt")  # hold the number of the last checkpoint


def read_paths(paths: Sequence[Path], keep: Collection[str], progress: Progress | None = None) -> JobLog:
    """Reads files, and the logs in folders. Raises InputError if there is nothing that can be read."""
    paths = [Path(path) for path in paths]
    found = find_inputs(paths)
    inputs = {path: _input_at(path, path in found.named) for path in found.files}
    total = sum(inputs[path].size for path in found.of_kind(*_READ))
    intake = Intake(keep, len(found.of_kind(Kind.LOG)), progress, total or None)
    for path, problem in found.problems.items():
        intake.give_up(_input_at(path, False), problem)
    # A pipe or a compressed file has no path from which a dump could be read.
    dumps = [path for path in found.of_kind(Kind.DUMP) if path.suffix not in (".gz", ".xz", ".bz2", ".zst")]
    # Archives come last, as the plain logs say how old one may be.
    for path, kind in sorted(found.files.items(), key=lambda file: file[1] is Kind.ARCHIVE):
        if kind is not Kind.CHECKPOINT and (kind is not Kind.DUMP or path not in dumps):
            intake.take(inputs[path], kind if path.is_file() or path not in found.named else None)
    checkpoints = found.of_kind(Kind.CHECKPOINT)
    has_log = any(path.name not in _TRACKERS for path in found.of_kind(*_READ))
    has_log = has_log and (bool(dumps or intake.unread) or intake.has_content())
    if not dumps and not checkpoints:
        _refuse_if_empty(intake, [name_of(path) for path in paths], bool(found.named))
    job = intake.job()
    job.dumps, job.checkpoints, job.on_progress = dumps, checkpoints, progress
    job.named_checkpoints = [path for path in paths if found.files.get(path) is Kind.CHECKPOINT]
    job.has_log = has_log or not checkpoints
    job.on_dump_read = intake.advance if dumps else None
    return job


def read_text(text: str, name: str, keep: Collection[str]) -> JobLog:
    return read_stream(BytesIO(text.encode(errors="ignore")), name, keep)


def read_stream(binary: BinaryIO, name: str, keep: Collection[str], progress: Progress | None = None) -> JobLog:
    """Reads one input that has no path, such as standard input. It is left open."""
    intake = Intake(keep, 1, progress, None)
    intake.take(Input(name, binary, is_named=True), None)
    _refuse_if_empty(intake, [name], True)
    return intake.job()


def read_output(chunks: Iterable[bytes], name: str, keep: Collection[str]) -> JobLog:
    """Reads what a program printed as it comes. That may be nothing, and is never an archive or an export."""
    reader = JobReader(keep)
    LogFeeder(reader, 1, lambda: None).feed_chunks(name, chunks)
    return reader.job()


def clean_text(text: str) -> str:
    """Line for line what a terminal would leave of it."""
    rows = (strip_escapes(line).rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return "\n".join(map(tidy, rows))


def _input_at(path: Path, is_named: bool) -> Input:
    with suppress(OSError):
        status = path.stat()
        return Input(name_of(path), path, is_named, status.st_size, status.st_mtime if path.is_file() else None)
    return Input(name_of(path), path, is_named)


def _refuse_if_empty(intake: Intake, names: list[str], is_file: bool) -> None:
    if intake.has_content():
        return
    reasons = intake.passed_over
    for unread in intake.unread:
        reasons.setdefault(unread.reason, []).append(unread.source)
    if is_file and len(names) == 1 and all(passed == names for passed in reasons.values()):
        raise InputError(f"{names[0]} {next(iter(reasons), 'is empty')}")
    listed = "; ".join(f"{reason.removeprefix('is ')}: {list_names(passed)}" for reason, passed in reasons.items())
    raise InputError(f"no log to read in {list_names(names)}" + (f" ({listed})" if listed else ""))
