"""Takes the input apart into its runs, and has every reader add its facts to each."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.indexed_log import IndexedLog
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.lines import Line
from firstfault_engine.model.markers import MARK
from firstfault_engine.model.run import Run, Setup
from firstfault_engine.model.timeline import Timelines
from firstfault_engine.model.traceback import LOOKUP_ERRORS
from firstfault_engine.readers.checkpoints.reading import read_saves
from firstfault_engine.readers.flight_recorder.files import read_dumps
from firstfault_engine.readers.log.exceptions import read_exceptions
from firstfault_engine.readers.log.exits import read_exits
from firstfault_engine.readers.log.jobs import split_jobs
from firstfault_engine.readers.log.logged_errors import read_logged_errors
from firstfault_engine.readers.log.marks import read_marks
from firstfault_engine.readers.log.nan_prints import read_nan_prints
from firstfault_engine.readers.log.rank_map import read_ranks
from firstfault_engine.readers.log.rank_states import read_rank_states
from firstfault_engine.readers.log.reruns import find_starts
from firstfault_engine.readers.log.watchdog import read_watchdogs
from firstfault_engine.readers.profile.facts import job_facts
from firstfault_engine.readers.profile.owners import read_application
from firstfault_engine.readers.slurm.accounting import read_job_record
from firstfault_engine.readers.stacks.reading import read_stack_dumps, read_waiting_tracebacks
from firstfault_engine.readers.tracebacks.last_words import add_bare_exceptions
from firstfault_engine.readers.tracebacks.outside_frames import read_outside_frames
from firstfault_engine.readers.tracebacks.parser import find_tracebacks
from firstfault_engine.readers.tracebacks.surroundings import read_surroundings

MAX_EARLIER_RUNS = 20  # the newest are read


def _read_probe_records(run: Run) -> None:
    if run.inputs.records or run.log.containing(MARK):
        from firstfault_engine.readers.probe.events import read_probe_records

        read_probe_records(run)


def _read_sent_records(run: Run) -> None:
    if run.inputs.records:  # Only `firstfault run` has any, and other diagnoses need not import their reader.
        from firstfault_engine.readers.probe.sent import read_sent_records

        read_sent_records(run)


def _read_checkpoints(run: Run) -> None:
    if run.inputs.checkpoints:
        from firstfault_engine.readers.checkpoints.contents import read_contents

        read_contents(run)


def _read_environment(run: Run) -> None:
    if run.tracebacks or run.setup.python:
        from firstfault_engine.readers.environment.reading import read_environment

        read_environment(run)


def _read_releases(run: Run) -> None:
    if any(raised.name in LOOKUP_ERRORS for traceback in run.tracebacks for raised in traceback.chain):
        from firstfault_engine.readers.releases.reading import read_releases

        read_releases(run)


def _read_parties(run: Run) -> None:
    if run.tracebacks:
        from firstfault_engine.readers.environment.parties import read_parties

        read_parties(run)


def _read_suspects(run: Run) -> None:
    if any(raised.name in LOOKUP_ERRORS or not raised.frames for each in run.tracebacks for raised in each.chain):
        from firstfault_engine.readers.releases.suspects.reading import read_suspects

        read_suspects(run)


def _read_clone(run: Run) -> None:
    if run.tracebacks:
        from firstfault_engine.readers.environment.clones import read_clone

        read_clone(run)


def _read_name_homes(run: Run) -> None:
    if any(raised.name == "NameError" for each in run.tracebacks for raised in each.chain):
        from firstfault_engine.readers.releases.name_homes import read_name_homes

        read_name_homes(run)


# A reader may claim lines, which hides them from the readers after it and from the catalogue.
READERS: tuple[Callable[[Run], None], ...] = (
    read_outside_frames,
    read_application,
    _read_clone,
    read_job_record,
    read_dumps,
    read_stack_dumps,
    read_watchdogs,
    _read_probe_records,
    read_exits,
    read_nan_prints,
    read_exceptions,
    _read_sent_records,
    _read_environment,
    _read_releases,
    _read_parties,
    _read_suspects,
    _read_name_homes,
    read_surroundings,
    read_waiting_tracebacks,
    read_rank_states,
    read_logged_errors,
    _read_checkpoints,
    read_saves,
)


class _Part(NamedTuple):
    name: str
    lines: list[Line]
    is_attempt: bool = False


def read_runs(
    job: JobLog,
    frameworks: Frameworks,
    exit_code: int | None = None,
    command: str | None = None,
    setup: Setup | None = None,
    api_history: Path | None = None,
) -> list[Run]:
    """The runs in `job`, the newest first. Its dumps and checkpoints, `exit_code` and `command` are that one's."""
    *earlier_jobs, (name, sources) = split_jobs(job)
    run = _outline(_share_of(job, _lines_of(job, sources), sources) if earlier_jobs else job, frameworks)
    *attempts, newest = _split(run)
    # An attempt does not print again the settings that the first did.
    described_by = job.lines if attempts and newest.is_attempt and not earlier_jobs else newest.lines
    if attempts:
        run = _outline(_share_of(job, newest.lines), frameworks)
    run.name, run.exit_code, run.setup = name, exit_code, setup or Setup()
    run.api_history = api_history
    runs = [_read(run, described_by, command)]
    earlier = [*(_Part(name, _lines_of(job, sources)) for name, sources in earlier_jobs), *attempts]
    earlier = [part for part in earlier if part.lines]
    for part in reversed(earlier[-MAX_EARLIER_RUNS:]):
        other = _outline(replace(_share_of(job, part.lines), dumps=[], checkpoints=[], unread=[]), frameworks)
        other.name, other.is_attempt, other.api_history = part.name, part.is_attempt, api_history
        runs.append(_read(other, part.lines, None))
    if len(earlier) > MAX_EARLIER_RUNS:
        run.notes.append(f"{len(earlier) - MAX_EARLIER_RUNS} older runs were not diagnosed.")
    return runs


def _outline(job: JobLog, frameworks: Frameworks) -> Run:
    """A run with its tracebacks, ranks and timelines: enough to tell whether it is really several."""
    log = IndexedLog(job.lines)
    tracebacks = find_tracebacks(log)
    if not job.is_growing:
        add_bare_exceptions(log, tracebacks)
    ranks = read_ranks(log, job.sources, frameworks)
    run = Run(job, frameworks, log, ranks, Timelines(log, ranks), tracebacks, notes=list(job.notes))
    read_marks(run)
    return run


def _read(run: Run, described_by: list[Line], command: str | None) -> Run:
    run.profile = job_facts(described_by, run.frameworks, command)
    if run.inputs.streams:
        run.profile.facts["stderr_read"] = "true"
    for reader in READERS:
        reader(run)
    return run


def _split(run: Run) -> list[_Part]:
    """The attempts and reruns of one job, the oldest first. There is always at least one."""
    last_attempt = max((line.attempt or 0 for line in run.log.lines), default=0)
    files: dict[str, list[Line]] = {}
    attempts: dict[int, list[Line]] = {}
    for line in run.log.lines:
        if line.attempt is not None and line.attempt < last_attempt:
            attempts.setdefault(line.attempt, []).append(line)
        else:
            files.setdefault(line.source, []).append(line)
    earlier = [_Part(f"attempt {number}", lines, True) for number, lines in sorted(attempts.items())]
    newest: list[Line] = []
    for source, starts in find_starts(run, files).items():
        lines = files[source]
        for start in starts:
            size = start.position - run.log.position(lines[0]) if lines else 0
            part, lines = lines[:size], lines[size:]
            if part and not (start.is_restart and attempts):  # else the attempts' own files tell of it
                name = f"{source}, lines {part[0].cited_number} to {part[-1].cited_number}"
                earlier.append(_Part(name, part, start.is_restart))
        newest += lines
    is_cut = len(newest) < len(run.log.lines)
    return [*earlier, _Part("", newest, all(part.is_attempt for part in earlier))] if is_cut else [_Part("", newest)]


def _lines_of(job: JobLog, sources: list[str]) -> list[Line]:
    wanted = set(sources)
    return [line for line in job.lines if line.source in wanted]


def _share_of(job: JobLog, lines: list[Line], sources: list[str] | None = None) -> JobLog:
    """`job` as if it held only `lines`, and the metrics printed among them."""
    starts = {line.source: line.position for line in reversed(lines)}
    ends = {line.source: line.position for line in lines}
    spans = {source: range(start, ends[source] + 1) for source, start in starts.items()}
    shares = []
    for series in job.series:
        points = series.all_points()
        own = [point for point in points if point.line.position in spans.get(point.line.source, ())]
        if len(own) == len(points):
            shares.append(series)
        elif own:
            shares.append(series.with_points(own))
    return replace(job, lines=lines, sources=sources or list(ends), series=shares)
