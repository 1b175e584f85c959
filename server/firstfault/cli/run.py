"""`firstfault run`, and the hidden command through which a notebook gets its diagnosis."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from firstfault_engine.errors import InputError

if TYPE_CHECKING:
    from firstfault.api.running.job import EndedJob
    from firstfault_engine.model.report import Report


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1)
@click.option(
    "--report",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Write the report there as JSON, however the job ends.",
)
@click.option("--deep", is_flag=True, help="Also run the first batch again, to find leaks between samples or in time.")
@click.option("--ignore", metavar="CHECK", multiple=True, help="Leave out these training checks, or `all`.")
@click.option("--fix", is_flag=True, help="If the job fails, apply the report's patch.")
@click.option("--full", is_flag=True, help="Show what does not fit one screen too.")
def run(
    command: tuple[str, ...], report: Path | None, deep: bool, ignore: tuple[str, ...], fix: bool, full: bool
) -> int:
    """Run a job, and say why it fails or does not learn. Exits with the command's own status.

    COMMAND is the training command, unchanged.
    """
    from firstfault.api.running.checks import chosen_checks
    from firstfault.api.running.job import end_like, run_job

    if not command:
        raise InputError("give the command to run, as in: firstfault run -- python train.py")
    if report:
        _refuse_unwritable(report)
    job = run_job(command, chosen_checks(deep, ignore), _tell)
    # Whatever happens to us from here on, the status is the job's.
    try:
        _conclude(job, report, fix, full)
    except KeyboardInterrupt:
        pass
    except OSError:  # Python would fail to write the same text as it exits, and change the status for that.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    except Exception as error:
        _say(f"the report could not be shown: {type(error).__name__}: {error}")
    end_like(job)
    return job.exit_code


# click suggests hidden commands too, so this name is like no other.
@click.command("report-on-failed-notebook-cell", hidden=True)
@click.argument("records", type=click.Path(path_type=Path))
def diagnose_cell(records: Path) -> None:
    """Diagnose the traceback on standard input, with the records that `%load_ext firstfault_probe` made of it."""
    from firstfault.api.running.reporting import report_on_cell
    from firstfault.render.paths import shorten_paths

    report = report_on_cell(sys.stdin.buffer.read(), records)
    shorten_paths(report)
    if report.cause and report.cause.repair:
        report.cause.repair.edits = []  # A cell has no `--fix` to offer.
    _show(report)


def _refuse_unwritable(path: Path) -> None:
    """Leaves the file as it is. To open a named pipe and close it would end its reader."""
    if path.is_dir():
        raise InputError(f"--report {path}: is a folder")
    try:
        if not path.exists():
            path.touch()
            path.resolve().unlink()
        elif not os.access(path, os.W_OK):
            raise InputError(f"--report {path}: cannot be written")
    except OSError as error:
        raise InputError(f"--report {path}: {error.strerror}") from error


def _conclude(job: EndedJob, path: Path | None, fix: bool, full: bool) -> None:
    try:
        report = _finished_report(job, fix)
        problem = None
    except Exception as error:
        from firstfault_engine.model.report import Report

        problem = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        state = "failed" if job.status else "finished"
        report = Report(verdict="inconclusive", state=state, notes=[f"The job could not be diagnosed: {problem}"])
    if path:
        try:
            path.write_text(_as_json(report))
        except OSError as error:
            _say(f"cannot write the report to {path}: {error.strerror}")
    if job.relay.write_error:
        _say(f"some of the job's output was lost: {job.relay.write_error.strerror}")
    if problem:
        _say(f"the job could not be diagnosed: {problem}")
    elif job.is_worth_showing(report):
        with contextlib.redirect_stdout(sys.stderr):  # The job's standard output may be data.
            print()
            _show(report, full, is_framed=True, apply_with=_patch_command(report))


def _as_json(report: Report) -> str:
    return json.dumps(report.model_dump(by_alias=True), indent=2) + "\n"


def _patch_command(report: Report) -> str | None:
    """Saves a report that has a patch, and returns the command that applies it without running the job again."""
    from firstfault.api.running.job import command_line
    from firstfault.api.running.leftovers import leave

    repair = report.cause.repair if report.cause else None
    if not (repair and repair.diff and repair.edits):
        return None
    file = leave(_as_json(report), ".json")
    return file and command_line(["firstfault", "diagnose", file, "--fix"])


def _saved_brief(report: Report) -> str:
    """Saves the brief on a cause that is not known, since the job's output is in no file, and says where."""
    from firstfault.api.running.leftovers import leave
    from firstfault.render.brief.report import report_brief
    from firstfault.render.words import is_cause_unknown

    file = is_cause_unknown(report) and leave(report_brief(report), ".md")
    return f"A brief for an assistant is in {file}" if file else ""


def _finished_report(job: EndedJob, fix: bool) -> Report:
    from firstfault.api.running.handover import hand_over

    report = job.diagnose()
    if not (job.was_interrupted or job.relay.has_lost_reader):
        hand_over(job.source, job.command, report)
    if fix and job.is_worth_showing(report):
        from firstfault.cli.repairing import repair_and_say

        repair_and_say(report, job.source)
    if report.causes:
        from firstfault.render.paths import shorten_paths

        shorten_paths(report)
    return report


def _show(report: Report, full: bool = False, is_framed: bool = False, apply_with: str | None = None) -> None:
    """The frame keeps a later diagnosis of the same output, such as the editor's, from reading the report."""
    from firstfault.render.terminal import show, width
    from firstfault.render.text import report_rows
    from firstfault_engine.model.markers import CLOSING, OPENING

    rows = report_rows(report, width(), full, apply_with, _saved_brief(report))
    show([[(OPENING, "dim")], *rows, [(CLOSING, "dim")]] if is_framed else rows)
    sys.stdout.flush()


def _tell(finding: str) -> None:
    """One write, which starts with a newline to end a progress bar."""
    from firstfault.render.words import printable

    sys.stderr.write("\n" + printable(finding))
    sys.stderr.flush()


def _say(text: str) -> None:
    from firstfault.render.words import printable

    print(f"firstfault: {printable(' '.join(text.splitlines()))}", file=sys.stderr)
