"""Reads the records of exceptions that a job's processes sent to `firstfault run`. docs/run.md has the format."""

import contextlib
from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, ValidationError

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.base import Model
from firstfault_engine.model.crash import CrashState, Place
from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.lines import file_name
from firstfault_engine.model.markers import MARK
from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import Frame, Raised, Traceback
from firstfault_engine.readers.probe.records import VERSION
from firstfault_engine.readers.text.cleaning import tidy

FRAMES_COMPARED = 3  # the innermost that were printed

_WORKER = lazy_pattern(r"in DataLoader worker process (\d{1,9})")
_NOT_WORDS = lazy_pattern(r"[\W_]+")


class _Exception(Model):
    model_config = ConfigDict(extra="ignore")

    rank: int | None = None
    type: str
    message: str = ""  # the start of it, where it is plain text
    lines: list[Place]  # of every frame
    catch: Literal["uncaught", "caught", "left-loop", "handled", "handled-in-set-up", "handled-in-order"] = "caught"
    pid: int | None = None
    key: int | None = None  # which its repeats in that process share
    worker: int | None = None  # of a DataLoader
    state: CrashState
    observations: list[str] = []


def read_sent_records(run: Run) -> None:
    """Gives each printed exception the state that its process recorded."""
    exceptions: dict[str, list[_Exception]] = {}
    for data in run.inputs.records:
        if data.get(MARK) == VERSION and data.get("kind") == "exception":
            with contextlib.suppress(ValidationError):
                exception = _Exception.model_validate(data)
                exceptions.setdefault(exception.type, []).append(exception)
    for at, event in enumerate(run.events if exceptions else ()):
        if event.traceback:
            rank = run.ranks.rank_of(event.line) if event.rank is None else event.rank
            for raised in event.traceback.chain:
                if found := _record_for(raised, event.traceback, rank, exceptions.get(raised.name, [])):
                    _attach(found, raised)
                    if raised is event.traceback.chain[-1]:
                        run.events[at] = replace(event, severity=_severity(found, event, run))


def _severity(record: _Exception, event: Event, run: Run) -> Severity:
    """Printed, a caught error may look just like one that ended the process. What the process did next says more."""
    own = [each for each in run.inputs.records if record.pid and each.get("pid") == record.pid]
    has_trained = _has_trained_after(record, own, event, run)
    if record.catch == "left-loop" and has_trained is False and run.exit_code == 0:
        return Severity.FATAL
    if not record.catch.startswith("handled"):
        return event.severity
    if any(each.get("catch") == "uncaught" for each in own):
        return min(event.severity, Severity.WARNING if has_trained else Severity.ERROR)
    return min(event.severity, Severity.ERROR) if has_trained and run.exit_code == 0 else event.severity


def _has_trained_after(record: _Exception, own: list[dict[str, Any]], event: Event, run: Run) -> bool | None:
    """Whether training followed the error, by its process's `own` records or by the log. None if neither tells."""
    # Elsewhere, the steps that follow may be earlier ones that waited in a buffer.
    if record.catch in ("handled-in-set-up", "handled-in-order") and run.timelines.next(event.last_line, "progress"):
        return True
    # Bars go to standard error. Other progress may have come later than it stands, if it came through another pipe.
    is_unordered = record.catch == "handled-in-set-up" and run.inputs.streams == "apart"
    if is_unordered and any(not each.line.may_be_bar for each in run.timelines.all("progress")):
        return True
    ends = [each for each in own if each.get("kind") == "trained"]
    return any(record.key in each.get("after", ()) for each in ends) if ends else None


def _record_for(raised: Raised, traceback: Traceback, rank: int | None, records: list[_Exception]) -> _Exception | None:
    """The one of this very exception. Ranks and workers that fail at one line hold different values."""
    said = (found for each in traceback.chain if (found := _WORKER.search(each.message)))
    worker = next((int(found[1]) for found in said), None)
    printed = {(file_name(frame.path), frame.line) for frame in raised.frames[-FRAMES_COMPARED:]}
    fitting = [
        record
        for record in records
        if printed
        and printed <= {(file_name(place.path), place.line) for place in record.lines}
        and (rank is None or record.rank in (None, rank))
        and (worker is None or record.worker in (None, worker))
    ]
    words = _NOT_WORDS.sub("", raised.message)
    fitting = [each for each in fitting if _NOT_WORDS.sub("", each.message) in words] or [
        each
        for each in fitting
        if each.catch == "uncaught" and len(fitting) == 1  # its message was masked or cut
    ]
    if uncaught := [each for each in fitting if each.catch == "uncaught"]:
        return uncaught[-1]  # of the newest attempt
    # A worker goes on to later batches, and only its first error is raised.
    return next((each for each in fitting if each.rank == rank), fitting[0] if fitting else None)


def _attach(record: _Exception, raised: Raised) -> None:
    state = record.state
    state.frames = [frame for frame in state.frames if _is_users(frame)]
    for module in state.modules:
        module.built_at = list(filter(_is_users, module.built_at))
    raised.crash_state = state
    raised.observations += map(tidy, record.observations)
    raised.facts |= {f"live.{name}": str(value) for name, value in _facts(state).items() if value not in (None, "")}


def _is_users(place: Place) -> bool:
    """The probe takes a library's checkout for the user's code."""
    return Frame(place.path, place.line).is_users


def _facts(state: CrashState) -> dict[str, Any]:
    facts: dict[str, Any] = {"module": state.modules[-1].name if state.modules else None}
    if state.lookup:
        facts |= {"index": state.lookup.index, "table_size": state.lookup.size}
    for place in (place for added in state.added_tokens for place in added.at):
        facts["token_added_at"] = f"{file_name(place.path)}:{place.line}"
    for holder in state.memory.holders[:1] if state.memory and not state.memory.is_partial else ():
        facts |= {"memory_most": holder.kind, "kept_in": holder.name if holder.kind == "kept" else None}
    return facts
