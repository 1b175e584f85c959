"""Chooses the excerpt's lines. Each kind gets a share first, so that no long traceback crowds out the rest."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import TypeVar

from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.excerpt.picking import Picker
from firstfault_engine.diagnosis.quoting import MAX_QUOTE
from firstfault_engine.diagnosis.ranking import Ranking
from firstfault_engine.model.event import Event
from firstfault_engine.model.lines import Line, template_of
from firstfault_engine.model.report import Excerpt
from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import Traceback
from firstfault_engine.readers.text.severity import is_error, is_warning

MAX_EXCERPT = 20_000  # characters
MAX_HEALTHY_EXCERPT = 4_000  # where nothing failed

_WHOLE_LOG = 10_000  # characters of a log that is quoted in full
_WEIGHED = 1_000  # kinds of line that are weighed, at each end of the logs
_CONTEXT = 200  # lines looked through, on either side of the deciding one
_MESSAGE_LINES = 8
_LAST_WORDS = 4  # lines of each rank that differs
_STEPS = 6
_SERIES = 16
_Item = TypeVar("_Item")


def excerpt_of(ranking: Ranking, context: Context) -> Excerpt:
    """Returns the lines that decided, with all that a reader needs to check the diagnosis or to make a better one."""
    run, log = context.run, context.run.log
    events = [ranking.winner.event] if ranking.winner else (context.failures or context.warnings)[:1]
    room = MAX_EXCERPT if events or run.inputs.unread else MAX_HEALTHY_EXCERPT
    picker = Picker(run, room, _not_of_the_job(ranking, context))
    own = next((event.traceback for event in events if event.traceback), None)
    others = _other_tracebacks(run, own)
    # What is read around: the deciding line, unless it stands for a dump or a record.
    anchors = [event.line for event in events if log.like(event.line)] or log.lines[-1:]
    start = own.lines[:1] if own and own.lines else anchors
    before = [each for line in start for each in log.before(line, _CONTEXT) if not log.is_claimed(each)]
    after = [each for line in anchors for each in log.after(line, _CONTEXT) if not log.is_claimed(each)]
    kinds = _kinds_of_line(run)

    picker.take((line for event in events for line in (event.line, *event.evidence[:5])), 3_000, MAX_QUOTE)
    picker.take(_messages(own), 2_000, MAX_QUOTE)
    picker.take(_frames(own), 2_500)
    picker.take(_launch(context), 600, MAX_QUOTE, only_new=True)
    picker.take(before, 600, only_new=True)
    picker.take(_last_steps(run, start), 800)
    picker.take((event.line for event in _other_events(ranking, context)), 1_500, 600, only_new=True)
    picker.take(_last_words_of_ranks(run), 1_200)
    picker.take(_tails(run, anchors), 600 if own else 1_500, only_new=True)
    picker.take(_in_turn([islice(chain(_messages(each), _frames(each)), 12) for each in others]), 1_200, only_new=True)
    picker.take((line for line in kinds if is_error(line.text) and not is_warning(line.text)), 800, only_new=True)
    picker.take(_frames(own), 8_000)
    picker.take(before, 1_000, only_new=True)
    picker.take(after, 600, only_new=True)
    picker.take(_first_steps(run), 250, width=250)
    picker.take((line for line in kinds if _is_a_warning(line)), 1_200, only_new=True)
    picker.take(log.lines[:_CONTEXT], 1_000, only_new=True)
    picker.take(own.lines if own else (), 4_000)
    picker.take(_in_turn([chain(_messages(each), _frames(each)) for each in others]), 2_000, only_new=True)
    if len(log.lines) < _WHOLE_LOG and sum(len(line.raw) for line in log.lines) <= _WHOLE_LOG:
        picker.take(log.lines, MAX_EXCERPT, MAX_QUOTE)
        if sum(len(line.raw) for line in set(_metric_lines(run))) <= _WHOLE_LOG // 4:
            picker.take(_metric_lines(run), MAX_EXCERPT)
    picker.take(kinds, 4_000, only_new=True)
    command = context.facts.get("command")
    return Excerpt(command=command and context.facts.get("command.set_up", "") + command, files=picker.files())


def _not_of_the_job(ranking: Ranking, context: Context) -> set[str]:
    """The files that only lay beside the logs, and show no sign of a job. One may be a token, which nothing marks."""
    run = context.run
    if not run.inputs.strays:
        return set()
    events = [*([ranking.winner.event] if ranking.winner else []), *_other_events(ranking, context)]
    signs = chain(
        (event.line for event in events),
        (line for traceback in run.tracebacks for line in traceback.lines[:1]),
        (line for line in run.log.lines if line.progress or line.time or line.rank is not None),
        _metric_lines(run),
    )
    return run.inputs.strays - {line.source for line in signs}


def _messages(traceback: Traceback | None) -> Iterator[Line]:
    """What each exception of the chain says. The first lines of all come before the second of any."""
    return _in_turn([raised.lines[:_MESSAGE_LINES] for raised in _ends_first(traceback.chain if traceback else [])])


def _frames(traceback: Traceback | None) -> Iterator[Line]:
    """The traceback's lines: the frames that raised, the user's own, and then each other once, the deepest first."""
    if traceback is None:
        return
    stacks = [traceback, *([traceback.forward] if traceback.forward else [])]
    lines = [line for stack in stacks for line in stack.lines if any(map(str.isalnum, line.text))]
    above = dict(zip(lines[1:], lines, strict=False))
    raising = [raised.frames[-1] for stack in stacks for raised in stack.chain if raised.frames]
    own = [frame for stack in stacks for frame in reversed(stack.frames) if frame.is_users]
    quoted = {line for stack in stacks for line in stack.quoted}
    joints = [line for line in lines if line not in quoted and not line.text[:1].isspace()]
    telling = [
        line
        for frame in (*_ends_first(raising)[:4], *own)
        if (code := frame.code_line)
        for line in (above.get(code), code)
    ]
    seen = set()
    for line in (*filter(None, telling), *joints[:_MESSAGE_LINES], *reversed(lines)):
        if line.text not in seen:  # as `_call_impl` comes once for each module, and a recursion a thousand times
            seen.add(line.text)
            yield line


def _other_tracebacks(run: Run, own: Traceback | None) -> list[Traceback]:
    """One of each wording, the rarest first: a rank that fails in its own way matters more than all that echo."""
    groups: dict[str, list[Traceback]] = {}
    for traceback in run.tracebacks:
        groups.setdefault(_wording(traceback), []).append(traceback)
    groups.pop(_wording(own) if own else "\n", None)
    return [group[0] for group in sorted(groups.values(), key=len)[:_MESSAGE_LINES]]


def _wording(traceback: Traceback) -> str:
    own = [f"{frame.path}:{frame.line}" for frame in traceback.frames if frame.is_users]
    return " ".join([*own[-1:], *(template_of(text) for raised in traceback.chain for text in raised.texts[:1])])


def _launch(context: Context) -> list[Line]:
    """The lines that show the job's command, or its launcher at work."""
    words = context.facts.get("command", "").split()
    shown = context.run.log.containing(" ".join(words[:2]))[:1] if words else []
    return [*shown, *(moment.line for moment in context.run.timelines.all("command", "launched")[:2])]


def _last_steps(run: Run, anchors: Sequence[Line]) -> list[Line]:
    """The last steps before the failure, and the very last, which shows whether the job went on."""
    timelines = run.timelines
    kept = {each for line in anchors for each in islice(timelines.before(line, "progress"), _STEPS)}
    measured = {each for each in _metric_lines(run) if any(line.follows(each) for line in anchors)}
    earlier = sorted(kept | measured, key=lambda line: (line.position, line.raw), reverse=True)[:_STEPS]
    return [*earlier[:2], *list(timelines.last_progress.values())[:1], *earlier[2:]]


def _metric_lines(run: Run) -> list[Line]:
    """Most of these are not among the log's kept lines."""
    return [point.line for series in run.inputs.series[:_SERIES] for point in series.all_points()]


def _first_steps(run: Run) -> list[Line]:
    return list(islice((line for line in run.log.lines if line.progress and line.step), 2))


def _other_events(ranking: Ranking, context: Context) -> list[Event]:
    losers = [candidate.event for candidate, _ in ranking.losers]
    return [*context.warnings, *losers, *context.failures, *context.run.logged_errors][:_WEIGHED]


def _last_words_of_ranks(run: Run) -> Iterator[Line]:
    """How each rank ended and how far it came. Of those that agree, one speaks for all. The rarest come first."""
    timelines = run.timelines
    if run.ranks.world_size < 2:
        return
    groups: dict[tuple[str, int | None], list[int]] = {}
    for rank, line in timelines.last_lines.items():
        if rank is not None:
            groups.setdefault((template_of(line.text), timelines.last_steps.get(rank)), []).append(rank)
    endings = []
    for rank, *_ in sorted(groups.values(), key=len)[:_MESSAGE_LINES]:
        last, step = timelines.last_lines[rank], timelines.last_stepped.get(rank)
        earlier = (line for line in run.log.before(last, _CONTEXT) if not run.log.is_claimed(line))
        own = (line for line in earlier if run.ranks.rank_of(line) == rank)
        endings.append([last, *([step] if step else []), *islice(own, _LAST_WORDS - 1)])
    yield from _in_turn(endings)


def _tails(run: Run, anchors: Sequence[Line]) -> Iterator[Line]:
    """The end of each file, backwards. That of the deciding line comes first."""
    ends = {line.source: line for line in run.log.lines}
    sources = dict.fromkeys([*(line.source for line in anchors if line.source in ends), *ends])
    last = [ends[source] for source in islice(sources, _CONTEXT)]
    return _in_turn([[line, *run.log.before(line, _CONTEXT // len(last) + _LAST_WORDS)] for line in last])


def _kinds_of_line(run: Run) -> list[Line]:
    """One line of each kind that is no frame and no step, from both ends of the logs inwards."""
    firsts = [group[0] for group in run.log.groups]
    ends = firsts if len(firsts) <= 2 * _WEIGHED else [*firsts[:_WEIGHED], *firsts[-_WEIGHED:]]
    framed = {line for traceback in run.tracebacks for line in traceback.quoted}
    plain = [line for line in ends if not (line.progress or line in framed or line.text.lstrip().startswith("frame #"))]
    return list(dict.fromkeys(_in_turn([plain[::-1], plain])))


def _is_a_warning(line: Line) -> bool:
    return "warn" in line.text[:200].lower() or is_error(line.text)


def _ends_first(items: Sequence[_Item]) -> list[_Item]:
    """The first of a chain started it, and the last ended the process."""
    return [*items[:1], *items[:0:-1]]


def _in_turn(groups: Sequence[Iterable[Line]]) -> Iterator[Line]:
    return (line for row in zip_longest(*groups) for line in row if line is not None)
