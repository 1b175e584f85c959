"""Finds the values of a metric that matter, in a block too large to read line by line."""

import math
import re
from functools import lru_cache

from firstfault_engine.model.series import SPIKE_FACTORS
from firstfault_engine.readers.text.block import Block
from firstfault_engine.readers.text.columns import spans_to_search

SPIKE_FACTOR = min(SPIKE_FACTORS.values())

_NOT_FINITE = rb"(?:nan|NaN|NAN|inf|Inf|INF|null)"
_BAD = rb"-?(?:%b|0\.?0*(?:[eE][-+]0+)?(?![\d.]))" % _NOT_FINITE
_SOUND = rb"-?[0.]*[1-9]"
_NUMBER = rb"-?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|%b)" % _NOT_FINITE


def find_anomalies(block: Block, label: bytes, usual: float | None) -> list[tuple[int, bool]]:
    """Returns the offsets of a spike, of the last sound value, and of zeros, NaN or Inf around that.

    Each comes with whether the metric may turn bad for good there, so that the lines around it matter too.
    """
    text, label = block.text, label.rstrip(b" ")
    name = re.escape(label)
    whole_name = rb"(?<![\w/]%b) *" % name
    is_stuck = usual is not None and (usual == 0 or not math.isfinite(usual))
    other = _SOUND if usual else rb"(?:%b|%b)" % (_SOUND, _NOT_FINITE)
    if is_stuck and not _pattern(name + whole_name + other).search(text):
        return []
    first = _pattern(name + rb"( *)\d[\d.]*([eE][-+]\d\d)?").search(text)
    # Converting every value would take longer than all the rest of reading: the pattern passes over the usual ones.
    unless, spans, odd = b"", [(0, len(text))], {}
    if first and usual and 1e-9 < usual < 1e9:
        unless = b"".join(rb"(?!%b%b)" % (first[1], form) for form in _ordinary(usual, bool(first[2])))
        if not first[2]:
            spans = list(spans_to_search(block, label, usual * SPIKE_FACTOR))
            if b"+" in block.data:  # `%g` gives a large value an exponent, and so the first digits of a usual one
                large = _pattern(name + whole_name + rb"(\d\.?\d*[eE]\+\d+)")
                odd = {found[1]: found.end() for found in large.finditer(text)}
    unusual = _pattern(_rare_ending(label, text) + unless + rb"(?<=%b)%b(%b)" % (name, whole_name, _NUMBER))
    odd |= {found[1]: found.end() for span in spans for found in unusual.finditer(text, *span)}
    values = {end: float(number) for number, end in odd.items() if not number.endswith(b"null")}
    sound = {end: value for end, value in values.items() if value and math.isfinite(value)}
    anomalies = []
    if sound and sound[peak := max(sound, key=sound.__getitem__)] >= SPIKE_FACTOR * (usual or 0):
        anomalies.append((peak - 1, False))
    if len(sound) < len(odd):
        last_sound = _pattern(rb"(?s:.*)%b(?=%b)" % (name + whole_name, _SOUND)).match(text)
        bad = _pattern(name + unless + whole_name + _BAD)
        if first_bad := bad.search(text):
            anomalies.append((first_bad.start(), not is_stuck and not last_sound))
        if usual == 0 and (not_finite := _pattern(name + whole_name + _NOT_FINITE).search(text)):
            anomalies.append((not_finite.start(), True))
        if last_sound and (turn := bad.search(text, last_sound.end())):
            anomalies += [(last_sound.end(), False), (turn.start(), True)]
    return anomalies


def _rare_ending(label: bytes, text: memoryview) -> bytes:
    """Returns a pattern for the label from its rarest character on, since a search stops at each first character."""
    sample = bytes(text[:1000])
    return re.escape(
        min((label[start:] for start in range(len(label))), key=lambda end: sample.count(end[0]), default=b"")
    )


def _ordinary(usual: float, has_exponent: bool) -> list[bytes]:
    """Returns quick patterns for the start of most numbers above zero and below a spike, and of no others."""
    mantissa, _, exponent = f"{usual * SPIKE_FACTOR:.6e}".partition("e")
    power, first, second = int(exponent), int(mantissa[0]), int(mantissa[2])
    lower_first, lower_second = (f"[1-{first - 1}]" if first > 1 else None), (f"[0-{second - 1}]" if second else None)
    if has_exponent:
        ending = rf"\d*[eE]{re.escape(exponent)}"
        forms = [
            lower_first and rf"{lower_first}\.{ending}",
            lower_second and rf"{first}\.{lower_second}{ending}",
            rf"[1-9]\.\d*[eE]{re.escape(f'{power - 1:+03}')}",
        ]
    elif power < 0:
        start = r"0\." + "0" * (-power - 1)
        forms = [
            lower_first and start + lower_first,
            lower_second and f"{start}{first}{lower_second}",
            start + "0+[1-9]",
        ]
    else:
        rest = rf"\.{lower_second}" if power == 0 else rf"{lower_second}\d{{{power - 1}}}\."
        forms = [rf"[0-{first - 1}]\.[1-9]" if power == 0 else None]  # one test that most values pass
        forms += [lower_first and lower_first + r"\d" * power + r"\.", lower_second and f"{first}{rest}"]
        forms += ["[1-9]" + r"\d" * digits + r"\." for digits in reversed(range(power))]
        forms += [r"0\.[1-9]", r"0\.0+[1-9]"]
    return [form.encode() for form in forms if form]


@lru_cache(maxsize=256)
def _pattern(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern)
