"""Groups the ranks by their stacks, from stack dumps or from tracebacks that end in a wait, and finds the odd one."""

from collections.abc import Iterator
from dataclasses import replace

from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.hangs.silent_ranks import may_be_lone_call, silent_rank
from firstfault_engine.diagnosis.outliers import Side, inferred
from firstfault_engine.diagnosis.quoting import quote
from firstfault_engine.model.candidate import Candidate, Strength
from firstfault_engine.model.event import Event
from firstfault_engine.model.lines import Line
from firstfault_engine.model.rank_state import Stack
from firstfault_engine.model.ranks import name_ranks
from firstfault_engine.model.report import RankGroup

MAX_GROUPS_SHOWN = 8

Alike = list[Stack]


def compare_stacks(context: Context) -> Iterator[Candidate]:
    run, counted = context.run, {id(None), *(id(event.traceback) for event in context.victims)}
    stacks = [*(state.stack for _, state in sorted(run.states.items()) if state.stack), *run.stacks_without_rank]
    by_frames: dict[object, Alike] = {}
    for stack in stacks:
        if id(stack.traceback) in counted:
            frames = tuple((each.path.rpartition("/")[2], each.line) for each in stack.frames)  # py-spy shortens paths
            by_frames.setdefault(frames, []).append(stack)
    groups = sorted(by_frames.values(), key=len)
    odd = _odd_group(groups) if len(groups) > 1 else None
    others = [group for group in reversed(groups) if group is not odd]
    if any(stack.traceback is None for stack in stacks):
        yield _from_stack_dumps(odd, others)
    # When a peer dies, the others are caught wherever they are. Only a timeout shows that they stood still.
    elif context.timeouts and _in_different_calls(groups):
        yield from _from_tracebacks(odd, others, context)


def _odd_group(groups: list[Alike]) -> Alike | None:
    """`groups` are in order of size. A rank that waits for a GPU may be at any line, so numbers count first."""
    smallest, runner_up = map(len, groups[:2])
    if smallest < runner_up and len(groups) == 2:
        return groups[0]
    busy = [group for group in groups if group[0].activity != "waiting"]
    if len(busy) == 1 and len(busy[0]) <= len(groups[-2]):
        return busy[0]
    if smallest == 1 < runner_up:
        return groups[0]
    # With no majority, rank 0 stands out if it is in a call that code gives to it alone, and the rest are not.
    first = next((group for group in groups if len(group) == 1 and group[0].rank == 0), None)
    if busy or first is None or not may_be_lone_call(first[0]):
        return None
    rest = {group[0].call for group in groups if group is not first}
    return first if rest <= ({"barrier", "backward", "forward"} if first[0].is_unusual_call else {"barrier"}) else None


def _in_different_calls(groups: list[Alike]) -> bool:
    """The two sides of `if rank == 0` may well make the same call, and a pipeline's stages wait at different places."""
    calls, places = {group[0].call for group in groups}, {(group[0].own.path, group[0].own.line) for group in groups}
    return "p2p" not in calls and (len(calls) > 1 or (calls == {"forward"} and len(places) > 1))


def _from_tracebacks(odd: Alike | None, others: list[Alike], context: Context) -> Iterator[Candidate]:
    """Each rank's traceback shows where it waited, whether it timed out or the first timeout broke its connection."""
    if odd is None:  # the line to show is that of a call which the code makes itself
        others = sorted(others, key=lambda group: group[0].call not in ("backward", "forward"))
    own, other = (odd or others[-1])[0], others[0][0]
    rank = own.rank if odd and len(odd) == 1 else None
    is_lone_call = rank is not None and may_be_lone_call(own) and _place(own) != _place(other)
    is_partial = sum(map(len, [odd or [], *others])) < context.run.ranks.world_size
    if odd is None and (is_partial or len(others) > 2):
        return
    if is_partial and not (is_lone_call and rank == 0) and silent_rank(context) is not None:
        return
    signal = "collective-on-one-rank" if is_lone_call else "collective-op-mismatch"
    event = inferred(signal, own.start, own.own.code_line, other.start, rank=rank, odd_rank=own.rank, op=own.call)
    event = event.with_facts(waiting_at=_place(own), other_rank=str(other.rank))
    event = _located(event, own).with_facts(other_op=other.call, other_at=_place(other))
    yield Candidate(event.at_most("possible" if is_partial else "likely"), Strength.INFERRED)


def _from_stack_dumps(odd: Alike | None, others: list[Alike]) -> Candidate:
    groups = [odd, *others] if odd else others
    own, other = groups[0][0], others[0][0]
    if odd is None:
        layout = "scattered" if others[1:] else "alike"
        event = inferred("ranks-waiting", _line(own), stacks=layout, activity=own.activity)
    else:
        evidence = own.start, _line(other), *(frame.code_line for frame in own.frames)
        event = _located(inferred("rank-stack-differs", _line(own), *evidence, activity=own.activity), own)
        event = event.with_facts(who=_who(odd), others=_who(others[0]), others_place=_place(other))
        event = event if odd[1:] else replace(event, rank=own.rank, host=own.host, rank_is_certain=True)
        event = event.at_most("likely" if any(group[0].activity == "waiting" for group in groups) else "possible")
    rows = tuple(_row(group, "initiator" if group is odd else "collateral") for group in groups[:MAX_GROUPS_SHOWN])
    notes = (f"{len(groups) - len(rows):,} rarer stacks are not listed.",) if len(groups) > len(rows) else ()
    return Candidate(event.with_facts(place=_place(own)), Strength.MEASURED, notes=notes, groups=rows, is_live=True)


def _located(event: Event, stack: Stack) -> Event:
    own, innermost = stack.own.location, stack.frames[0].location
    library = None if own == innermost else innermost
    return replace(event, location=own, library_location=library, traceback=stack.traceback)


def _row(group: Alike, role: Side) -> RankGroup:
    ranks = [stack.rank for stack in group if stack.rank is not None]
    title = f"At {_place(group[0])}" + ("" if len(ranks) == len(group) else f" ({_who(group)})")
    return RankGroup(ranks=ranks, role=role, title=title, evidence=quote(_line(group[0])))


def _line(stack: Stack) -> Line:
    return stack.own.code_line or stack.start


def _place(stack: Stack) -> str:
    own, innermost = stack.own, stack.frames[0]
    if stack.traceback:
        return f"{own.path}:{own.line}"
    return f"{own.path}:{own.line} in {own.function}" + ("" if own is innermost else f", inside {innermost.function}")


def _who(group: Alike) -> str:
    ranks, first = [stack.rank for stack in group if stack.rank is not None], group[0]
    if len(ranks) == len(group):
        return name_ranks(ranks)
    if len(group) > 1:
        return f"{len(group):,} processes"
    if first.pid is None:
        return f"the process in {first.start.source}"
    return f"process {first.pid}" + (f" on {first.host}" if first.host else "")
