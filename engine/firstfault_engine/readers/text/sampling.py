"""Chooses the metric lines of a large log that are read: enough for a plot, and all that show a fault."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice

from firstfault_engine.model.series import RECENT
from firstfault_engine.readers.text.block import Block
from firstfault_engine.readers.text.budget import Allowance
from firstfault_engine.readers.text.line_classifier import Kind, find_writer
from firstfault_engine.readers.text.metric_scan import find_anomalies

MAX_LABELS = 8
MAX_AROUND_TURN = 2000  # lines on either side of a metric's turn for the worse
LARGE_BLOCK_BYTES = 1_000_000


class MetricSampler:
    """Samples the blocks of one source, more thinly the longer it gets."""

    def __init__(self, allowance: Allowance, may_mix_writers: bool) -> None:
        self._allowance, self._may_mix_writers = allowance, may_mix_writers
        self._seen = 0
        self._has_nan = False
        self._writers: set[bytes] = set()  # of routine lines, in the last block
        self._bad_rows: set[bytes] = set()  # the templates of table rows with NaN or Inf, in the last block

    def add_samples(
        self,
        chosen: set[int],
        block: Block,
        kinds: dict[bytes, Kind],
        last: dict[bytes, int],
        usual: Callable[[str], float | None],
    ) -> None:
        """Adds indices of lines to `chosen`. `last` has the last line of each template."""
        routine = {template for template, kind in kinds.items() if kind.routine}
        headings = {template for template, kind in kinds.items() if kind.is_heading}
        size = block.size
        self._seen += size
        self._has_nan |= any(kinds[template].not_finite for template in routine)
        if self._seen <= self._allowance.measured or not (routine or headings):
            chosen.update(block.indices(routine | headings, 0, size))
            return
        chosen.update(last[template] for template in routine | headings)
        chosen.update(self._last_of_each_writer(block, {each for each in routine if kinds[each].has_writer}))
        writers = max(len(self._writers), 1)
        # An odd stride does not keep landing on the same writer, or on the bar between two metric lines.
        stride = (6 * self._seen // self._allowance.measured) | 1
        chosen.update(index for index in range(0, size, stride) if block.template(index) in routine)
        if len(block.text) <= LARGE_BLOCK_BYTES:
            # How often the latest values are NaN shows only in an unbroken run of them, as samples favour NaN.
            ending = min(3 * RECENT * writers, MAX_AROUND_TURN) if self._has_nan else self._allowance.routine_repeats
            chosen.update(block.indices(routine, size - ending, size))
        for index, is_turn in (*_anomalies(block, kinds, usual), *self._turns_of_tables(block, kinds, last)):
            reach = min(self._allowance.routine_repeats * writers, MAX_AROUND_TURN) if is_turn else 0
            chosen.update(block.indices(routine, index - reach, index + reach + 1))
        if stepped := {template for template in routine if kinds[template].has_step}:
            for index in [index for index in chosen if not kinds[block.template(index)].has_step]:
                chosen.update(list(block.indices(stepped, index - 7, index))[-1:])  # the bar that holds its step
        # A heading gives its epoch or its columns to the lines after it, and each writer prints its own.
        places = list(block.indices(headings, 0, size))
        for end in {bisect_left(places, index) for index in (*chosen, size)}:
            chosen.update(places[max(end - writers * len(headings), 0) : end])

    def _last_of_each_writer(self, block: Block, templates: set[bytes]) -> list[int]:
        """Returns each writer's last routine line, which shows how far its rank came."""
        if not templates or not self._may_mix_writers:
            return []
        last: dict[bytes, int] = {}
        awaited, since_new = set(self._writers), 0
        for index, line in block.find_backwards(templates):
            writer, _ = find_writer(line)
            since_new += 1
            if writer not in last:
                last[writer], since_new = index, 0
                awaited.discard(writer)
            elif self._writers and not awaited and since_new > len(last) + 8:
                break
        self._writers = set(last)
        return list(last.values())

    def _turns_of_tables(
        self, block: Block, kinds: dict[bytes, Kind], last: dict[bytes, int]
    ) -> list[tuple[int, bool]]:
        """Returns the rows where NaN or Inf begins. No label leads to it, but it changes the row's template."""
        rows = {template for template, kind in kinds.items() if kind.is_row}
        bad = {template for template in rows if kinds[template].not_finite}
        starts = [({template}, 0) for template in sorted(bad - self._bad_rows)[:MAX_LABELS]]
        starts += [(bad, max(last[template] for template in rows - bad))] if rows - bad else []
        self._bad_rows = bad
        return [(index, True) for each, start in starts for index in islice(block.indices(each, start, block.size), 1)]


def _anomalies(
    block: Block, kinds: dict[bytes, Kind], usual: Callable[[str], float | None]
) -> Iterator[tuple[int, bool]]:
    """Yields the lines with a spike, a zero, NaN or Inf, each with whether its metric may turn bad for good there."""
    labels = {label for kind in kinds.values() for label in kind.labels}
    for _, label, name in sorted(labels)[:MAX_LABELS]:
        for offset, is_turn in find_anomalies(block, label, usual(name)):
            yield block.index_at(offset), is_turn
