"""Tells whether logs with no error show enough for an all-clear. Those of a job that hangs as it starts do not."""

from collections import Counter

from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.loops import find_loops
from firstfault_engine.diagnosis.progress import has_finished
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line, template_of
from firstfault_engine.model.run import Run

START_UP_LINES = 100  # of one process. With more, it may be a build or a script whose output is its work.
ROUNDS_OF_A_LOOP = 5

# "Results saved to" is an end, and "Finished loading" only that of a start-up.
_END = lazy_pattern(
    r"(?i)(?!.*(?:load|\binit|set.?up|config|\bstart|\bwill\b|\bnot\b|n't\b))"
    r".*\b(?:finished|completed?|done|wrote|(?:saved|written) (?:to|in|at|as))\b"
)


def stop_before_work(context: Context) -> Line | None:
    """Returns the last line of logs that show neither work nor an end."""
    run, inputs = context.run, context.run.inputs
    is_known_otherwise = inputs.is_growing or run.exit_code is not None or run.has_exited_cleanly or inputs.dumps
    if is_known_otherwise or not inputs.has_log or context.warnings or has_finished(context) or _shows_work(run):
        return None
    last = [*run.last_words, *run.timelines.last_progress.values()]
    if any(_END.match(line.text[:300]) for line in run.last_words):
        return None
    # Standard error is where a failure would be, and not where the work is.
    return next((line for line in last if not line.source.endswith((".err", "stderr", "stderr.log"))), None)


def _shows_work(run: Run) -> bool:
    if run.inputs.series or any(line.step != 0 for line in run.timelines.last_progress.values()):
        return True
    if run.ranks.world_size > 1:  # ranks print much as they start, and alike
        return False
    lines = run.log.lines
    return (
        any(line.number > START_UP_LINES for line in lines)
        or any(count >= ROUNDS_OF_A_LOOP for count in Counter(template_of(line.text) for line in lines).values())
        or any(start < 0 for loops in find_loops(run).values() for start, _ in loops)
    )
