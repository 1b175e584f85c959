"""Follows one source's metric lines: gives each its epoch and step, and adds each value to its series."""

import math
from collections.abc import Sequence

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import Line, Writer
from firstfault_engine.model.series import MetricSeries, Role
from firstfault_engine.readers.metrics.parsing import Bar, Reading, epoch_of
from firstfault_engine.readers.metrics.tables import Header, read_row

MAX_SERIES = 20_000  # for one source
MAX_PARTS = 12  # terms of the loss, for one writer
DETAILED_SERIES = 24  # the others are judged alike, but hold too few points for a plot
DETAILED_POINTS = 600
BRIEF_POINTS = 8

_TRAINING_TITLE = lazy_pattern(r"(?i)(?:train(?:ing)?\W*)?(?:(?:epoch|ep)\W*\d{1,6}\b.*|steps?|iter\w*|train\w*|)")


class _WriterState:
    """What the earlier lines of one writer say about its next."""

    heading: int | None = None  # the epoch that was last announced
    header: Header | None = None
    bar: Bar | None = None
    total: str | None = None  # of the bar that counts training steps
    step: int | None = None
    first_epoch: int = 1
    has_loss: bool = False
    has_own_steps: bool = False  # the metric lines show steps, so a bar without a loss counts something else

    def step_of(self, bar: Bar, has_loss: bool) -> int | None:
        """Returns the bar's count if it counts training steps."""
        is_titled = not has_loss and not self.has_own_steps and _TRAINING_TITLE.fullmatch(bar.title[:80])
        if not bar.counts_steps or not bar.done.isdigit() or not (has_loss or is_titled):
            return None
        is_free = self.total is None or (not self.has_loss and str(self.step) == self.total)
        if bar.total != self.total and not (is_free or has_loss or bar.title):
            return None  # an evaluation's bar, inside or after the training's
        self.total, self.step = bar.total, int(bar.done)
        return self.step

    def global_step(self, epoch: int) -> int | None:
        """Returns the steps of this epoch's bar and of all the epochs before it."""
        if self.step is None or not self.total or not self.total.isdigit():
            return None
        self.first_epoch = min(epoch, self.first_epoch)
        return self.step + (epoch - self.first_epoch) * int(self.total)

    def step_of_loss(self) -> int | None:
        """Returns the step of a training loss that shows none: the bar drawn just before it is the training's own."""
        bar = self.bar
        if bar and not bar.title and bar.done.isdigit() and bar.counts_steps and bar.done != bar.total:
            self.total, self.step = bar.total, int(bar.done)
        self.has_loss = True
        return self.step


class Recorder:
    def __init__(self, detailed: bool) -> None:
        self.detailed = detailed
        self.series: dict[tuple[Writer, str], MetricSeries] = {}
        self.overflowed = False
        self._states: dict[Writer, _WriterState] = {}
        self._parts: dict[Writer, int] = {}

    def record(self, line: Line, reading: Reading) -> bool:
        """Marks the line. Returns False for a bar that is only drawn again, as tqdm does while a failed job exits."""
        writer = line.writer
        state = self._states.get(writer) or _WriterState()
        if len(self._states) < MAX_SERIES:
            self._states[writer] = state
        if reading.cells and reading.is_heading:
            state.header = Header(line, reading.cells)
            return True
        if reading.is_heading or reading.epoch not in (None, state.heading):
            state.heading = reading.epoch if reading.is_heading else None
        row = read_row(reading.cells, state.header, line.text) if reading.cells else None
        if row:
            line.step, line.epoch, line.progress, values = row.step, row.epoch, True, row.values
        else:
            line.step, line.progress, values = reading.step, reading.progress, [each[:3] for each in reading.values]
            line.epoch = state.heading if reading.epoch is None else reading.epoch
        is_redraw = False
        if bar := reading.bar:
            is_redraw, state.bar = bar == state.bar, bar
            line.progress = not is_redraw
            step = state.step_of(bar, bool(row) or any(role == "loss" for _, role, _ in values))
            if line.step is None and step is not None:
                line.step = step
                if line.epoch is not None and (reading.epoch is None or epoch_of(bar.title) is not None):
                    line.global_step = state.global_step(line.epoch)
        elif line.step is not None:
            state.has_own_steps |= any(role not in ("lr", "memory") for _, role, _ in values)
        elif line.text.lstrip().startswith("{"):
            line.step = state.step_of_loss() if any(name == "loss" for name, _, _ in values) else state.step
        self.add(line, values, state.header.line if row and state.header else None)
        return not is_redraw

    def add(self, line: Line, values: Sequence[tuple[str, Role, float | None]], header: Line | None = None) -> None:
        """Adds the values of one line, row or record to their series. None stands for one that was left out."""
        writer = line.writer
        for name, role, number in values:
            series = self.series.get((writer, name))
            if number is not None:
                if series := series or self._open(name, role, writer, header):
                    series.add(number, line)
            elif series and (role == "eval" or not _has_evaluation(values)):
                series.add_null(line)

    def _open(self, name: str, role: Role, writer: Writer, header: Line | None) -> MetricSeries | None:
        if len(self.series) >= MAX_SERIES:
            self.overflowed = True
            return None
        if role == "part":
            self._parts[writer] = self._parts.get(writer, 0) + 1
            if self._parts[writer] > MAX_PARTS:
                return None
        is_detailed = self.detailed and len(self.series) < DETAILED_SERIES
        series = MetricSeries(name, role, writer, DETAILED_POINTS if is_detailed else BRIEF_POINTS, header)
        self.series[writer, name] = series
        return series


def _has_evaluation(values: Sequence[tuple[str, Role, float | None]]) -> bool:
    """An evaluation's row has no training loss, and lacks nothing."""
    return any(role == "eval" and number is not None and math.isfinite(number) for _, role, number in values)
