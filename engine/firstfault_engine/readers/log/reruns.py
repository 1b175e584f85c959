"""Finds where a new run begins within one file: after a restart, a relaunch, a resumption or another command."""

from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line
from firstfault_engine.model.run import Run
from firstfault_engine.model.timeline import Kind, Moment
from firstfault_engine.readers.log.marks import command_crashes, shared_files

OPENING_LINES = 20  # compared to tell that a file holds the same program twice
MIN_OPENING_LINES = 3

_APPENDED_TO = lazy_pattern(r"(?:^|[/\\])nohup[^/\\]*$")


class Start(NamedTuple):
    position: int  # in the log, of the new run's first line
    is_restart: bool = False  # by an elastic launcher


def find_starts(run: Run, files: dict[str, list[Line]]) -> dict[str, list[Start]]:
    """By file, where each run after the first begins."""
    restarts = {source: _restarts(run, lines) for source, lines in files.items()}
    most_restarts = max(map(len, restarts.values()), default=0)
    starts = {}
    for source, lines in files.items():
        certain = [Start(at, at in restarts[source]) for at in sorted({*_commands(run, lines), *restarts[source]})]
        own = list(_with_relaunches(run, lines, certain))
        # A run that has shown nothing yet leaves the one before it to be judged.
        shown = run.log.position(next(filter(_shows_something, reversed(lines)), lines[0])) if own else 0
        own = [start for start in own if run.log.position(lines[0]) < start.position <= shown]
        # All nodes restart together. One whose ranks log no steps shows only failed workers that it did not give up on.
        if unseen := most_restarts - len(restarts[source]):
            failures = [
                each for each in _survived_failures(run, source) if not own or each.position >= own[-1].position
            ]
            own += [Start(each.position + 1, True) for each in failures[:unseen]]
        starts[source] = own
    return starts


def is_appended_to(run: Run, source: str) -> bool:
    """Whether the file is known to collect the output of one command after another."""
    return bool(_APPENDED_TO.search(source) or run.timelines.of_file(source, "command"))


def _restarts(run: Run, lines: list[Line]) -> list[int]:
    """A launcher may not announce a restart. What shows then is a failed worker, and training after it."""
    timelines, source = run.timelines, lines[0].source
    said = timelines.of_file(source, "restarting")
    if not said and (survived := _survived_failures(run, source)):
        moments = timelines.of_file(source, "worker-failed", "gave-up", "step")
        said = [moment for moment, after in pairwise(moments) if after.kind == "step" and moment in survived]
    ends = [*(moment.position for moment in said[1:]), run.log.position(lines[-1]) + 1]
    return [_past_old_workers(run, moment, end) for moment, end in zip(said, ends, strict=False)]


def _survived_failures(run: Run, source: str) -> list[Moment]:
    """The failed workers that their launcher did not give up on."""
    failures: list[Moment] = []
    for moment in run.timelines.of_file(source, "worker-failed", "gave-up"):
        failures = [*failures, moment] if moment.kind == "worker-failed" else failures[:-1]
    return failures


def _past_old_workers(run: Run, restart: Moment, end: int) -> int:
    """The old workers complain as they are stopped: until the rendezvous, and never after the new ones' first step."""
    moments = run.timelines.of_file(restart.line.source, "regrouped", "step", "lost-peer")
    moments = [each for each in moments if restart.position < each.position < end]
    if regrouped := [each for each in moments if each.kind == "regrouped"]:
        return regrouped[-1].position + 1
    first_step = next((each.position for each in moments if each.kind == "step"), end)
    errors = {at for at in range(restart.position + 1, first_step) if "Error" in run.log.lines[at].text}
    are_old = errors <= {each.position for each in moments if each.kind == "lost-peer"}
    return max(errors if are_old else (), default=restart.position) + 1


def _with_relaunches(run: Run, lines: list[Line], certain: list[Start]) -> Iterator[Start]:
    """Adds to `certain` each sign of a start that follows a sign of an end."""
    moments = run.timelines.of_file(lines[0].source, "launched", "resumed", "error", "ended")
    if not any(moment.kind in ("error", "ended") for moment in moments):
        yield from certain
        return
    ends: dict[Kind, Line] = {}  # since the last start
    signs: list[Start | Moment] = [*certain, *moments, *_reopenings(run, lines)]
    for each in sorted(signs, key=lambda each: each.position):
        if isinstance(each, Start) or _is_start(run, each, ends):
            yield Start(each.position, isinstance(each, Start) and each.is_restart)
            ends = {}
        elif each.kind in ("error", "ended"):
            ends[each.kind] = each.line


def _is_start(run: Run, moment: Moment, ends: dict[Kind, Line]) -> bool:
    if moment.kind == "launched":
        return "ended" in ends and _is_relaunch(run, moment.line, ends["ended"])
    if moment.kind == "resumed":  # which the crashed run may have said itself, if its output was buffered
        is_after_crash = "error" in ends and not _has_step_between(run, ends["error"], moment.line)
        return is_after_crash and run.timelines.counts_afresh(moment.line)
    return moment.kind == "command" and bool(ends)


def _has_step_between(run: Run, first: Line, second: Line) -> bool:
    return run.timelines.previous(first, "step") is not run.timelines.previous(second, "step")


def _is_relaunch(run: Run, launch: Line, ending: Line) -> bool:
    """Another node's launcher, whose output was appended, is no new run: it started before this one ended."""
    timed = (line for line in (ending, *run.log.before(ending, len(run.log.lines))) if line.seconds is not None)
    ended = next(timed, ending).seconds
    is_later = ended is None or launch.seconds is None or launch.seconds > ended
    return is_later and (ending.task, ending.host) == (launch.task, launch.host)


def _reopenings(run: Run, lines: list[Line]) -> Iterator[Moment]:
    """Where the file's first lines come again from the same writer, if they are enough to know the program by."""
    first_error = run.timelines.next(lines[0], "error")
    first = takewhile(lambda line: not line.progress and line is not first_error, lines[:OPENING_LINES])
    opening = [_timeless(line) for line in first]
    is_shared = lines[0] in run.ranks.launcher_lines or "torch.distributed" in lines[0].text  # each node prints it
    if len(set(opening)) < MIN_OPENING_LINES or is_shared or run.timelines.previous(lines[0], "error"):
        return
    writer = lines[0].task, lines[0].host, lines[0].rank
    for index, line in enumerate(lines):
        is_alike = _timeless(line) == opening[0] and (line.task, line.host, line.rank) == writer
        if is_alike and list(map(_timeless, lines[index : index + len(opening)])) == opening:
            yield Moment(run.log.position(line), "command", line, line.rank)


def _commands(run: Run, lines: list[Line]) -> Iterator[int]:
    """Where a file that is appended to goes on with another try at the same work."""
    source = lines[0].source
    if not is_appended_to(run, source):
        return
    is_shared = source in shared_files(run)
    crashes = {line: each.script for line, each in command_crashes(run).items() if line.source == source}
    # The logs of several nodes, joined, hold a greeting of each.
    if (greetings := run.timelines.of_file(source, "command")) and not is_shared:
        bounds = [run.log.position(lines[0]), *(each.position for each in greetings), run.log.position(lines[-1]) + 1]
        yield from _at_greetings(run, bounds, crashes)
    elif _APPENDED_TO.search(source):
        yield from _after_crashes(run, crashes, is_shared=is_shared)


def _at_greetings(run: Run, bounds: list[int], crashes: dict[Line, str | None]) -> Iterator[int]:
    """A command that takes no steps is a helper or a pipeline's next stage, unless it is the same script again."""
    has_run = has_worked = False
    earlier: set[str | None] = set()
    for start, end in pairwise(bounds):
        lines = run.log.lines[start:end]
        scripts = {crashes[line] for line in lines if line in crashes}
        works = any(line.progress for line in lines)
        fails = bool(scripts) or any("Error" in line.text for line in lines)
        is_next_stage = has_worked and bool(earlier) and not scripts & earlier
        if has_run and (works or (fails and not is_next_stage)):
            yield start
            has_worked, earlier = False, set()
        has_run, has_worked, earlier = has_run or works or fails, has_worked or works, earlier or scripts


def _after_crashes(run: Run, crashes: dict[Line, str | None], *, is_shared: bool) -> Iterator[int]:
    """After a crash, steps that count afresh are a new run, and so is another crash of a one-process script."""
    timelines = run.timelines
    ends = sorted(crashes, key=run.log.position)
    for previous, end, following in zip([None, *ends], ends, [*ends[1:], None], strict=False):
        has_trained = _has_step_between(run, previous, end) if previous else bool(timelines.previous(end, "step"))
        is_same_script = not is_shared and following is not None and crashes[following] == crashes[end]
        # A script that trained, and then fails before any step, may be a test that misses the checkpoint.
        may_be_test = has_trained and following is ends[-1] and not timelines.work_after(end, until=following)
        if (is_same_script and not may_be_test) or (has_trained and timelines.counts_afresh(end, until=following)):
            yield run.log.position(end) + 1


def _shows_something(line: Line) -> bool:
    return line.progress or "Error" in line.text or "exit" in line.text


def _timeless(line: Line) -> str:
    return line.text.replace(line.time, "") if line.time else line.text
