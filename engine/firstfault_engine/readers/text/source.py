"""Reads one file or stream, a block at a time."""

import math
from collections import deque
from operator import attrgetter
from statistics import median

from firstfault_engine.model.lines import Line, Writer
from firstfault_engine.model.series import RECENT, MetricSeries
from firstfault_engine.privacy.secrets import Secrets
from firstfault_engine.readers.metrics.parsing import read_metrics
from firstfault_engine.readers.metrics.recorder import MAX_SERIES, Recorder
from firstfault_engine.readers.text.block import MAX_LINE_BYTES, Block
from firstfault_engine.readers.text.budget import Allowance, Budget
from firstfault_engine.readers.text.cleaning import MAX_LINE_CHARS, decode, is_lost
from firstfault_engine.readers.text.learned_prefixes import HEADER
from firstfault_engine.readers.text.line_classifier import LineClassifier
from firstfault_engine.readers.text.own_reports import OwnReports
from firstfault_engine.readers.text.prefilter import MAX_REPEATS, Choice, Prefilter
from firstfault_engine.readers.text.sampling import LARGE_BLOCK_BYTES
from firstfault_engine.readers.text.splitting import Splitter

SAMPLE_BYTES = 400  # of each line, to learn its prefixes from

_ENDING_BYTES = 128 * 1024
_LAST_LINES = 3


class SourceReader:
    """Keeps the lines that the prefilter chooses, and records their metrics."""

    def __init__(
        self, name: str, kinds: LineClassifier, budget: Budget, allowance: Allowance, secrets: Secrets
    ) -> None:
        self.name = name
        self.alarms = 0  # alarming lines kept so far
        self.steps = 0  # lines read so far that show training going on
        self.last_step: int | None = None
        self.has_lost_alarms = False  # for lack of memory
        self._budget = budget
        self._splitter = Splitter(name, secrets)
        self._own_reports = OwnReports()
        self._prefilter = Prefilter(kinds, self._splitter, allowance, budget)
        self._recorder = Recorder(detailed=allowance.measured >= 200)
        self._pending = b""  # fed and not yet read, such as a line whose end has not come
        self._number = 1
        self._position = 0
        self._kept: list[Line] = []
        self._tail: deque[tuple[bytes, int, int]] = deque(maxlen=allowance.tail)
        self._saves: deque[tuple[bytes, int, int]] = deque(maxlen=allowance.plain)
        self._last_progress: dict[Writer, Line] = {}
        self._last_stepped: dict[Writer, Line] = {}
        self._newest_progress: Line | None = None
        self._is_interrupted = False  # something was kept since the newest progress line
        self._has_long_lines = False
        self._last_bytes = b""

    def feed(self, data: bytes, is_live: bool = True) -> None:
        """Takes UTF-8 text, cut anywhere. Unless the source is live, some of it may wait for `flush`."""
        data = self._pending + data
        end = _end_of_lines(data, len(data))
        if len(data) - end > MAX_LINE_BYTES:
            self._has_long_lines = True
            data, end = data + b"\r", len(data) + 1
        elif not is_live and end > LARGE_BLOCK_BYTES:
            end = _end_of_lines(data, end - _ENDING_BYTES)  # the last block is then a small one, and is read closely
        last_start = data.rfind(b"\n", max(end - SAMPLE_BYTES, 0), max(end - 1, 0)) + 1
        if end - last_start < SAMPLE_BYTES and HEADER.encode() in data[last_start:end]:
            end = last_start  # only its first frame shows what its prefix is
        self._pending = data[end:]
        if end:
            self._read_block(data, end)

    def flush(self) -> bool:
        """Reads what is pending, and returns whether there was any."""
        pending, self._pending = self._pending, b""
        if pending:
            self._read_block(pending + b"\r", len(pending) + 1)
        return bool(pending)

    def restart(self) -> None:
        self.flush()
        self._number = 1

    @property
    def series(self) -> list[MetricSeries]:
        return list(self._recorder.series.values())

    def lines(self) -> list[Line]:
        """Returns the lines worth keeping of all that was fed so far."""
        lines = [*self._kept, *self._last_progress.values(), *self._last_stepped.values()]
        positions = {line.position for line in lines}
        for position, held in {held[2]: held for held in (*self._saves, *self._tail)}.items():
            lines += () if position in positions else self._splitter.split(*held)
        lines += (line for series in self.series for line in series.onset_lines())
        return sorted({id(line): line for line in lines}.values(), key=attrgetter("position"))

    @property
    def has_lost_ending(self) -> bool:
        """Whether one of its last lines, where an error would stand, cannot be decoded."""
        return any(map(is_lost, self._last_bytes.strip().splitlines()[-_LAST_LINES:]))

    def notes(self) -> list[str]:
        notes = []
        if self._has_long_lines:
            notes.append(f"Lines longer than {MAX_LINE_BYTES // 1024} KB were read in pieces")
        if self._prefilter.has_thinned_alarms:
            notes.append(f"Of messages repeated more than {MAX_REPEATS} times, only the first and last ones were read")
        if self._recorder.overflowed:
            notes.append(f"Only the first {MAX_SERIES:,} metrics of all ranks together were followed")
        return notes

    def _read_block(self, text: bytes, end: int) -> None:
        block = self._own_reports.block_without(text, end, self._number)
        choice = self._prefilter.choose(block, self._usual)
        self._take(choice, block)
        self.alarms += choice.alarms
        self.has_lost_alarms |= choice.lacks_room or (choice.alarms > 0 and self._budget.is_full)
        self._has_long_lines |= block.has_long_line
        self._number = block.next_number
        self._last_bytes = (self._last_bytes + text[max(end - SAMPLE_BYTES, 0) : end])[-SAMPLE_BYTES:]
        self._position += block.size

    def _take(self, choice: Choice, block: Block) -> None:
        split, budget = self._splitter.split, self._budget
        if choice.context_start is not None and not budget.is_crowded:
            while self._tail and self._tail[-1][2] >= self._position + choice.context_start:
                for line in split(*self._tail.pop()):
                    self._keep(line)
        chosen = {index: block.line(index) for index in sorted(choice.keep | choice.context | choice.measure)}
        self._splitter.learn(decode(b"\n".join([raw[:SAMPLE_BYTES] for raw in chosen.values()])))
        kept = set()
        for index, raw in chosen.items():
            is_kept = not budget.is_full if index in choice.keep else index in choice.context and not budget.is_crowded
            if is_kept:
                kept.add(index)
            if is_kept or index in choice.measure:
                for line in split(raw, block.number(index), self._position + index):
                    self._take_line(line, is_kept)
        for indices, ring, length in ((choice.tail, self._tail, MAX_LINE_CHARS), (choice.saves, self._saves, 1000)):
            for index in indices:
                if index not in kept:
                    ring.append((block.line(index)[:length], block.number(index), self._position + index))

    def _take_line(self, line: Line, is_kept: bool) -> None:
        reading = read_metrics(line.text)
        if reading and not self._recorder.record(line, reading):
            return
        if not line.progress:
            if is_kept:
                # The steps on either side of a message say when it came, and whether the job went on.
                if self._newest_progress and not self._is_interrupted:
                    self._keep(self._newest_progress)
                self._is_interrupted = True
                self._keep(line)
            return
        self.steps += line.step is not None or bool(reading and (reading.values or reading.cells))
        if is_kept or self._is_interrupted:
            self._keep(line)
        self._newest_progress, self._is_interrupted = line, False
        writer = line.writer
        if len(self._last_progress) < MAX_SERIES or writer in self._last_progress:
            self._last_progress[writer] = line
            if line.step is not None:
                self._last_stepped[writer], self.last_step = line, line.step

    def _keep(self, line: Line) -> None:
        if not self._budget.is_full:
            self._budget.spend(line)
            self._kept.append(line)

    def _usual(self, name: str) -> float | None:
        """Returns the top of a metric's recent range, or the zero, NaN or Inf that it is stuck at."""
        for series in self._recorder.series.values():
            if series.name == name:
                values = [point.value for point in series.points[-RECENT:] if 0 < point.value < math.inf]
                if series.not_finite or series.zero or not values:
                    return series.last.value
                return min(max(values), 3 * median(values))
        return None


def _end_of_lines(data: bytes, limit: int) -> int:
    """Returns where the last whole line before `limit` ends. A carriage return just there may be half of a CRLF."""
    newline = data.rfind(b"\n", 0, limit)
    return max(newline, data.rfind(b"\r", newline + 1, limit - 1)) + 1
