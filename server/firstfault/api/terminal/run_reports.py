"""Gets the report that `firstfault run` made of a terminal's command, which has what the job's processes recorded."""

import os
from pathlib import Path

from firstfault.api.running.handover import Handover, take_over
from firstfault.api.terminal.invocations import Invocation, invocation_of
from firstfault.api.terminal.output_files import LATE_SECONDS
from firstfault_engine.model.report import Cause, Report

INBOX = "reports"  # in the editor's storage; extension/src/launcher.ts names it to the terminals


def report_of_run(
    storage: Path, invocation: Invocation, started: float, own: Report, exit_code: int | None
) -> Report | None:
    """Returns None if there is none. `own` is the report on the terminal's output, into which the evidence points."""

    def fits(handover: Handover) -> bool:
        is_here = os.path.realpath(handover.folder) == os.path.realpath(invocation.folder)
        return is_here and invocation_of(handover.command, handover.folder).name == invocation.name

    report = take_over(storage / INBOX, started - LATE_SECONDS, fits) if invocation.watcher == "run" else None
    if report is None:
        return None
    if report.verdict == "no-failure" and (exit_code or own.verdict == "failure"):  # another step of the line failed
        return None
    for cause in report.causes:
        if twin := next((other for other in own.causes if _key(other) == _key(cause)), None):
            # Only the terminal knows the steps that set the shell up, and the secrets.
            cause.evidence, cause.command, cause.verify = twin.evidence, twin.command, twin.verify
    return report


def _key(cause: Cause) -> tuple[str, int | None]:
    place = cause.location or cause.origin
    return cause.id, place.line if place else None
