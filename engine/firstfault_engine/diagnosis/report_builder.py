"""Writes the report: the cause in full, the candidates that lost, and what became of each rank."""

from collections.abc import Mapping

from firstfault_engine.catalogue.templates import outline
from firstfault_engine.diagnosis.advice.render_entry import advise
from firstfault_engine.diagnosis.caveats import caveats, what_to_collect, what_to_collect_after
from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.excerpt.selection import excerpt_of
from firstfault_engine.diagnosis.outliers import Side
from firstfault_engine.diagnosis.progress import has_finished, progress_of
from firstfault_engine.diagnosis.quoting import quote, traceback_excerpt
from firstfault_engine.diagnosis.ranking import Ranking
from firstfault_engine.diagnosis.signs_of_work import stop_before_work
from firstfault_engine.diagnosis.traces import trace_of
from firstfault_engine.model.candidate import Candidate, Strength
from firstfault_engine.model.entry import Entry
from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.ranks import spans
from firstfault_engine.model.report import PLACEHOLDER, Alternative, Cause, Collateral, RankGroup, Report, State
from firstfault_engine.privacy.secrets import MASK

MAX_EVIDENCE = 6
MAX_ALTERNATIVES = 8
CATCH_ALL_PRIORITY = -5  # and lower. An entry just below 0 is broad, but still names a mechanism.


def build_report(ranking: Ranking, context: Context) -> Report:
    run, winner = context.run, ranking.winner
    record = run.job_record
    cause = winner.event if winner and not winner.is_symptom else None
    report = Report(
        verdict="no-failure",
        state=_state(winner, context),
        last_step=context.metrics.last_step,
        last_epoch=context.steps.places[-1].epoch if context.steps.has_restarts else None,
        progress=progress_of(context, cause, has_failed=bool(winner or context.failures)),
        warnings=_warnings(cause, context),
        unread=[each.source for each in run.inputs.unread],
        alternatives=_alternatives(ranking, context.facts),
        notes=[*([record.summary] if record else []), *run.notes, *context.metrics.notes],
        metrics=list(context.metrics.series),
        environment=run.profile.environment,
        settings=run.profile.settings,
        other_jobs=record.other_jobs if record else [],
        excerpt=excerpt_of(ranking, context),
    )
    report.notes += [note for each, _ in ranking.losers if each.ruled_out for note in each.notes]
    if winner and not winner.is_symptom and (entry := winner.event.entry):
        report.verdict = "failure"
        report.cause, report.missing = _cause(winner, entry, context)
        report.notes += [*winner.notes, *caveats(winner.event, context)]
    elif winner or context.failures or run.inputs.unread:
        report.verdict, report.missing = "inconclusive", what_to_collect(winner, context)
    else:
        report.notes += _note_on_survived(context)
        if last := stop_before_work(context):
            report.verdict, report.stops_at, report.missing = "inconclusive", quote(last), what_to_collect_after(last)
    if report.shows_trouble:
        known = winner if winner and winner.groups else None  # where each rank is, better than the log's errors show
        events = [event for event in context.events if not (known and event.category == "scheduler")]
        report.collateral = [*(known.collateral if known else ()), *_collateral(cause, events, context.facts)]
        report.timeline = [*known.groups] if known else _rank_groups(cause, context)
    # A run that never learnt is started again, not resumed.
    is_resumable = (
        bool(context.failures) if cause and cause.category == "training" else bool(winner or context.failures)
    )
    if is_resumable and (run.timelines.has_progress or run.inputs.checkpoints):
        from firstfault_engine.diagnosis.resume.plan import where_to_resume

        report.resume = where_to_resume(cause, context)
    if run.checkpoints:
        _add_checkpoints(report, context)
    return report


def _add_checkpoints(report: Report, context: Context) -> None:
    from firstfault_engine.diagnosis.checkpoints import checked_checkpoints
    from firstfault_engine.diagnosis.resume.last_clean import resume_from_last_clean

    report.checkpoints = checked_checkpoints(context.run)
    if not context.run.inputs.has_log and not context.run.timelines.has_progress:
        report.state = report.progress = None
    if report.shows_trouble and not report.resume:
        report.resume = resume_from_last_clean(context)


def _state(winner: Candidate | None, context: Context) -> State:
    run = context.run
    was_ended = run.job_record and run.job_record.ending
    has_ended = was_ended or any(not event.is_numeric_symptom for event in context.failures)
    if winner and winner.is_live and not has_ended:
        return "stalled"
    if has_ended or (winner and winner.groups):
        return "failed"
    return "finished" if run.has_exited_cleanly or has_finished(context) else "running"


def _cause(candidate: Candidate, entry: Entry, context: Context) -> tuple[Cause, list[str]]:
    """Returns the cause, and the way to be sure of one that is not confirmed."""
    event, last_step = candidate.event, candidate.last_step
    step = last_step.step if last_step else event.step
    peers = _ranks([each for each in context.events if each.entry is entry])
    identity = {"rank": event.rank, "host": event.host, "step": step, "ranks": spans(peers) or None}
    facts = {**context.facts, **{name: str(value) for name, value in identity.items() if value is not None}}
    facts |= event.facts
    if MASK in facts.get("command", ""):  # the log's copy of it, where the caller may know the real one
        facts["command"] = context.facts.get("command", facts["command"])
    advised = advise(entry, facts, context.run.frameworks)
    verify = None if PLACEHOLDER.fullmatch(advised.verify or "") else advised.verify
    is_from_probe = (event.signal or "").startswith("probe-")
    lines = {(line.source, line.number, line.text): line for line in (event.line, *event.evidence)}
    cause = Cause(
        id=entry.id,
        category=event.category or entry.category,
        title=advised.title,
        error=event.facts.get("headline") if event.kind == "exception" else None,
        explanation=advised.explanation,
        confidence=event.confidence,
        rank=event.rank,
        local_rank=event.local_rank,
        host=event.host,
        step=step,
        is_after_step=last_step is not None,
        epoch=(last_step or event.line).epoch,
        location=event.location,
        library_location=event.library_location,
        origin=event.origin,
        outdated=list(event.outdated),
        observations=list(event.observations),
        crash_state=event.crash_state,
        trace=trace_of(event),
        is_observed=event.severity == Severity.PROOF or (entry.category == "training" and is_from_probe),
        is_catch_all=entry.priority <= CATCH_ALL_PRIORITY,
        evidence=[quote(line) for line in list(lines.values())[:MAX_EVIDENCE]],
        hypotheses=advised.hypotheses,
        fix=advised.fix,
        snippet=advised.snippet,
        command=facts.get("command"),
        verify=verify,
        verify_note=advised.verify_note if verify else None,
        traceback=traceback_excerpt(event.traceback),
        lint_rules=entry.lint_rules,
        references=entry.references,
    )
    return cause, [advised.confirm] if advised.confirm and event.confidence != "confirmed" else []


def _warnings(cause: Event | None, context: Context) -> list[Cause]:
    others = (event for event in context.warnings if not (cause and event.line is cause.line))
    return [_cause(Candidate(event, Strength.WARNED), event.entry, context)[0] for event in others if event.entry]


def _alternatives(ranking: Ranking, facts: Mapping[str, str]) -> list[Alternative]:
    """Each entry once. A candidate that only lacks some of the winner's evidence is no alternative to it."""
    winner = ranking.winner.event if ranking.winner else None
    listed: dict[str, Alternative] = {}
    for candidate, reason in ranking.losers:
        event = candidate.event
        if event.entry and not (winner and event.entry is winner.entry) and len(listed) < MAX_ALTERNATIVES:
            name, title = event.entry.id, _title(event, facts)
            listed.setdefault(
                name, Alternative(id=name, title=title, rank=event.rank, evidence=quote(event.line), reason=reason)
            )
    return list(listed.values())


def _collateral(cause: Event | None, events: list[Event], facts: Mapping[str, str]) -> list[Collateral]:
    """Each other kind of error once, with the ranks that reported it. Wrappers only where there is nothing else."""
    shown = [event for event in events if _is_collateral(event, cause)]
    groups: dict[str, list[Event]] = {}
    for event in shown if shown or cause else [event for event in events if event.role == "wrapper"]:
        if event.entry:
            groups.setdefault(event.entry.id, []).append(event)
    return [Collateral(id=name, title=_title(group[0], facts), ranks=_ranks(group)) for name, group in groups.items()]


def _is_collateral(event: Event, cause: Event | None) -> bool:
    if event.role == "wrapper" or event.severity == Severity.WARNING or event.is_numeric_symptom:
        return False
    return cause is None or (event.entry is not cause.entry and not (event.kind == "exit" and event.rank == cause.rank))


def _rank_groups(cause: Event | None, context: Context) -> list[RankGroup]:
    """Groups the ranks by their first error."""
    world_size, facts = context.run.ranks.world_size, context.facts
    if world_size < 2:
        return []
    rows: list[RankGroup] = []
    placed: set[int] = set()
    if cause:
        peers = [] if cause.rank_is_certain else [event for event in context.events if event.entry is cause.entry]
        placed.update(_ranks([cause, *peers]))
        if placed or cause.host or cause.kind != "inferred":  # ranks that only disagree have no initiator
            rows.append(_row(cause, sorted(placed), "initiator", facts))
    groups: dict[str, list[Event]] = {}
    for event in sorted(context.failures, key=lambda event: event.role == "wrapper"):
        if event.entry and event.rank is not None and event.rank not in placed:
            placed.add(event.rank)
            groups.setdefault(event.entry.id, []).append(event)
    rows += [_row(group[0], _ranks(group), "collateral", facts) for group in groups.values()]
    if placed and (silent := [rank for rank in range(world_size) if rank not in placed]):
        rows.append(RankGroup(ranks=silent, role="silent", title="No error of their own in these logs"))
    return rows


def _note_on_survived(context: Context) -> list[str]:
    """A verdict of no failure that passed over errors says so, and where the gravest one is."""
    errors = [each for each in context.recovery.survived if each.role == "cause" and not each.is_numeric_symptom]
    if not errors:
        return []
    gravest = max(reversed(errors), key=lambda event: event.severity)
    count = "an error" if len(errors) == 1 else f"{len(errors)} errors, among them"
    line = gravest.line
    return [
        f"The job went on after {count}: {_title(gravest, context.facts)} ({line.source}, line {line.cited_number})."
    ]


def _row(event: Event, ranks: list[int], role: Side, facts: Mapping[str, str]) -> RankGroup:
    line = event.line
    return RankGroup(ranks=ranks, role=role, title=_title(event, facts), time=line.time, evidence=quote(line))


def _title(event: Event, facts: Mapping[str, str]) -> str:
    own = {} if event.rank is None else {"rank": str(event.rank)}
    return outline(event.entry.title if event.entry else "", {**facts, **own, **event.facts})


def _ranks(events: list[Event]) -> list[int]:
    return sorted({event.rank for event in events if event.rank is not None})
