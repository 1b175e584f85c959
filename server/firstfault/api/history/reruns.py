"""Judges what a job's new run says of its earlier failures. In doubt, it says that nothing was shown."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from firstfault.api.history.store import Outcome, OutcomeKind, Record, needs_deep
from firstfault.api.terminal.invocations import Invocation
from firstfault_engine.diagnosis.compare_runs import compared, is_only_unread
from firstfault_engine.model.progress import Place, Progress
from firstfault_engine.model.report import Cause, Report

_NARROWING = ("--light", "--from-step")  # what the probe checks
_SILENCING = re.compile(r"#\s*firstfault:\s*ignore")
_NO_STATUS = "Its command line hides the job's exit status, and its output does not show that it got past the failure."


class Rerun(NamedTuple):
    record: Record
    started: float
    has_ended: bool  # by itself
    lines: int  # how many it printed, if its errors were among them


def outcome_of(rerun: Rerun, earlier: Record) -> Outcome | None:
    """Returns None where the run has no bearing on the earlier one, or none yet."""
    now, then = rerun.record.invocation, earlier.invocation
    if not (now and then) or now.asks_only or is_only_unread(earlier.report):
        return None
    new, old = rerun.record.report, earlier.report
    changes = _changes(now, then)
    is_same_command = all(_is_advised(option, old) for option in changes)
    differs = f"Its arguments differ: {', '.join(changes.values())}." if changes else ""

    def outcome(kind: OutcomeKind, *notes: str) -> Outcome:
        return Outcome(kind=kind, time=rerun.record.time, note=" ".join(filter(None, notes)))

    checked = old.model_copy(deep=True)  # `compared` takes no log's word for what a live check found
    for cause in checked.causes:
        cause.is_observed &= not _is_checked(cause, now)
    result = compared(new, checked)
    why = " ".join(result.notes[: len(result.notes) - len(new.notes)])
    if result.comparison == "same-failure":
        return outcome("same", why, differs)
    if result.comparison == "different-failure":
        is_settled = rerun.has_ended or not (new.cause and new.cause.category == "training")
        return outcome("new" if new.cause else "unproven", why, differs) if is_same_command and is_settled else None
    if not rerun.has_ended:
        return None
    doubt = _unwatched(old, new, now, then) or _shortfall(new, old)
    if not doubt and result.comparison != "passed" and not _has_printed_past(rerun, old):
        doubt = why if new.unread else _NO_STATUS
    if doubt:
        return outcome("unproven", doubt) if is_same_command else None
    return outcome("fixed" if is_same_command else "avoided", differs)


def replaces(outcome: Outcome, standing: Outcome | None) -> bool:
    """Whether it says more of a failure than what is known. Only its return undoes a fix."""
    if standing is None:
        return True
    if standing.kind == "fixed":
        return outcome.kind == "same"
    return outcome.kind != standing.kind


def is_live_finding(cause: Cause) -> bool:
    return cause.category == "training" and cause.is_observed


def _is_checked(cause: Cause, now: Invocation) -> bool:
    is_on = is_live_finding(cause) and now.runs_check(cause.id, needs_deep(cause))
    return is_on and not _is_silenced(cause, now.folder)


def _is_silenced(cause: Cause, folder: Path) -> bool:
    """Whether its line has since been given the comment that turns checks off."""
    for place in filter(None, (cause.origin, cause.location)):
        file = Path(os.path.normpath(folder / (place.local_path or place.path)))
        with suppress(OSError, ValueError):
            is_own = file.is_relative_to(folder) or place.local_path  # a log may name any path
            lines = file.read_bytes().decode(errors="replace").splitlines() if is_own and file.is_file() else []
            if any((place.code or "").strip() in line and _SILENCING.search(line) for line in lines):
                return True
    return False


def _to_mend(report: Report) -> list[Cause]:
    return [report.cause] if report.cause else report.warnings


def _changes(now: Invocation, then: Invocation) -> dict[str, str]:
    """Returns each option that differs, with the change in words."""
    given = {name: f"`{text}`" for name, text in now.arguments.items() if text != then.arguments.get(name)}
    return given | {name: f"no `{text}`" for name, text in then.arguments.items() if name not in now.arguments}


def _is_advised(option: str, report: Report) -> bool:
    """Whether the report's fixes name the option. One plain word, such as "model", is in too many to count."""
    advice = " ".join(text for cause in _to_mend(report) for text in (*cause.fix, cause.snippet or ""))
    words = re.findall(r"[^\W_]+", option)
    if len(words) > 1:
        name = "[-_. ]".join(words)
    elif option.startswith("--"):
        name = re.escape(option)
    else:
        return False
    return bool(re.search(rf"(?<!\w){name}(?![\w-])", advice, re.I))


def _unwatched(old: Report, new: Report, now: Invocation, then: Invocation) -> str | None:
    """Says so if the failure is one that only a watcher sees, and none looked for it."""
    for cause in old.causes:
        is_to_mend = cause in _to_mend(old) or (old.cause and cause.fix[:1] == old.cause.fix[:1])
        if is_to_mend and is_live_finding(cause) and not _is_checked(cause, now):
            command = f"firstfault run{' --deep' * needs_deep(cause)}"
            return f"Only a run under `{command}`, with the check `{cause.id}` on, can show that this is gone."
    if old.cause and old.cause.category == "numerics" and old.cause.is_observed:
        narrowed = (now.watcher_options.get(name) not in (None, then.watcher_options.get(name)) for name in _NARROWING)
        if (now.watcher != "probe" or any(narrowed)) and not _progress(new).last_loss_at:
            return "It showed no loss, so only the probe that saw the fault can show that it is gone."
    return None


def _shortfall(new: Report, old: Report) -> str | None:
    """Says so if the run ended before the point of the failure, which a status of 0 does not tell."""
    now, then = _progress(new), _progress(old)
    needs_loss = old.cause is not None and old.cause.category in ("numerics", "training") and then.last_loss_at
    reached, goal = (now.last_loss_at if needs_loss else now.place), then.place
    findings = [cause for cause in _to_mend(old) if is_live_finding(cause)]
    if findings and goal:  # the run went on after them, and its log may count steps in another way than the checks
        found_at = max(cause.step or 0 for cause in findings)
        reached = now.place
        goal = goal if found_at > (goal.total_steps or 0) else Place(step=found_at, total_steps=found_at)
    if not (goal and str(goal)):
        return None
    if reached is None:
        return f"It ended without showing {'a loss' if needs_loss else 'a step'}; the failure came at {goal}."
    return f"It ended at {reached}, before the failure at {goal}." if goal.is_beyond(reached) else None


def _has_printed_past(rerun: Rerun, old: Report) -> bool:
    """Whether it printed more than had come before the traceback, in a job whose output shows no steps."""
    cause = old.cause
    if not (cause and cause.traceback and cause.evidence) or rerun.record.report.unread:
        return False
    before = max(0, cause.evidence[0].line - len(cause.traceback))
    return _progress(old).place is None and rerun.lines > before


def _progress(report: Report) -> Progress:
    """A report that was stored without `progress` has only its last step."""
    step = report.cause.step if report.cause and report.cause.step is not None else report.last_step
    return report.progress or Progress(stage="unknown", place=Place(step=step, total_steps=step) if step else None)
