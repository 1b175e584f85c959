"""Reads each kind of log and has the engine diagnose it. These reports are not yet masked: see `diagnosing`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.errors import InputError
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.report import Report
from firstfault_engine.model.run import Setup
from firstfault_engine.pipeline import diagnose
from firstfault_engine.readers.files.reading import read_paths, read_stream, read_text

Progress = Callable[[int, int | None], None]  # gets the bytes read so far, and their total


def report_on(
    job: JobLog,
    catalogue: Catalogue,
    exit_code: int | None = None,
    command: str | None = None,
    setup: Setup | None = None,
) -> Report:
    """Returns the report on lines that have been read. This is the only call of the engine's diagnosis."""
    return diagnose(job, catalogue, exit_code, command, setup)


def report_on_files(
    paths: Sequence[Path],
    catalogue: Catalogue,
    progress: Progress | None = None,
    exit_code: int | None = None,
    setup: Setup | None = None,
) -> Report:
    report = report_on(read_paths(paths, catalogue.needles, progress), catalogue, exit_code, setup=setup)
    if report.cause is None and len(paths) == 1:
        _refuse_what_is_no_log(paths[0])
    return report


def report_on_stream(
    stream: BinaryIO,
    name: str,
    catalogue: Catalogue,
    progress: Progress | None = None,
    exit_code: int | None = None,
    setup: Setup | None = None,
) -> Report:
    return report_on(read_stream(stream, name, catalogue.needles, progress), catalogue, exit_code, setup=setup)


def report_on_text(
    text: str,
    name: str,
    catalogue: Catalogue,
    exit_code: int | None = None,
    command: str | None = None,
    setup: Setup | None = None,
    has_stderr: bool = False,
) -> Report:
    job = read_text(text, name, catalogue.needles)
    job.streams = "together" if has_stderr else None
    return report_on(job, catalogue, exit_code, command, setup)


def _refuse_what_is_no_log(path: Path) -> None:
    """Raises InputError for a program or a saved report, where "no failure" would read as good news about the job."""
    if path.suffix == ".py" and path.is_file():
        raise InputError(f"{path.name} is a program, not a log: diagnose what it printed, or lint it")
    if path.suffix == ".json":
        from firstfault.api.saved_reports import read_saved_report

        if read_saved_report(path):
            raise InputError(f"{path.name} is a saved report, not a log: only --against takes one")
