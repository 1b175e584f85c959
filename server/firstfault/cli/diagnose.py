"""`firstfault diagnose`."""

from __future__ import annotations

import json
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from firstfault_engine.errors import InputError

if TYPE_CHECKING:
    from firstfault_engine.model.report import Report

_STDIN = "-"


class Format(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"


def diagnose(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE|DIR|-", help="The logs or checkpoints of one job.", show_default=False),
    ] = None,
    output_format: Annotated[Format, typer.Option("--format", help="How to write the report.")] = Format.text,
    source: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The job's code, in which to look for the mistake.")
    ] = None,
    python: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The job's interpreter, whose packages are read as files.")
    ] = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Apply the report's patch. The source is the working directory unless given.")
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Watch until the job fails, stalls or finishes.")
    ] = False,
    stall_after: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="With --follow, the shortest silence that can be a stall.")
    ] = 30.0,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="A Slurm job: finds its logs, and reads its accounting record.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="OLD", help="An earlier run's logs or JSON report. Exits 0 only once past its failure."),
    ] = None,
    exit_code: Annotated[
        int | None,
        typer.Option(metavar="N", help="The job's exit code, which tells how it ended where its logs do not."),
    ] = None,
    sample: Annotated[str | None, typer.Option(metavar="ID", help="Diagnose a catalogue entry's sample log.")] = None,
    anonymize: Annotated[bool, typer.Option("--anonymize", help="Replace user names, hosts and addresses.")] = False,
    full: Annotated[bool, typer.Option("--full", help="In text, show what does not fit one screen too.")] = False,
) -> None:
    """Name the first fault in a job's logs. Exits 0 for no failure, 1 for a failure, 2 for unusable input."""
    from firstfault.api import diagnosing
    from firstfault.cli.progress import progress_bar
    from firstfault.render.paths import shorten_paths

    if sample is not None and (inputs or follow or job is not None):
        raise InputError("--sample takes the place of the logs; give one or the other")
    if job is not None and inputs:
        raise InputError("--job finds the logs itself; give one or the other")
    if follow and exit_code is not None:
        raise InputError(
            "--exit-code is for a job that has ended, and --follow for one that runs; give one or the other"
        )
    if fix and sample is not None:
        raise InputError("--fix changes your code, which a sample says nothing about")
    source = source or (Path() if fix else None)
    paths = _paths(inputs or []) if sample is None and job is None else []
    if follow and sys.stderr.isatty() and (inputs or job is not None):
        print("Watching until the job fails, stalls or finishes. Ctrl-C stops watching.", file=sys.stderr)
    saved = None
    if fix and source and len(paths) == 1 and not against:
        from firstfault.api.repairing import saved_report_to_fix

        saved = saved_report_to_fix(paths[0], source)
    with progress_bar("Reading") as progress:
        if saved:
            report = saved
        elif sample is not None:
            report = diagnosing.diagnose_sample(sample, source=source, exit_code=exit_code, against=against)
        elif follow and job is not None:
            report = diagnosing.follow_job(job, stall_after, source=source, python=python, against=against)
        elif follow:
            report = diagnosing.follow_logs(
                paths or sys.stdin.buffer, stall_after, source=source, python=python, against=against
            )
        elif job is not None:
            report = diagnosing.diagnose_job(
                job, source=source, python=python, progress=progress, exit_code=exit_code, against=against
            )
        elif paths:
            report = diagnosing.diagnose(
                paths, source=source, python=python, progress=progress, exit_code=exit_code, against=against
            )
        else:
            report = diagnosing.diagnose_stdin(
                sys.stdin.buffer, source=source, python=python, progress=progress, exit_code=exit_code, against=against
            )
    if fix and source:
        from firstfault.cli.repairing import repair_and_say

        repair_and_say(report, source)
    shorten_paths(report)
    _write(diagnosing.anonymized(report) if anonymize else report, output_format, full)
    is_well = report.comparison == "passed" if against else report.verdict == "no-failure"
    raise typer.Exit(0 if is_well else 1)


def _paths(inputs: list[str]) -> list[Path]:
    """Returns the files and folders to read. None at all stands for standard input."""
    if not inputs and sys.stdin.isatty():
        raise InputError(
            "name a log file or folder, or pipe a log in; `firstfault diagnose --sample nan-loss` is a demo"
        )
    if _STDIN in inputs and len(inputs) > 1:
        raise InputError("standard input (-) cannot be read together with files; save it beside them")
    return [Path(name) for name in inputs if name != _STDIN]


def _write(report: Report, output_format: Format, full: bool) -> None:
    if output_format is Format.json:
        # json.dumps writes ASCII, so no control character or undecodable file name reaches the terminal.
        print(json.dumps(report.model_dump(by_alias=True), indent=2))
    elif output_format is Format.markdown:
        from firstfault.render.brief.report import report_brief

        sys.stdout.write(report_brief(report))
    elif output_format is Format.html:
        from firstfault.render.html.report import report_html

        sys.stdout.buffer.write(report_html(report).encode())
    else:
        from firstfault.render.terminal import show, width
        from firstfault.render.text import report_rows

        show(report_rows(report, width(), full))
