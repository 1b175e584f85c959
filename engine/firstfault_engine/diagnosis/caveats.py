"""What a report says beside its verdict: where it could mislead, and what would settle it."""

from firstfault_engine.diagnosis.advice.render_entry import advise
from firstfault_engine.diagnosis.context import Context
from firstfault_engine.excerpts import MAX_HEADLINE, start_of
from firstfault_engine.model.candidate import Candidate
from firstfault_engine.model.event import Event
from firstfault_engine.model.lines import Line
from firstfault_engine.model.ranks import spans

MAX_MISSING = 4
MAX_NAMED_FILES = 3


def caveats(cause: Event, context: Context) -> list[str]:
    events, notes = context.events, _unread(context)
    if cause.rank is None and cause.local_rank is not None:
        notes.append(f"This was local rank {cause.local_rank} of its node; the logs do not show its global rank.")
    first_failures = {moment.line for moment in context.run.timelines.all("worker-failed")}
    blamed = next((event.rank for event in events if event.kind == "exit" and event.line in first_failures), None)
    is_peer = not cause.rank_is_certain and any(event.entry is cause.entry and event.rank == blamed for event in events)
    if None not in (blamed, cause.rank) and blamed != cause.rank and not is_peer:
        notes.append(f"The launcher names rank {blamed}, which is only the first exit that it noticed.")
    if cause.category != "numerics" and (metric := next((each for each in events if each.kind == "metric"), None)):
        notes.append(f"A metric had gone wrong as well ({metric.line.source}, line {metric.line.cited_number}).")
    return notes


def what_to_collect(symptom: Candidate | None, context: Context) -> list[str]:
    """The inputs that are absent or unread, then the advice of the symptoms that are in view."""
    run = context.run
    missing = [*(symptom.notes if symptom else ()), *_unread(context)]
    silent = [rank for rank in range(run.ranks.world_size) if rank not in context.victim_ranks]
    if silent and context.victim_ranks - {None}:
        missing.append(f"The whole output of ranks {spans(silent)}: these logs hold no error of theirs.")
    events = [*(context.victims or context.failures), *([symptom.event] if symptom else [])]
    kinds = {event.entry.id: event for event in reversed(events) if event.entry}
    for event in sorted(kinds.values(), key=lambda event: (event.is_general, run.log.position(event.line))):
        missing += advise(event.entry, {**context.facts, **event.facts}, run.frameworks).fix if event.entry else []
    return list(dict.fromkeys(missing))[:MAX_MISSING]


def what_to_collect_after(last: Line) -> list[str]:
    """For logs that stop at `last`, before any work."""
    return [
        f"What came after {last.source}, line {last.cited_number}: the rest of the output with standard error, or "
        f"the job's status, as `--exit-code N`. That line is: {start_of(last.text.strip(), MAX_HEADLINE)}",
        "If the job hangs there, `py-spy dump --pid PID` shows where each of its processes waits.",
        "If it waits for its first batch, try `num_workers=0` and a smaller batch size.",
        "If that line is an error, search the program for its text: the condition above it says what it needs.",
    ]


def _unread(context: Context) -> list[str]:
    unread = context.run.inputs.unread
    named = "; ".join(f"{each.source} {each.reason}" for each in unread[:MAX_NAMED_FILES])
    more = f", and so for {len(unread) - MAX_NAMED_FILES:,} more" if len(unread) > MAX_NAMED_FILES else ""
    return [f"Not everything could be read, and the answer may be there: {named}{more}."] if unread else []
