"""Classifies lines by their template.

A log of any size has few templates, so each is decoded and compared with the catalogue once, and the millions of lines
that share it never are.
"""

import math
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.lines import template_of
from firstfault_engine.privacy.secrets import leaves_secret_open
from firstfault_engine.readers.metrics.parsing import Reading, may_hold_metrics, read_metrics
from firstfault_engine.readers.text.cleaning import MAX_LINE_CHARS, decode
from firstfault_engine.readers.text.splitting import Splitter

MAX_TEMPLATES = 50_000  # remembered at once

_ONES = bytes.maketrans(b"023456789", b"1" * 9)
_SCANNED_ROLES = ("loss", "eval", "part", "grad_norm")
_START_LETTERS = 4
_PLAIN_SEARCHES = 50  # for every literal, which together cost as much as indexing them
_DIGITS = b"0123456789"
_LOWER_WORDS = bytes(byte | 32 if chr(byte).isalpha() and byte < 128 else 32 for byte in range(256))
_ALARM_PARTS = lazy_pattern(rb'Error|ERROR|error:|Exception|File "|frame #|Interrupt|\(most recent|SIG[A-Z]|NCCL WARN')
_NOT_FINITE_WORDS = frozenset(b"nan nans inf infs isnan isinf isfinite nonfinite".split())
_ALARM_WORDS = frozenset(
    b"error errors exception traceback fail fails failed failure failures fatal kill killed killing abort aborted "
    b"aborting signal segfault fault timeout timed exit exits exited exiting exitcode cancelled canceled terminate "
    b"terminated terminating interrupted finite overflow oom xid assertion watchdog restart restarting dumped died "
    b"crashed preempted evicted oomkilled".split()
)
_USEFUL_WORDS = frozenset(
    b"checkpoint checkpoints ckpt saving saved resume resumed resuming finished complete completed successfully "
    b"success done version torch pytorch cuda nccl gpu gpus rank world slurm deepspeed namespace trainingarguments "
    b"arguments dtype precision batch job python torchrun accelerate srun thread process stack skipping skipped".split()
)
_SETTING = lazy_pattern(rb'[a-z]_[a-z0-9]{1,20}"?(?:=|: | \.{3})|(?:fp|bf)16')
_SAVING_WORDS = frozenset({b"saving", b"saved"})
_CHECKPOINT_WORDS = _SAVING_WORDS | {b"checkpoint", b"ckpt"}  # too common in metric lines to count there
_STACK_HEADER = lazy_pattern(rb'Stack of (?:rank|process) |"MainThread"')
_LAUNCHER = lazy_pattern(
    rb"(?: {0,6}\d+: |\[(?:rank|default)\d+\]:|\[pod/[^\]]+\] |\[\d+,\d+\]|[a-z][\w.-]{0,60}\d(?::| +\|) ){0,4}"
)
_RANK = lazy_pattern(rb"ank[ :=_]{0,9}\d+|^\[[rR]\d+\]")
_PROCESS = lazy_pattern(rb"(?:RANK|pid|rocess|task)[ :=_]{1,3}\d+|:\d+:\d+ \[\d")


class Kind(NamedTuple):
    """What holds for all lines of one template."""

    routine: bool  # a metric line, a table's row or a bar
    is_heading: bool  # of an epoch or a table
    is_row: bool  # of a table
    not_finite: bool  # a value or a cell is NaN or Inf
    known: bool  # holds a literal of the catalogue
    alarming: bool  # that, or a word of trouble
    needs_context: bool  # may be one line of several that belong together
    useful: bool  # may say how the job was set up, or how far it came
    opens_stack: bool  # of one process, among those of all ranks
    opens_secret: bool  # names one, whose value may follow
    saves: bool  # tells of a checkpoint
    topic: int  # the same for all templates that are of interest for the same reasons
    has_writer: bool
    has_step: bool
    labels: tuple[tuple[bool, bytes, str], ...]  # of each metric: is it minor, the text before its value, its name


class LineClassifier:
    def __init__(self, keep: Collection[str]) -> None:
        self._needles = _index(frozenset(keep))
        self._kinds: dict[int, Kind] = {}

    def of(self, template: bytes, sample: bytes, splitter: Splitter) -> Kind:
        kind = self._kinds.get(hash(template))
        if kind is None:
            if len(self._kinds) >= MAX_TEMPLATES:
                self._kinds.clear()
            kind = self._kinds[hash(template)] = self._classify(sample, splitter)
        return kind

    def _classify(self, sample: bytes, splitter: Splitter) -> Kind:
        text, readings = _read(sample, splitter)
        needles = self._needles.found_in(text)
        words = text.translate(_LOWER_WORDS).split()
        strong = [*needles, *_ALARM_PARTS.findall(text), *_NOT_FINITE_WORDS.intersection(words)]
        alarms = frozenset([*strong, *_ALARM_WORDS.intersection(words)])
        uses = alarms or _USEFUL_WORDS.intersection(words)
        values = [value for reading in readings for value in reading.values if value.role in _SCANNED_ROLES]
        is_heading = any(reading.is_heading for reading in readings)
        is_routine = not all(reading.is_heading for reading in readings)
        return Kind(
            routine=is_routine,
            is_heading=is_heading,
            is_row=is_routine and any(reading.cells for reading in readings),
            not_finite=any(map(_has_nan, readings)),
            known=bool(needles),
            alarming=bool(alarms),
            needs_context=bool(strong),
            useful=bool(uses or _SETTING.search(text, 0, 200)),
            opens_stack=bool(_STACK_HEADER.search(text)),
            opens_secret=leaves_secret_open(text.rpartition(b"\n")[2].decode()),
            saves=bool(uses) and not (_SAVING_WORDS if is_routine else _CHECKPOINT_WORDS).isdisjoint(words),
            topic=hash(uses),
            has_writer=bool((alarms or readings) and find_writer(sample)[0]),
            has_step=all(reading.step is not None or reading.bar for reading in readings),
            labels=tuple((value.role == "part", value.label.encode(), value.name) for value in values),
        )


def _has_nan(reading: Reading) -> bool:
    in_cells = any(cell.lstrip("+-") in ("nan", "inf") for cell in reading.cells or ())
    return in_cells or any(value.number is None or not math.isfinite(value.number) for value in reading.values)


def _read(sample: bytes, splitter: Splitter) -> tuple[bytes, list[Reading]]:
    """Returns the line as clean text, and its metrics if it holds nothing else."""
    text = decode(sample)
    if len(sample) > MAX_LINE_CHARS or (text.isprintable() and '{"' not in text and not may_hold_metrics(text)):
        return text.encode(), []
    # The verdict must hold for every line of this template, whatever its numbers.
    lines = splitter.split(sample if "\\u" in text else sample.translate(_ONES), 0, 0)
    readings = [reading for line in lines if (reading := read_metrics(line.text))]
    return "\n".join(line.raw for line in lines).encode(), readings if len(readings) == len(lines) else []


def find_writer(raw: bytes) -> tuple[bytes, int]:
    """Returns what tells this line's writer from the others of its file, and where in the line that ends."""
    launcher = found[0] if (found := _LAUNCHER.match(raw)) else b""
    named = _RANK.search(raw, 0, 200) or _PROCESS.search(raw, 0, 200)
    return (launcher + named[0], max(len(launcher), named.end())) if named else (launcher, len(launcher))


class _Needles:
    """Finds hundreds of literals, digits aside, by looking up how the words of a line begin."""

    def __init__(self, needles: Collection[str]) -> None:
        self._all = {needle for needle in map(template_of, needles) if needle.strip()}
        self._searches = 0

    def found_in(self, text: bytes) -> list[str]:
        text = text.translate(None, _DIGITS)
        self._searches += 1
        candidates: Iterable[str] = self._all
        if self._searches > _PLAIN_SEARCHES:
            starts = {b"", *(word[:_START_LETTERS] for word in text.translate(_LOWER_WORDS).split())}
            candidates = chain(*map(self._by_start.__getitem__, self._by_start.keys() & starts))
        return list(filter(text.decode().__contains__, candidates))

    @cached_property
    def _by_start(self) -> dict[bytes, list[str]]:
        """Those without a whole word have an empty start."""
        by_start: dict[bytes, list[str]] = {}
        for needle in self._all:
            # The first word of a literal may be the end of a longer one, and the last the start of one.
            words = f"x{needle}".encode().translate(_LOWER_WORDS).split()[1:]
            if words and len(words[-1]) < _START_LETTERS and needle[-1].isalpha():
                words.pop()
            by_start.setdefault(max(words, key=len, default=b"")[:_START_LETTERS], []).append(needle)
        return by_start


@lru_cache(maxsize=4)
def _index(keep: frozenset[str]) -> _Needles:
    return _Needles({*keep, "firstfault"})
