"""Learns and undoes what a program that passes a job's output on did to each line: a prefix, CSV quotes, HTML escapes.

There are too many such programs to list. A traceback has a known form, so it shows what was done to it.
"""

import re
from itertools import islice

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line
from firstfault_engine.readers.metrics.parsing import read_metrics
from firstfault_engine.readers.text.cleaning import tidy
from firstfault_engine.readers.text.prefixes import Labels, read_prefixes
from firstfault_engine.readers.text.severity import is_error, is_warning

HEADER = "Traceback (most recent call last):"
MAX_PREFIXES = 8
MAX_TRACEBACKS = 16  # looked at in one block, the last ones
FRAME_REACH = 8  # lines from a header to its first frame, where ranks print at once
NEIGHBOURS = 200  # lines on either side of a header that say whose prefix it is

_FRAME = lazy_pattern(r' *File "[^"]+", line \d')
_TOP_LEVEL = lazy_pattern(r", in (?:<module>|_run_module_as_main)")
_TORCHS_OWN_HEADER = lazy_pattern(r"[WI]\d{4} ")  # torch passes on nobody's output, so it means its levels
_CSV_FRAME = lazy_pattern(r'File ""[^"]+"", line \d')
_HTML_FRAME = lazy_pattern(r"File(?: |&nbsp;)&(?:quot|#34|#x22);|, in &lt;module&gt;")
_TAG = lazy_pattern(r"</?(?:br|pre|code|div|span|p)\b[^<>]{0,200}>")
_QUOTED_CELL = lazy_pattern(r'"([^"]*(?:""[^"]*)*)')
_OPENS_CELL = lazy_pattern(r'[^"]*,"[^"]')
_INNER_PREFIX = lazy_pattern(r"\[(?:rank|default)\d+\]:|\(\w{0,80} ?pid=")
_VARYING = lazy_pattern(r"( *)(?:\b((?=[a-f]{0,63}\d)(?=\d{0,63}[a-f])[0-9a-f]{6,64})\b|\d+)")
_SAYS_WHO_OR_WHEN = lazy_pattern(r"(?i)rank|worker ?\d|gpu ?\d|\[r\d|step|epoch|iter|^[a-z][\w.-]*: $")


class LearnedPrefixes:
    """The prefixes and escapes that the tracebacks of one source have shown."""

    def __init__(self) -> None:
        self.patterns: list[re.Pattern[str]] = []
        self.is_html = False
        self.before_cell: re.Pattern[str] | None = None  # the columns of a CSV file that come before the job's output

    def learn(self, sample: str, labels: Labels) -> None:
        if HEADER not in sample:
            return
        rows = sample.split("\n")
        headers = (index for index in reversed(range(len(rows))) if HEADER in rows[index])
        for index in islice(headers, MAX_TRACEBACKS):
            if not rows[index].startswith(("{", "[{", ",{")):  # JSON records are unpacked before any prefix is cut
                self._learn_from(rows, index, labels)

    def unescaped(self, text: str) -> str:
        """Returns the line without the CSV quotes and HTML escapes that its source is known to have."""
        if self.before_cell:
            if columns := self.before_cell.match(text):
                text = columns[0] + _first_cell(text[columns.end() :])
            elif not _OPENS_CELL.match(text):  # it goes on with a cell of several lines
                text = _first_cell('"' + text)
        if not self.is_html:
            return text
        import html  # its table of entities is large

        return html.unescape(_TAG.sub("", text))

    def end(self, text: str, start: int) -> int:
        """Returns where the prefix at `start` ends, or `start` if the line has none."""
        return max((found.end() for pattern in self.patterns if (found := pattern.match(text, start))), default=start)

    def _learn_from(self, rows: list[str], index: int, labels: Labels) -> None:
        def own_text(row: str) -> str:
            text = tidy(self.unescaped(row))
            return text[read_prefixes(Line("", 0, "", ""), text, 0, labels) :]

        following = rows[index + 1 : index + 1 + FRAME_REACH]
        self.is_html |= any(map(_HTML_FRAME.search, following))
        columns = rows[index].partition(HEADER)[0].rpartition(",")[0]
        if columns and not self.before_cell and any(map(_CSV_FRAME.search, following)):
            self.before_cell = _pattern_like(columns + ",")
            self.patterns.append(self.before_cell)
        prefix = _INNER_PREFIX.split(own_text(rows[index]).partition(HEADER)[0])[0]
        if len(self.patterns) >= MAX_PREFIXES or not any(map(str.isalnum, prefix)):
            return
        pattern = _pattern_like(prefix)
        bodies = (text[found.end() :] for text in map(own_text, following) if (found := pattern.match(text)))
        frame = next((text for text in bodies if _FRAME.match(own_text(text))), None)
        if frame is None or pattern in self.patterns:
            return
        if is_warning(prefix) or is_error(prefix):
            before = [own_text(row) for row in rows[max(index - NEIGHBOURS, 0) : index]]
            after = [own_text(row) for row in rows[index : index + NEIGHBOURS]]
            may_end_job = is_warning(prefix) and _TOP_LEVEL.search(frame) and not _TORCHS_OWN_HEADER.match(prefix)
            if _passes_metrics_on(pattern, before + after) or (may_end_job and _is_the_end(pattern, before, after)):
                self.patterns.append(pattern)
        elif not _SAYS_WHO_OR_WHEN.search(prefix):
            self.patterns.append(pattern)


def _first_cell(row: str) -> str:
    quoted = _QUOTED_CELL.match(row)
    return quoted[1].replace('""', '"') if quoted else row.partition(",")[0]


def _passes_metrics_on(prefix: re.Pattern[str], rows: list[str]) -> bool:
    """Whether metrics have this prefix too, so that its level says nothing about a traceback."""
    return any(read_metrics(row[found.end() :]) for row in rows if (found := prefix.match(row)))


def _is_the_end(prefix: re.Pattern[str], before: list[str], after: list[str]) -> bool:
    """Whether the job ends here: another logger goes on to report an error, or there is no other logger."""
    if others := [row for row in after if row and not prefix.match(row)]:
        return any(map(is_error, others)) and not any(map(read_metrics, others))
    return not any(map(read_metrics, before))


def _pattern_like(prefix: str) -> re.Pattern[str]:
    """Returns a pattern for the prefix with any numbers in it, and without its last blanks on an empty line."""
    words = prefix.rstrip()
    parts, done = [], 0
    for found in _VARYING.finditer(words):
        padding = " {0,12}" if found.start() == 0 else " {1,12}" if found[1] else ""
        parts += [re.escape(words[done : found.start()]), padding, "[0-9a-f]{6,64}" if found[2] else r"\d{1,24}"]
        done = found.end()
    return re.compile(f"{''.join(parts)}{re.escape(words[done:])}(?:{prefix[len(words) :]}|$)")
