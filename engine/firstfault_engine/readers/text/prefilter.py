"""Chooses the lines of a block that are worth decoding. Nothing here runs once for every line of a large log."""

from collections import Counter
from collections.abc import Callable

from firstfault_engine.privacy.wrapped_values import REACH
from firstfault_engine.readers.text.block import Block
from firstfault_engine.readers.text.budget import Allowance, Budget
from firstfault_engine.readers.text.cleaning import MAX_LINE_CHARS
from firstfault_engine.readers.text.line_classifier import MAX_TEMPLATES, Kind, LineClassifier, find_writer
from firstfault_engine.readers.text.sampling import MetricSampler
from firstfault_engine.readers.text.splitting import Splitter

CONTEXT = 100  # lines kept on either side of an alarming one
NEAR = 3  # of one that only has a word of trouble in it
STACK_LINES = 400
MAX_REPEATS = 200  # of one template in one source
WRITER_REPEATS = 3  # beyond those, of an alarming template by each writer
MAX_KNOWN_TEMPLATES = 2000  # that hold the same literals of the catalogue
ROUTINE_REPEATS = 2

_USUAL_LINE_BYTES = 400


class Choice:
    """Indices into the lines of a block."""

    def __init__(self) -> None:
        self.keep: set[int] = set()
        self.context: set[int] = set()  # kept while there is room
        self.measure: set[int] = set()  # read for their metrics
        self.tail: list[int] = []  # of use only if the log ends here, or if trouble follows
        self.saves: list[int] = []  # of which the last ones matter
        self.context_start: int | None = None  # below zero where it lies in the blocks before
        self.alarms = 0
        self.lacks_room = False  # an alarming line was left out for lack of memory


class Prefilter:
    """Counts the templates of one source, and chooses the first lines of each."""

    def __init__(self, kinds: LineClassifier, splitter: Splitter, allowance: Allowance, budget: Budget) -> None:
        self._kinds, self._splitter, self._allowance, self._budget = kinds, splitter, allowance, budget
        self._sampler = MetricSampler(allowance, splitter.rank is None and splitter.local_rank is None)
        self._repeats: Counter[int] = Counter()
        self._topics: Counter[int] = Counter()
        self._plain = 0
        self._context_due = 0
        self._last_opening = -REACH - 1  # of a secret, counted from the start of the next block
        self.has_thinned_alarms = False

    def choose(self, block: Block, usual: Callable[[str], float | None]) -> Choice:
        """`usual` gives the recent level of a metric by its name."""
        last = block.last_of_each_template()
        kinds = {each: self._kinds.of(each, block.line(index), self._splitter) for each, index in last.items()}
        choice = Choice()
        alarms = self._choose_new(choice, block, kinds)
        self._choose_context(choice, block, alarms, kinds)
        self._keep_secrets_whole(choice, block, {template for template, kind in kinds.items() if kind.opens_secret})
        self._sampler.add_samples(choice.measure, block, kinds, last, usual)
        return choice

    def _choose_new(self, choice: Choice, block: Block, kinds: dict[bytes, Kind]) -> list[tuple[int, int]]:
        """Takes the lines whose template has not come too often, and returns the alarming ones with their reach."""
        if len(self._repeats) > 4 * MAX_TEMPLATES:
            self._repeats = Counter(dict(self._repeats.most_common(MAX_TEMPLATES)))
        if len(self._topics) > MAX_TEMPLATES:
            self._topics = Counter(dict(self._topics.most_common(MAX_TEMPLATES // 4)))
        crowded = self._budget.is_crowded
        wanted = {template for template, kind in kinds.items() if self._is_wanted(hash(template), kind)}
        alarms = []
        # The templates and starts of lines whose writer has had its share. The start is long enough to name it.
        exhausted: set[tuple[bytes, bytes]] = set()
        width = 0
        for index, template, raw in block.find(wanted):
            if (template, raw[:width]) in exhausted:
                continue
            kind, key = kinds[template], hash(template)
            if kind.routine:
                choice.measure.add(index)
            if kind.opens_stack:
                # All ranks print the same frames, and a stack with some left out would look like the odd one.
                choice.keep.add(index)
                alarms.append((index, STACK_LINES))
                continue
            is_new = self._is_new(key, kind, raw)
            if not is_new and kind.alarming and kind.has_writer and not kind.routine and key in self._repeats:
                # A rank that alone did not time out is evidence, so the thousandth rank's timeout must be kept too.
                writer, end = find_writer(raw)
                self._repeats[own := hash((key, writer))] += 1
                is_new = self._repeats[own] <= WRITER_REPEATS
                if not is_new and not kind.saves:
                    width = max(width, end + 1)
                    exhausted.add((template, raw[:width]))
            if is_new and (not crowded or kind.known or (kind.needs_context and self._budget.is_first(key))):
                choice.keep.add(index)
                choice.alarms += kind.alarming
                if kind.alarming and not kind.routine:
                    alarms.append((index, CONTEXT if kind.needs_context else NEAR))
            elif kind.saves:
                choice.saves.append(index)
            elif kind.alarming and not kind.routine:
                choice.lacks_room |= is_new
                self.has_thinned_alarms |= kind.needs_context
            is_counted = key in self._repeats or kind.saves  # if not, its topic has had its share
            if not (is_counted and self._is_wanted(key, kind)):
                wanted.discard(template)
        return alarms

    def _is_new(self, key: int, kind: Kind, raw: bytes) -> bool:
        """Counts the line, and says whether few enough like it came before."""
        weight = 1 + len(raw) // _USUAL_LINE_BYTES
        if key not in self._repeats:
            # Warnings that each name another file are one warning, though no two have the same template.
            is_early = self._plain < self._allowance.plain
            if self._topics[kind.topic] >= (MAX_KNOWN_TEMPLATES if kind.known else MAX_REPEATS) and not is_early:
                return False
            self._topics[kind.topic] += weight
        self._repeats[key] = seen = self._repeats[key] + 1
        if kind.routine:
            self._plain += seen == 1
            return seen <= (self._allowance.routine_repeats if kind.alarming else ROUTINE_REPEATS)
        is_repeated = seen * weight > MAX_REPEATS and seen > 1
        if kind.alarming and is_repeated:
            return False
        self._plain += weight
        return not is_repeated and (kind.useful or self._plain <= self._allowance.plain)

    def _is_wanted(self, key: int, kind: Kind) -> bool:
        """Whether a further line of this template could be chosen."""
        if kind.opens_stack or kind.saves:
            return True
        if kind.routine:
            return self._repeats[key] < self._allowance.routine_repeats
        if kind.alarming:
            return kind.has_writer or self._repeats[key] <= MAX_REPEATS
        return self._repeats[key] < MAX_REPEATS and (kind.useful or self._plain < self._allowance.plain)

    def _keep_secrets_whole(self, choice: Choice, block: Block, openings: set[bytes]) -> None:
        """A line that may be a secret's value is masked only if it is read in order, from the line with its name."""
        opening, done = self._last_opening, 0
        if openings or opening >= -REACH:
            held_back = {*choice.tail, *choice.saves}
            for index in sorted(choice.keep | choice.context | held_back):
                opening = max(block.indices(openings, max(index - REACH, done), index + 1), default=opening)
                if index - opening <= REACH:
                    choice.measure.update(range(max(opening, done), index + 1))
                    choice.keep.update(held_back.intersection([index]))
                    done = index + 1
        self._last_opening = opening - block.size

    def _choose_context(
        self, choice: Choice, block: Block, alarms: list[tuple[int, int]], kinds: dict[bytes, Kind]
    ) -> None:
        """Takes the lines around the alarming ones, and those at the block's end."""
        routine = {template for template, kind in kinds.items() if kind.routine}
        others = kinds.keys() - routine
        short = {template for template in others if len(template) < MAX_LINE_CHARS}
        spans = sorted([(0, self._context_due), *((index - reach, index + reach + 1) for index, reach in alarms)])
        done = 0
        for start, end in spans:
            if end > done:
                choice.context.update(block.indices(short, max(start, done), end))
                done = end
        self._context_due = max(done - block.size, 0)
        choice.context_start = min((index - reach for index, reach in alarms), default=None)
        # The steps on either side of a message say when it came, and whether the job went on.
        beside = {index + shift for index, _ in alarms for shift in (-2, -1, 1, 2)} if routine else set()
        choice.measure.update(index for index in beside if 0 <= index < block.size and block.template(index) in routine)
        choice.tail = list(block.indices(others, block.size - self._allowance.tail, block.size))
