"""Puts the records of an export back into what the job printed: one text for each stream, the oldest line first."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from itertools import pairwise

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.text.json_records import Record

_NUMBER = lazy_pattern(r"\d{1,20}(?:\.\d+)?")
_ISO = lazy_pattern(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(?:[.,](\d+))?(?:Z| UTC|([+-]\d\d):?(\d\d))?")
_DAY_OR_MONTH = lazy_pattern(r"\d\d?[/.-]\d\d?[/.-]\d")
_FRAME = lazy_pattern(r'File "[^"]+", line \d')
_STEP = lazy_pattern(r"(?i)(?<![a-z])(?:step|iter|iteration|batch|epoch)\W{1,4}(\d{1,12})|(\d{1,12})/\d+ \[")
_HEADER = "Traceback (most recent call last)"
_YEAR_1973, _YEAR_5138 = 1e8, 1e11  # in seconds; a larger number counts thousandths, or finer


@dataclass(slots=True)
class Transcript:
    """The text of one stream, taken out of an export or a document."""

    text: str
    stream: str = ""  # empty where its file has only one
    numbers: list[int] = field(default_factory=list)  # for each line, the one in the file that it came from
    times: list[float | None] = field(default_factory=list)  # for each line, in seconds since 1970
    is_in_order: bool = True  # false where its lines may be upside down


def transcripts_of(records: Iterable[Record]) -> Iterator[Transcript]:
    """A transcript for each host, stream and rank that the records name."""
    streams: dict[str, list[tuple[float | None, Record]]] = {}
    seconds = None
    for time, record in _with_seconds(list(_with_continuations(records))):
        seconds = time or seconds
        streams.setdefault(_stream_name(record), []).append((seconds, record))
    steps = [b - a for timed in streams.values() for (a, _), (b, _) in pairwise(timed) if a and b and a != b]
    is_newest_first = sum(1 if step < 0 else -1 for step in steps) > 0
    for name, timed in streams.items():
        transcript = Transcript("", name if len(streams) > 1 or "rank" in name else "")
        transcript.is_in_order = bool(steps) or len(timed) < 2 or not timed[0][0] or any(_signs_of_order(timed))
        texts = []
        for seconds, record in _oldest_first(timed, is_newest_first):
            texts.append(record.text)
            count = record.text.count("\n") + 1
            transcript.numbers += [record.number] * count
            transcript.times += [seconds if seconds and seconds > _YEAR_1973 else None] * count
        transcript.text = "\n".join(texts) + "\n"
        yield transcript


def is_newest_first(records: Iterable[Record]) -> bool:
    """Whether the records' times mostly fall, or else their tracebacks or steps are upside down."""
    timed = _with_seconds(list(records))
    steps = [b - a for (a, _), (b, _) in pairwise(timed) if a and b and a != b]
    tracebacks, counts = _signs_of_order(timed)
    return 2 * sum(step < 0 for step in steps) > len(steps) or tracebacks < 0 or (counts < 0 and not steps)


def _with_continuations(records: Iterable[Record]) -> Iterator[Record]:
    """The records, each with the bare lines that follow it."""
    groups: list[list[Record]] = []
    for record in records:
        if record.time or record.message is not None or not groups:
            groups.append([])
        groups[-1].append(record)
    for group in groups:
        group[0].text = "\n".join(record.text for record in group)
        yield group[0]


def _oldest_first(timed: list[tuple[float | None, Record]], is_reversed: bool) -> list[tuple[float | None, Record]]:
    """Many records share one time. Their text shows in which order those stand; else it is that of the others."""
    orders = [timed[::-1], timed] if is_reversed else [timed, timed[::-1]]
    first, second = (sorted(order, key=lambda pair: pair[0] or 0) for order in orders)
    return first if all(a is b for a, b in zip(first, second, strict=True)) else max(first, second, key=_signs_of_order)


def _signs_of_order(timed: list[tuple[float | None, Record]]) -> tuple[int, int]:
    """Upright tracebacks less those upside down, and steps that rise less those that fall."""
    texts = ["", *(record.text for _, record in timed), ""]
    headers = (index for index, text in enumerate(texts) if _HEADER in text and not _FRAME.search(text))
    upright = sum(bool(_FRAME.search(texts[index + 1])) - bool(_FRAME.search(texts[index - 1])) for index in headers)
    counts = [[int(a or b) for a, b in found] for text in texts if (found := _STEP.findall(text, 0, 200))]
    return upright, sum((a < b) - (a > b) for a, b in pairwise(counts) if len(a) == len(b))


def _stream_name(record: Record) -> str:
    """A path, so that the rank is read from it as from a file's."""
    rank = None if record.rank is None else f"rank{record.rank}"
    local_rank = None if record.local_rank is None else f"local_rank{record.local_rank}"
    parts = dict.fromkeys(part.strip('"/')[:200] for part in (record.host, record.stream, rank or local_rank) if part)
    return "/".join(parts)


def _with_seconds(records: list[Record]) -> list[tuple[float | None, Record]]:
    """Each record with its time. Whether 01/02 is in January is decided by which makes the job the shorter one."""
    readings = [[_seconds(record.time or "", False) for record in records]]
    if any(_DAY_OR_MONTH.match(record.time or "") for record in records):
        readings.append([_seconds(record.time or "", True) for record in records])
    best = min(readings, key=lambda times: max(filter(None, times), default=0) - min(filter(None, times), default=0))
    return list(zip(best, records, strict=True))


@lru_cache(maxsize=64)
def _seconds(time: str, is_day_first: bool) -> float | None:
    """A time as seconds since 1970. One without a zone is taken as UTC."""
    time = time.strip('" ')[:60]
    if _NUMBER.fullmatch(time):
        seconds = float(time)
        while seconds > _YEAR_5138:
            seconds /= 1000
        return seconds
    with suppress(ValueError, ArithmeticError):
        if iso := _ISO.fullmatch(time):  # a hundred times faster than dateutil
            moment = datetime.fromisoformat(f"{iso[1]}{iso[3] or '+00'}:{iso[4] or '00'}")
            return moment.timestamp() + float(f"0.{iso[2] or 0}")
        if re.search(r"\S[ T]\d\d?:\d\d", time):  # a clock alone would turn round at midnight
            from dateutil.parser import parse

            moment = parse(time.replace("@", ""), dayfirst=is_day_first, ignoretz=True)
            return moment.replace(tzinfo=timezone.utc).timestamp()
    return None
