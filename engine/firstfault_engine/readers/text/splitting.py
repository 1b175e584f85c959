"""Turns one raw line into Lines: decoded, without prefixes, masked, and apart where writes were glued together."""

import re

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line
from firstfault_engine.privacy.secrets import Secrets
from firstfault_engine.privacy.wrapped_values import WrappedValues
from firstfault_engine.readers.text.cleaning import decode, first_piece_end, tidy, unfolded
from firstfault_engine.readers.text.json_records import Record, read_record
from firstfault_engine.readers.text.learned_prefixes import LearnedPrefixes
from firstfault_engine.readers.text.prefixes import Labels, read_header, read_prefixes, read_time

_ATTEMPT_FOLDER = lazy_pattern(r"attempt_(\d{1,6})[/\\](\d{1,4})[/\\][^/\\]+$")
_RANK_IN_NAME = lazy_pattern(r"(?i)(?<![a-z])(local[_-]?|node[_-]?|lora[_-]?)?rank[_.-]?(\d{1,7})(?![\da-z])")
_SUBMITIT_TASK = lazy_pattern(r"\d{1,12}(?:_\d{1,9})?_(\d{1,7})_log\.(?:out|err)")
_RANK_FOLDER = lazy_pattern(r"(?i)(local[_-]?)?rank[_.-]?(\d{1,7})")


class Splitter:
    """Splits the lines of one source, with what its name and its earlier lines say about the writer."""

    def __init__(self, source: str, secrets: Secrets | None = None) -> None:
        self.source, self.secrets = source, secrets or Secrets()
        self.rank: int | None = None
        self.local_rank: int | None = None
        self.attempt: int | None = None
        self.labels, self.learned = Labels(), LearnedPrefixes()
        self._previous: Line | None = None
        self._wrapped = WrappedValues()
        *folders, name = re.split(r"[/\\]", self.source)
        if elastic := _ATTEMPT_FOLDER.search(self.source):
            self.attempt, self.local_rank = int(elastic[1]), int(elastic[2])
        elif task := _SUBMITIT_TASK.fullmatch(name):
            self.rank = int(task[1])
        elif named := _RANK_IN_NAME.search(name) or (_RANK_FOLDER.fullmatch(folders[-1]) if folders else None):
            if not named[1]:
                self.rank = int(named[2])
            elif named[1].lower().startswith("local"):
                self.local_rank = int(named[2])

    def learn(self, sample: str) -> None:
        """Finds out from some of its lines what this source has before and around the program's own text."""
        self.labels.learn(sample)
        self.learned.learn(sample, self.labels)

    def split(self, raw: bytes, number: int, position: int) -> list[Line]:
        text = decode(raw)
        lines: list[Line] = []
        if text.startswith(('{"', '[{"stream_name"', ',{"stream_name"')) and (record := read_record(text)):
            for part in re.split(r"[\r\n]", record.text):
                self._previous = None
                self._split_text(tidy(part), number, position, lines, record)
        else:
            for part in unfolded(self.learned.unescaped(text)):
                self._split_text(tidy(part), number, position, lines, None)
        return lines

    def _split_text(self, text: str, number: int, position: int, lines: list[Line], record: Record | None) -> None:
        start = 0
        while start < len(text):
            line = Line(self.source, number, "", "", self.rank, self.local_rank, None, None, None, None, self.attempt)
            line.position = position
            if record:
                _describe(line, record)
            body = read_prefixes(line, text, start, self.labels)
            prefix = text[start:body]
            if self.learned.patterns and not start and (end_of_learned := self.learned.end(text, body)) > body:
                line.text = text[body:end_of_learned]
                read_header(line)
                body = read_prefixes(line, text, end_of_learned, self.labels)
                prefix = self.secrets.mask(text[:body])
            self._inherit(line)
            end = first_piece_end(text, body)
            content = text[body:end].rstrip()
            if content:
                # A sample of a template has no number, and is no part of the text.
                line.text = self.secrets.mask_line(content, self._wrapped if number else WrappedValues(), position)
                line.raw = prefix + line.text
                read_header(line)
                lines.append(line)
            start = end

    def _inherit(self, line: Line) -> None:
        """Copies the writer from the earlier pieces of a physical line, which a launcher labels only once."""
        previous = self._previous
        if previous and previous.number == line.number:
            line.task = previous.task if line.task is None else line.task
            line.local_rank = previous.local_rank if line.local_rank is None and line.rank is None else line.local_rank
            line.host = line.host or previous.host
        self._previous = line


def _describe(line: Line, record: Record) -> None:
    line.rank = line.rank if record.rank is None else record.rank
    line.local_rank = line.local_rank if record.local_rank is None else record.local_rank
    line.host = tidy(record.host[:255]) if record.host else None
    if record.time:
        read_time(line, record.time)
