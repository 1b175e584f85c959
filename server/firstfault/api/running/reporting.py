"""The report on a job that was watched from within: its output, and the records that its processes sent."""

import textwrap
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from firstfault.api.catalogue import project_catalogue
from firstfault.api.diagnosing import diagnose_log
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.report import Report
from firstfault_engine.readers.files.reading import read_output
from firstfault_probe.channel import Channel

UNSEEN = "recorded"
ENDING_SECONDS = 60  # an error from before that did not end the job


def report_with_records(
    log: JobLog, records: list[dict[str, Any]], source: Path, exit_code: int | None, command: str | None
) -> Report:
    log.records = records
    # A process that raised knows better than the first to import torch, which may be a launcher.
    newest = (each.get("python") for each in reversed(log.records))
    python = next((each for each in newest if isinstance(each, str) and Path(each).is_file()), None)
    diagnose = partial(diagnose_log, source=source, exit_code=exit_code, command=command, python=python)
    report = diagnose(log)
    if exit_code and report.cause is None and (tracebacks := "".join(_last_tracebacks(log.records))):
        unseen = read_output([tracebacks.encode(errors="replace")], UNSEEN, project_catalogue(source).needles)
        again = diagnose(replace(log, lines=log.lines + unseen.lines, sources=log.sources + unseen.sources))
        if again.cause:
            again.notes.append("The error was not in the job's output. It is quoted as its process recorded it.")
            return again
    return report


def report_on_cell(traceback: bytes, records: Path) -> Report:
    """Returns the report on the error that ended a notebook's cell, with the working directory as the source."""
    source = Path.cwd()
    log = read_output([traceback], "cell", project_catalogue(source).needles)
    return report_with_records(log, list(Channel(str(records)).read_new()), source, None, None)


def _last_tracebacks(records: list[dict[str, Any]]) -> Iterator[str]:
    """Yields those that ended a process just now, for a job whose script or launcher sends its errors to a file."""
    for record in records:
        text, when, rank = record.get("traceback"), record.get("time"), record.get("rank")
        is_recent = isinstance(when, float) and time.time() - when < ENDING_SECONDS
        # A script tries things with `python -c`, and goes on if they fail.
        if isinstance(text, str) and is_recent and 'File "<string>", line 1, in <module>' not in text:
            yield textwrap.indent(text, "" if rank is None else f"[rank{rank}]: ")
