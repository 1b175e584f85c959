"""Every event of a run, each with the catalogue entry that says what it is."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from firstfault_engine.catalogue.matching import MIN_TELLING_LENGTH, Hit, Matcher, Subject
from firstfault_engine.diagnosis.exceptions import classify_exception, matched
from firstfault_engine.diagnosis.metrics.summary import Metrics
from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.lines import Line
from firstfault_engine.model.ranks import named_rank
from firstfault_engine.model.run import Run
from firstfault_engine.readers.text.severity import is_error, is_source_code, is_warning, says_handled


def find_events(run: Run, metrics: Metrics, matcher: Matcher, facts: Mapping[str, str]) -> list[Event]:
    """In the order of the log."""
    found = (*run.events, *_metric_faults(run, metrics), *_messages(run, matcher, facts))
    events = (classify(event, run, matcher, facts) for event in found)
    known = (event for event in events if event.entry or event.kind == "exit")
    return sorted(known, key=lambda event: run.log.position(event.line))


def classify(event: Event, run: Run, matcher: Matcher, facts: Mapping[str, str]) -> Event:
    """A copy with its catalogue entry, and with the rank and host of its line's writer."""
    if event.traceback and event.kind == "exception":
        event = classify_exception(event, event.traceback, matcher, facts)
    line = event.line
    if event.entry is None and event.signal:
        subject = Subject([line.text], {**facts, **event.facts}, "any", event.facts.get("frames", ""))
        if hit := matcher.match_signal(event.signal, subject):
            event = matched(event, hit)
    rank, local_rank, host = event.rank, event.local_rank, event.host
    if event.kind not in ("exit", "inferred"):  # whose lines are written about a rank, and seldom by it
        rank = run.ranks.rank_of(line) if rank is None else rank
        local_rank = line.local_rank if local_rank is None else local_rank
        host = host or event.facts.get("host") or line.host
    return replace(event, rank=rank, local_rank=local_rank, host=host or run.ranks.host_of(rank))


def silent_faults(run: Run, metrics: Metrics) -> Iterator[Event]:
    """What the metrics and the checkpoints show to spoil the run, though it stops nothing."""
    for fault in metrics.silent_faults:
        severity = Severity.FATAL if fault.is_certain else Severity.WARNING
        yield Event("metric", fault.line, fault.signal, severity, fault.facts, fault.evidence[1:], step=fault.step)
    if run.checkpoints:
        from firstfault_engine.diagnosis.checkpoints import checkpoint_events

        yield from checkpoint_events(run)


def _metric_faults(run: Run, metrics: Metrics) -> Iterator[Event]:
    for fault in metrics.faults:
        rank = run.ranks.rank_of(fault.line) if fault.is_first else None
        facts = {**fault.facts} if rank is None else {**fault.facts, "first_rank": str(rank)}
        event = Event("metric", fault.line, fault.signal, facts=facts, evidence=[*fault.evidence[1:]], step=fault.step)
        yield replace(event, rank_is_certain="first_rank" in facts)


def _messages(run: Run, matcher: Matcher, facts: Mapping[str, str]) -> Iterator[Event]:
    """The other lines that an entry matches."""
    last_words = set(run.last_words)
    for line in dict.fromkeys([*run.log.containing(*matcher.literals), *run.last_words]):
        is_launchers = line in run.ranks.launcher_lines
        subject = Subject([line.text], facts, "any" if is_error(line.text) and not is_launchers else "line")
        if is_source_code(line.text):
            continue
        stated = matcher.match_text(subject)
        is_last = line in last_words and not is_launchers
        if (hit := stated or (_as_exception(line, matcher, facts) if is_last else None)) is None:
            continue
        category, rank = hit.entry.category, None
        is_mild = is_warning(line.text) or (hit.entry.role == "cause" and says_handled(line.text))
        # What the kernel or the scheduler states is not the program's to survive.
        is_from_outside = category in ("scheduler", "hardware") or (is_launchers and category == "host-memory")
        # A launcher logs the signal that ends it as a warning.
        if is_from_outside and (not is_mild or (is_launchers and category == "scheduler")):
            severity = Severity.FATAL
        else:
            severity = Severity.WARNING if is_mild else Severity.ERROR
            if hit.entry.role == "cause" and "culprit" not in hit.groups and run.ranks.rank_of(line) is None:
                rank = named_rank(line.text.partition(hit.match.text or "\n")[0])
        event = matched(Event("message", line, None, severity, {"message": line.text}, rank=rank), hit)
        yield event if stated else event.at_most("likely")


def _as_exception(line: Line, matcher: Matcher, facts: Mapping[str, str]) -> Hit | None:
    """The entry of last words that are an exception's message without its type. A few words of one prove nothing."""
    if is_warning(line.text) or says_handled(line.text):
        return None
    subject = Subject([line.text], facts, "any")
    hit = matcher.match_text(subject) or matcher.match_retyped(subject)
    return hit if hit and hit.entry.role != "noise" and len(hit.match.text or "") >= MIN_TELLING_LENGTH else None
