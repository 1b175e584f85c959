"""Tells whether logs with no error show enough for an all-clear. Those of a job that hangs as it starts do not."""

from collections import Counter

from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.loops import find_loops
from firstfault_engine.diagnosis.progress import has_finished
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line, template_of
from firstfault_engine.model.run import Run
from firstfault_engine.model.timeline import words_of

START_UP_LINES = 100  # of one process. With more, it may be a build or a script whose output is its work.
LINES_OF_A_MODEL = 1000  # as it is printed. More indented lines are a tool's output, as under `pip -v`.
ROUNDS_OF_A_LOOP = 5

# "Results saved to" is an end. "Finished loading" is only that of a start-up, and "until they are done" none at all.
_NO_END = lazy_pattern(
    r"(?i)(?<![\w/.-])(?:load|init|set.?up|config|start|wait|until|resum|namespace|will\b|not\b|are\b)(?!\w*[/.]\w)|n't\b"
)
_END = lazy_pattern(
    r"(?i)\b(?:finished|completed?|done|wrote|(?:saved|written|exported)\b.{0,60}? (?:to|in|at|as)|processed \d+"
    r"|\d passed|elapsed|took \d+)\b|^(?:OK|sys\s+\d+m[\d.]+s)$"
)
# A score or a speed. Settings have numbers too, so a number alone is none.
_RESULT = lazy_pattern(
    r"(?i)(?<![a-z])(?<!best.)(?:acc|accuracy|precision|recall|f1|(?:roc.)?auc|map|miou|dice|bleu|rouge[l12]?|[wc]er|psnr"
    r"|ssim|lpips|fid|r?mse|mae|score|avg|average|predict(?:ed|ion)|latency|throughput|speed|(?:inference|total) time)"
    r"(?!\w).{0,60}?\d(?:\.\d| ?%)|\d ?(?:fps|(?:img|images|samples|tokens?)/s)\b"
)
_SERVER = lazy_pattern(r"""(?i)HTTP/[\d.]+" 2\d\d\b|\b(?:running|listening|serving) (?:on|at) .{0,20}https?://""")


def stop_before_work(context: Context) -> Line | None:
    """Returns the last line of logs that show neither work nor an end."""
    run, inputs = context.run, context.run.inputs
    is_known_otherwise = inputs.is_growing or run.exit_code is not None or run.has_exited_cleanly or inputs.dumps
    if is_known_otherwise or not inputs.has_log or context.warnings or has_finished(context) or _shows_work(run):
        return None
    last = [*run.last_words, *run.timelines.last_progress.values()]
    if any(_is_an_end(line.text[:300]) for line in run.last_words):
        return None
    # Standard error is where a failure would be, and not where the work is.
    return next((line for line in last if not line.source.endswith((".err", "stderr", "stderr.log"))), None)


def _is_an_end(text: str) -> bool:
    return bool((_END.search(text) or _RESULT.search(text)) and not _NO_END.search(text))


def _shows_work(run: Run) -> bool:
    if run.inputs.series or any(line.step != 0 for line in run.timelines.last_progress.values()):
        return True
    # A model or a configuration is printed indented, and its lines are many and alike.
    lines = [line for line in run.log.lines if words_of(line.text) and not line.text[0].isspace()]
    if any(_SERVER.search(line.text[:300]) for line in lines):
        return True
    wordings = Counter((line.stream, template_of(line.text)) for line in lines)
    if run.ranks.world_size > 1:  # ranks print much as they start, and alike, so one of them must end in its loop
        last = (line for line in run.last_words if run.ranks.rank_of(line) is not None and "NCCL" not in line.text)
        return any(wordings[line.stream, template_of(line.text)] >= ROUNDS_OF_A_LOOP for line in last)
    passed_over = min(len(run.log.lines) - len(lines), LINES_OF_A_MODEL)
    return (
        any(line.number - passed_over > START_UP_LINES for line in lines)
        or max(wordings.values(), default=0) >= ROUNDS_OF_A_LOOP
        or any(start < 0 for loops in find_loops(run).values() for start, _ in loops)
    )
