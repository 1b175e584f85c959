"""Compares the collectives that the ranks issued, and words the first disagreement as a candidate."""

from collections.abc import Iterator
from dataclasses import replace

from firstfault_engine.diagnosis.hangs.disagreement import Disagreement, Group, first_disagreement, groups_of
from firstfault_engine.diagnosis.outliers import Side, inferred, known_facts
from firstfault_engine.diagnosis.quoting import quote
from firstfault_engine.model.candidate import Candidate, Strength
from firstfault_engine.model.event import Event
from firstfault_engine.model.lines import Line
from firstfault_engine.model.rank_state import Collective, RankState
from firstfault_engine.model.ranks import name_ranks, spans
from firstfault_engine.model.report import Location, RankGroup
from firstfault_engine.model.run import Run

_SIGNALS = {
    "op": "collective-op-mismatch", "size": "collective-size-mismatch", "number": "rank-out-of-step",
    "missing": "rank-missing-from-collective", "unheard": "rank-missing-from-collective", "pending": "ranks-waiting",
}  # fmt: skip


def compare_collectives(run: Run) -> Iterator[Candidate]:
    groups = groups_of(run.states, run.ranks.world_size)
    found = first_disagreement(groups)
    dumps = {rank: state.dump for rank, state in run.states.items() if state.dump and state.groups}
    if found and not (found.kind == "unheard" and dumps and run.inputs.unread):  # its dump may be one of those
        yield _candidate(found, run)
    if dumps and (notes := tuple(_notes(dumps, groups, is_agreed=found is None or found.kind == "pending"))):
        checked = inferred("dumps-compared", Line(min(dumps.values()), 1, "", ""))
        yield Candidate(checked, Strength.MEASURED, ruled_out=notes[0], notes=notes)


def _notes(dumps: dict[int, str], groups: list[Group], *, is_agreed: bool) -> Iterator[str]:
    if len(dumps) == 1 and is_agreed:
        yield "One Flight Recorder dump cannot be compared with anything: give those of all ranks."
    elif is_agreed:
        yield f"The Flight Recorder dumps of ranks {spans(dumps)} agree on the collectives that they hold."
    if unheard := {rank for group in groups for rank in group.unheard}:
        yield f"There is no Flight Recorder dump of {name_ranks(unheard)}."
    if batched := {each.title for group in groups for each in group.histories.values() if each.has_batched_sends}:
        yield f"Not compared, because of batched sends and receives: {', '.join(sorted(batched)[:3])}."


def _candidate(found: Disagreement, run: Run) -> Candidate:
    is_dumped = any(history.line is None for history in found.group.histories.values())
    odd, others = found.odd, sorted(found.calls.keys() - found.odd)
    # One rank against all the others is at fault, even where it is the only one that made the call.
    is_alone = len(others) == 1 < len(odd) and (is_dumped or len(odd) == run.ranks.world_size - 1)
    if is_extra_call := is_alone and found.kind == "missing" and not found.is_deadlock:
        odd, others = others, odd
    first = (odd or others)[0]
    second = next((rank for rank in others if _side(found, rank) != _side(found, first)), first)
    signal = _SIGNALS[found.kind] if is_dumped else _watchdogs_signal(found)
    lines = (_line_of(rank, found, run) for rank in (first, second))
    event = inferred(signal, *lines, rank=first if len(odd) == 1 else None, extra_call=is_extra_call)
    event = _with_calls(event, found, first, second, run)
    if not is_dumped:
        return Candidate(event, Strength.INFERRED)
    event = event.at_most("possible") if found.kind == "unheard" or found.is_deadlock else event
    rows = (*_rows(odd, "initiator", found, run), *_rows(others, "collateral", found, run))
    return Candidate(event, Strength.MEASURED, groups=rows)


def _watchdogs_signal(found: Disagreement) -> str:
    if found.kind == "missing":
        return "ranks-behind" if len(found.odd) > 1 else "rank-behind"
    if found.kind == "unheard":
        return "rank-skipped-group" if found.is_deadlock else "rank-silent"
    return _SIGNALS[found.kind]


def _with_calls(event: Event, found: Disagreement, first: int, second: int, run: Run) -> Event:
    """A copy with the facts of the collective at which rank `first` parts from rank `second`, and with its place."""
    histories, calls = found.group.histories, found.calls
    own = calls.get(first) or calls[min(calls)]
    facts = known_facts(
        op=own.op, size=_size(own), sequence=found.number or None, group=histories[min(calls)].title, odd_rank=first,
        present=name_ranks(calls), missing=name_ranks(found.odd), late_ranks=spans(found.odd),
        enqueued=first in histories and histories[first].last, own_op=run.states.get(first, RankState()).last_op,
        barrier="barrier" in own.op, no_dump=found.kind == "unheard", deadlock=found.is_deadlock,
        activity=found.kind == "pending" and "waiting",
    )  # fmt: skip
    if other := calls.get(second):
        facts |= known_facts(other_rank=second, other_op=other.op, other_size=_size(other))
        facts["other_sequence"] = str(histories[second].last)
    place = Location(path=own.place[0], line=own.place[1], function=own.place[2] or None) if own.place else None
    return replace(event.with_facts(**facts), location=place)


def _rows(ranks: list[int], role: Side, found: Disagreement, run: Run) -> list[RankGroup]:
    alike: dict[object, list[int]] = {}
    for rank in ranks:
        alike.setdefault(_side(found, rank), []).append(rank)
    sides = ((side, _doing(side[0], found, run), quote(_line_of(side[0], found, run))) for side in alike.values())
    return [RankGroup(ranks=side, role=role, title=title, evidence=evidence) for side, title, evidence in sides]


def _side(found: Disagreement, rank: int) -> object:
    """What the ranks of one side have in common."""
    call = found.calls.get(rank)
    if found.kind == "number":
        return rank in found.odd
    return call and (_size(call) if found.kind == "size" else call.op)


def _line_of(rank: int, found: Disagreement, run: Run) -> Line:
    """Its watchdog's line, or one that puts its dump into words. With neither, a waiting rank's stands in."""
    state = run.states.get(rank, RankState())
    state = state if state.dump or state.groups else run.states[min(found.calls)]
    if not state.dump and (line := (found.group.histories.get(rank) or next(iter(state.groups.values()))).line):
        return line
    text = f"Rank {rank}: {_doing(rank, found, run)}"
    return Line(state.dump or "", 1, text, text, rank)


def _doing(rank: int, found: Disagreement, run: Run) -> str:
    collective = f"collective {found.number} of {found.group.histories[min(found.calls)].title}"
    if call := found.calls.get(rank):
        return f"Issued {_described(call)} as {collective}"
    if (state := run.states.get(rank)) is None or not (state.dump or state.groups):
        return "Left no dump"
    latest = max((each for each in state.groups.values() if each.calls), key=lambda each: each.last_time, default=None)
    last = f"; its last was {_described(latest.calls[-1])} as {latest.last} of {latest.title}" if latest else ""
    return f"Never issued {collective}{last}"


def _described(call: Collective) -> str:
    size = "" if call.size is None else f" of {_size(call)} elements"
    return call.op + size + (f" at {call.place[0]}:{call.place[1]}" if call.place else "")


def _size(call: Collective) -> str | None:
    return None if call.size is None else f"{call.size} {call.dtype}".rstrip()
