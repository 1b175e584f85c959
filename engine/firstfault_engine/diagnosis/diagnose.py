"""From runs to a report: the analyzers propose candidates, the ranking chooses, and the report says why."""

from collections.abc import Callable, Iterable, Sequence

from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.catalogue.matching import Matcher
from firstfault_engine.diagnosis.analyzers import hangs, job_record, last_error, numerics, stated, training, unexplained
from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.ranking import rank
from firstfault_engine.diagnosis.report_builder import build_report
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.candidate import Candidate
from firstfault_engine.model.report import OtherJob, Report
from firstfault_engine.model.run import Run

_ARRAY = lazy_pattern(r"job \d+_")

Analyzer = Callable[[Context, Sequence[Candidate]], Iterable[Candidate]]

# Each is given the candidates of those before it, so that its own can say which of them they explain.
ANALYZERS: tuple[Analyzer, ...] = (
    stated.stated_errors,
    job_record.scheduler_ending,
    stated.errors_just_before,
    last_error.last_error,
    hangs.differing_ranks,
    hangs.skipped_batches,
    numerics.numeric_symptoms,
    unexplained.unexplained_ending,
    training.training_mistakes,
    stated.survived_errors,
)


def diagnose_runs(runs: Sequence[Run], catalogue: Catalogue) -> Report:
    """The report on the newest run, which lists the others. Of a job array, it is on the first task that failed."""
    matcher = Matcher(catalogue)
    reports = [(run, _diagnose(run, matcher)) for run in runs]
    array = _ARRAY.match(runs[0].name)
    tasks = (report for run, report in reversed(reports) if array and run.name.startswith(array[0]))
    chosen = next((report for report in tasks if report.shows_trouble), reports[0][1])
    for run, other in reports:
        if other is not chosen and (other.shows_trouble or not run.is_attempt):
            title = other.cause.title if other.cause else None
            chosen.other_jobs.append(OtherJob(name=run.name, verdict=other.verdict, title=title))
    return chosen


def _diagnose(run: Run, matcher: Matcher) -> Report:
    context = Context(run, matcher)
    candidates: tuple[Candidate, ...] = ()
    for analyzer in ANALYZERS:
        candidates += tuple(analyzer(context, candidates))
    return build_report(rank(candidates), context)
