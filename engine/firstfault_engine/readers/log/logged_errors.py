"""Reads the lines that call themselves errors, whether or not the catalogue knows their words."""

from firstfault_engine.excerpts import MAX_HEADLINE, start_of
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.run import Run
from firstfault_engine.readers.text.severity import is_footer, is_source_code, is_warning, says_handled
from firstfault_engine.readers.tracebacks.last_words import last_words

_ERROR_MESSAGE = lazy_pattern(r"(?:^|[\s\[|])(?:ERROR|FATAL|CRITICAL|[Ee]rror(?=:)|[Ff]atal(?=:))\b[\]:| -]+(\S.{8,})")
# A sentence that tells of trouble may be about anything, so it counts only as the last words of its file.
_TROUBLE = lazy_pattern(
    r"^(?:[^a-z]{0,60}[\]:|-] |\W{0,8})((?:Error (?:in|while|when|\w+ing)|Failed to|Unable to|Could not|Cannot"
    r"|An? (?:\w+ )?(?:error|exception) occurred|Aborting|[\w .-]{1,40} killed by)\b.{4,})"
)
# Where nothing shows that a job ever ran, last words need only name trouble.
_ANY_TROUBLE = lazy_pattern(
    r"(?i)(?=.*(?<![\w/.-])(?:[a-z]{0,40}error|exception|fail(?:ed|s|ure)|crash(?:e[ds])?|out of memory|oom|mismatch"
    r"|not (?:found|supported|installed|implemented|defined|exist|match|compatible)"
    r"|not (?:allowed|a valid|in the)|does(?: not|n.?t)|out of (?:range|bounds)|exceed(?:s|ed)|should be|requires"
    r"|no such|cannot|can.t|could(?: not|n.t)|unable to|invalid|illegal|unsupported|incompatible|corrupt(?:ed)?"
    r"|denied|refused|timed out|must (?:be|have|match)|expected .{1,80} (?:got|found)|missing)"
    r"(?![\w/=-]|\.\w|\W{1,3}\d))\s*(.+)"
)
_DENIAL = lazy_pattern(
    r"(?i)\b(?:no|0|zero|without|not) (?:\w+ )?"
    r"(?:error|exception|fail|overflow|invalid|corrupt|mismatch|missing|nans?\b|infs?\b|non-?finite)"
)
# A measure of a model's error, a table's heading or a setting is no message.
_NO_MESSAGE = lazy_pattern(r"[-+\[(]?\.?\d[\d.,e%+-]*(?:[\s,;)\]]|$)|tensor\(|(?i:none|false|true|nan)\b")


def read_logged_errors(run: Run) -> None:
    log = run.log
    last = set(last_words(log))
    if not run.inputs.is_growing:
        run.last_words = sorted((line for line in last if not line.progress), key=log.position)
    for line in sorted(last.union(log.mentioning("error", "fatal", "critical")), key=log.position):
        start = line.text[: 2 * MAX_HEADLINE]
        found = _ERROR_MESSAGE.search(start) or (_TROUBLE.search(start) if line in last else None)
        if not found and line in last and not run.timelines.has_progress and not _DENIAL.search(start):
            found = _ANY_TROUBLE.match(start)
        if line in last and start.lstrip().startswith(("assert ", "raise ")):  # all that is left of a traceback
            run.logged_errors.append(
                Event("message", line, "logged-error", Severity.ERROR, {"headline": start.strip()})
            )
        if not found or _NO_MESSAGE.match(found[1]) or line.progress or line in run.ranks.launcher_lines:
            continue
        if not (is_warning(line.text) or is_source_code(line.text) or is_footer(line.text.strip()[:8])):
            severity = Severity.WARNING if says_handled(line.text) else Severity.ERROR
            facts, rank = {"headline": start_of(found[1], MAX_HEADLINE)}, run.ranks.rank_of(line)
            run.logged_errors.append(Event("message", line, "logged-error", severity, facts, rank=rank))
