"""`firstfault diagnose`."""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import click

from firstfault_engine.errors import InputError

if TYPE_CHECKING:
    from firstfault_engine.model.report import Report

_STDIN = "-"


Format = Literal["text", "json", "markdown", "html"]
_PATH = click.Path(path_type=Path)


@click.command()
@click.argument("inputs", metavar="[FILE|DIR|-]...", nargs=-1)
@click.option("--format", "form", type=click.Choice(get_args(Format)), default="text", help="How to write the report.")
@click.option("--source", metavar="DIR", type=_PATH, help="The job's code, in which to look for the mistake.")
@click.option("--python", metavar="PATH", type=_PATH, help="The job's interpreter, whose packages are read as files.")
@click.option("--fix", is_flag=True, help="Apply the report's patch. The source is the working directory unless given.")
@click.option("--follow", "-f", is_flag=True, help="Watch until the job fails, stalls or finishes.")
@click.option(
    "--stall-after",
    metavar="SECONDS",
    type=click.FloatRange(min=0),
    default=30.0,
    help="With --follow, the shortest silence that can be a stall.",
)
@click.option("--job", metavar="ID", help="A Slurm job: finds its logs, and reads its accounting record.")
@click.option(
    "--against",
    metavar="OLD",
    type=_PATH,
    help="An earlier run's logs or JSON report. Exits 0 only once past its failure.",
)
@click.option(
    "--exit-code", metavar="N", type=int, help="The job's exit code, which tells how it ended where its logs do not."
)
@click.option("--sample", metavar="ID", help="Diagnose a catalogue entry's sample log.")
@click.option("--anonymize", is_flag=True, help="Replace user names, hosts and addresses.")
@click.option("--full", is_flag=True, help="In text, show what does not fit one screen too.")
def diagnose(
    inputs: tuple[str, ...],
    form: Format,
    source: Path | None,
    python: Path | None,
    fix: bool,
    follow: bool,
    stall_after: float,
    job: str | None,
    against: Path | None,
    exit_code: int | None,
    sample: str | None,
    anonymize: bool,
    full: bool,
) -> int:
    """Name the first fault in a job's logs. Exits 0 for no failure, 1 for a failure, 2 for unusable input.

    Give the logs or checkpoints of one job: files, folders, or - for standard input.
    """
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
    if math.isnan(stall_after):  # which is in every range, to click
        raise InputError("--stall-after takes a number of seconds")
    if fix and sample is not None:
        raise InputError("--fix changes your code, which a sample says nothing about")
    source = source or (Path() if fix else None)
    paths = _paths(inputs) if sample is None and job is None else []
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
    _write(diagnosing.anonymized(report) if anonymize else report, form, full)
    is_well = report.comparison == "passed" if against else report.verdict == "no-failure"
    return 0 if is_well else 1


def _paths(inputs: tuple[str, ...]) -> list[Path]:
    """Returns the files and folders to read. None at all stands for standard input."""
    if not inputs and sys.stdin.isatty():
        raise InputError(
            "name a log file or folder, or pipe a log in; `firstfault diagnose --sample nan-loss` is a demo"
        )
    if _STDIN in inputs and len(inputs) > 1:
        raise InputError("standard input (-) cannot be read together with files; save it beside them")
    return [Path(name) for name in inputs if name != _STDIN]


def _write(report: Report, form: Format, full: bool) -> None:
    if form == "json":
        # json.dumps writes ASCII, so no control character or undecodable file name reaches the terminal.
        print(json.dumps(report.model_dump(by_alias=True), indent=2))
    elif form == "markdown":
        from firstfault.render.brief.report import report_brief

        sys.stdout.write(report_brief(report))
    elif form == "html":
        from firstfault.render.html.report import report_html

        sys.stdout.buffer.write(report_html(report).encode())
    else:
        from firstfault.render.terminal import show, width
        from firstfault.render.text import report_rows

        show(report_rows(report, width(), full))
