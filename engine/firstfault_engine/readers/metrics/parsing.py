"""What one line says about training: its epoch and step, its progress bar and its metrics."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.series import Role
from firstfault_engine.readers.metrics.memory import memory_in
from firstfault_engine.readers.metrics.names import role_of
from firstfault_engine.readers.metrics.tables import header_cells, row_cells

MAX_EPOCH_LINE_CHARS = 400
MAX_MEMORY_LINE_CHARS = 200

BAR = lazy_pattern(
    r"(?:\| *(?P<done>[\d.]{1,12}[kMGT]?)/(?P<total>[\d.?]{1,12}[kMGT]?)|(?<![\w.])(?P<count>\d{1,12})[a-zA-Z]{1,10})"
    r" \[\d[\d:]{3,9}(?:<[\d:?]{1,12})?, {1,4}[\d.?]{1,12}(?P<unit> ?[\w ]{0,20}/ ?[\w]{1,20})"
    r"(?:[^\[\]]|\[[^\[\]]{0,80}\]){0,600}\]?"
)
# Rich's, and that of Ultralytics.
_LINE_BAR = lazy_pattern(r"[━─╸╺] +(?P<done>\d{1,12})/(?P<total>\d{1,12}) [\d:•<. -]{1,40}(?:it/s|s/it)")
# Patterns run on the lower-cased line.
_VALUE = lazy_pattern(
    r"(?:loss|grad|gnorm|nll|ppl|perplexity)(?:[ _](?:norm|scale|value|ppl)|ient[ _]norm|\(\w{1,10}\))?[\w/.-]{0,30}?"
    r"(?P<between>['\"]? {0,20}[:=] {0,20}['\"\[]?| is | -> | {1,40}[|│] {1,40}| {1,20}"
    r"|(?<=scale) (?:from [\d.]{1,20} )?to:? "
    r"|(?: \([a-z ]{1,20}\))? (?:at|after|for|in|on) (?:step|iter|iteration|batch|epoch) \d{1,12}(?::| is| =| -) {1,9})"
    r"(?:tensor\(\[?|np\.float\d\d\()?"
    r"(?P<value>[-+]?(?:\d{1,40}(?:\.\d{0,40})?(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?)|null|none)"
    r"(?:(?<=[nf])\.0)?"  # Lightning 2 pads even these
    r"(?![\w/%-]|\.\d| [*/+] )"
)
_QUALIFIER = lazy_pattern(
    r"(?:\b(?:train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|test|dev|best|min(?:imum)?|lowest|max|lm|aux|kl"
    r"|[dg]|generator|discriminator|policy|value|actor|critic|initial) ){0,2}[\w/.-]*$"
)
_STEP = lazy_pattern(
    r"(?:step|iter(?:ation|s)?|updates?|batch(?:_idx)?)(?:['\"]?[ :=#]{1,12}\[? {0,8}|\[ {0,8}| at |\(train\) +\[ *)"
    r"(\d{1,3}(?:,\d{3}){1,3}(?!\d)|\d{1,12})(?:\.0(?=[,}]))?(?![\w]|\.\d)"
)
_EPOCH = lazy_pattern(
    r"ep(?<![a-z-]ep)(?<!max_ep)(?<!per.ep)(?<!num_ep)(?<!best.ep)(?<!total.ep)(?<!start_ep)"
    r"(?:och(?:\(\w{1,5}\))?['\"]?[ :=#\[('\"]{0,8}|[ :=.\[]{1,4})(\d{1,9})(?![\d:]{0,3}:\d\d)"
)
# `[3/10][120/500]`, `[3, 2000] loss` and `Train: 3 [120/500`
_UNNAMED_EPOCH = lazy_pattern(r"(?:\[ {0,4}|train: (?=\d+ \[))(\d{1,6})(?:/\d{1,6}\] ?\[ {0,8}\d|, {1,8}\d+\] | \[)")
_HEADING = lazy_pattern(
    r"(?:.{0,100}(?:[\]|:-]|info) +)?[\W_]{0,60}"
    r"(?:(?:start(?:ing)?|begin(?:ning)?|train(?:ing)?|running|of|on)\W+){0,3}"
    r"epoch[ :=#\[]{1,4}\d{1,9}(?: ?(?:/|of) ?\d{1,9})?(?: start(?:s|ed)?| begins)?[\W_]{0,60}"
)
_EPOCH_ENDED = lazy_pattern(
    r"\b(?:finished|completed|end of|done with) (?:training )?epoch \d"
    r"|\bepoch[ :\[]{1,3}[\d/]{1,12}\W{1,4}(?:training )?(?:is )?(?:done|finished|completed?|ended|took)\b"
)
_SCORE = lazy_pattern(
    r"(?<![a-z])(?<!best.)(?<!target.)acc(?:uracy|@?\d)?['\"]?(?: ?[:=] {0,8}| {1,8})(?:\d{1,3}\.\d|\d{1,3} ?%|\d+/\d)"
)
_NAMED_NUMBER = lazy_pattern(r"[a-z@\d] ?[:= ] *\d+\.\d")
_COUNTER = lazy_pattern(r"(?:^ {0,8}|\] {0,8}\[ {0,8})(\d{1,12})/\d")
_BEFORE_OWN_STEP = lazy_pattern(r"(?:^ ?|[\]|:-] +|info +|\[|epoch[ :=]+\d+[,/\d]* +)(?:global[_ ]|train(?:ing)? )?$")
_NOT_A_STEP_WORD = lazy_pattern(r"(?:[a-z]|(?<!global)(?<!train)(?<!num)(?<![^a-z])[_/]|per |max |every )$")
_CODE = lazy_pattern(r"\s*(?:#|(?:if|elif|while|def|assert|raise|return) |[\w.]+(?:, [\w.]+)* = 0\.?0?(?:$|,| +#))")
_PRINTING = lazy_pattern(r"(?:print|logger\.\w+|logging\.\w+|warn)\(f?['\"]")
# How IPython, Rich, pdb and pytest number the source that they quote.
_GUTTER = lazy_pattern(r"[ │|]{0,12}(?P<arrow>-{1,8}> ?|❱ )?[ ]{0,6}\d{1,6}(?: [ │]*(?:-> )?)")
_QUOTED_CODE = lazy_pattern(r"[rf]?['\"]|[\w.]{1,60}(?:, [\w.]{1,60}){0,5} = |.*? is (?:nan|inf)")
_COMMENT = lazy_pattern(r"  # |[):,] # ")
_LEARNING_RATE = lazy_pattern(
    r"l(?<![a-z]l)(?<!min_l)(?<!max_l)(?<!base_l)(?:r|earning[ _]rate)['\"]?[ :=]{1,12}['\"\[]?"
    r"(\d{1,9}(?:\.\d{0,40})?(?:e[-+]?\d{1,3})?)"
)
_LISTED_RATES = lazy_pattern(r"[a-z_ ]{2,13}['\"]?[ :=]{1,12}\[([^\]]*)")
_RATE = lazy_pattern(r"\d{1,9}(?:\.\d{0,40})?(?:e[-+]?\d{1,3})?")
_NO_MEASUREMENT = lazy_pattern(r"--|kill|oom|out of|exceed|tried|cannot|unable|firstfault")
_ALARM = lazy_pattern(
    r"e(?:rror\b(?![_ ]?(?:rate|[:=] ?\d))|xception)|t(?:raceback|imeout|imed out)|failed"
    r"|w(?:arning:|andb:(?<=^wandb:))| is (?:nan|inf|not)"
)
_HINTS = ("loss", "norm", "nll", "ppl", "perpl", "/s", "s/", "ep", "iter", "acc", "mem", "rss", "alloc")
_ONES = str.maketrans("023456789", "1" * 9)
_REDUCED_SCALE = lazy_pattern(r"reducing to ([\d.]{1,20}\d|\d)")


class Value(NamedTuple):
    name: str
    role: Role
    number: float | None  # None: null, or Python's None
    label: str  # the text before the number, as the line spells it


class Bar(NamedTuple):
    title: str
    done: str
    total: str | None
    counts_steps: bool  # as against bytes or examples


@dataclass(slots=True)
class Reading:
    """What one line says about training."""

    values: list[Value]
    step: int | None
    bar: Bar | None
    progress: bool
    epoch: int | None = None
    is_heading: bool = False  # it gives its meaning to the lines after it, so none may be passed over
    cells: list[str] | None = None  # of a table's header, or of what may be one of its rows


def read_metrics(text: str) -> Reading | None:
    """Returns what the line says about training, as far as that shows without the lines before it."""
    lower = text.lower()
    if len(lower) != len(text):
        text = lower
    has_name = "loss" in lower or "norm" in lower or "nll" in lower or "ppl" in lower or "perpl" in lower
    values = _values(text, lower) if has_name else []
    bar = _bar(text) if "/s" in text or "s/" in text else None
    if not values and (cells := row_cells(lower)):
        return Reading([], None, bar, bar is not None, cells=cells)
    if not values and has_name and (cells := header_cells(lower)):
        return Reading([], None, None, False, is_heading=True, cells=cells)
    step = _step(lower, bool(values)) if values or "step" in lower or "iter" in lower else None
    epoch = _epoch(lower, step is not None or bool(values))
    if values and step is None and epoch is None:
        values = [value for value in values if value.number is not None]  # a setting, or a field of some repr
    if not values and not bar and step is None:
        reading = _read_epoch_line(lower, epoch) if epoch is not None or "acc" in lower else None
        return reading if reading and reading.is_heading else _with_memory(reading, lower)
    if not bar and (_is_code(lower, step is not None or epoch is not None) or "firstfault" in lower):
        return None
    is_work = step is not None or epoch is not None or "epoch" in lower or "overflow" in lower or "reducing" in lower
    is_work = is_work or any(value.role in ("loss", "eval") for value in values)
    if not is_work and not bar:
        # On a line of its own, a loss scale or a gradient norm is more often a setting than a measurement.
        values = [value for value in values if value.role == "part" or not math.isfinite(value.number or 0)]
        return Reading(values, None, None, False) if values else None
    if not bar and _ALARM.search(lower):
        return Reading(values, step, None, False, epoch) if values else None
    if (values or step is not None) and ("lr" in lower or "rate" in lower) and (rate := _LEARNING_RATE.search(lower)):
        number = float(rate[1]) or _highest_rate(lower[rate.start() : rate.start() + 400])
        values.append(Value("lr", "lr", number, text[rate.start() : rate.start(1)]))
    return _with_memory(Reading(values, step, bar, True, epoch), lower)


def rounding_of_rate(text: str) -> float:
    """Returns how large a learning rate may be that the line shows as zero: 0.00005 for `0.0000`, and 0 for `0.0`."""
    rate = _LEARNING_RATE.search(text.lower())
    decimals = len(rate[1].partition(".")[2]) if rate and "e" not in rate[1] else 0
    return 0.5 / 10.0**decimals if 1 < decimals < 10 else 0


def _highest_rate(lower: str) -> float:
    """A frozen group of parameters may come first, in a list or under a name of its own."""
    listed = _LISTED_RATES.match(lower)
    return max(map(float, [*_LEARNING_RATE.findall(lower), *(_RATE.findall(listed[1]) if listed else ())]), default=0)


def _with_memory(reading: Reading | None, lower: str) -> Reading | None:
    """Adds the memory in use. A line that shows nothing else counts if it is short and calm."""
    if not ("mem" in lower or "alloc" in lower or "rss" in lower or "ram" in lower):
        return reading
    if reading is None and (
        len(lower) > MAX_MEMORY_LINE_CHARS or _NO_MEASUREMENT.search(lower) or _ALARM.search(lower)
    ):
        return None
    figures = [Value(name, "memory", number, "") for name, number, _ in memory_in(lower)]
    if reading is None:
        return Reading(figures, None, None, False) if figures else None
    reading.values += figures
    return reading


def may_hold_metrics(text: str) -> bool:
    """Returns quickly, and never False where `read_metrics` finds something."""
    lower = text.lower()
    return any(map(lower.__contains__, _HINTS)) or row_cells(lower) is not None


def epoch_of(text: str) -> int | None:
    return _epoch(text.lower(), False)


def _is_code(lower: str, is_counted: bool) -> bool:
    """Whether the line is source code, bare or as a traceback quotes it."""
    if _CODE.match(lower) or ("(" in lower and _PRINTING.search(lower)):
        return True
    gutter = _GUTTER.match(lower)
    if not gutter:
        return False
    is_quoted = gutter["arrow"] or _CODE.match(lower, gutter.end())
    return bool(is_quoted or (not is_counted and lower[0] in " │" and _QUOTED_CODE.match(lower, gutter.end())))


def _epoch(lower: str, has_metrics: bool) -> int | None:
    found = ("ep" in lower and _EPOCH.search(lower)) or (has_metrics and "[" in lower and _UNNAMED_EPOCH.search(lower))
    return int(found[1]) if found else None


def _read_epoch_line(lower: str, epoch: int | None) -> Reading | None:
    """Reads a line without a loss, a step or a bar: an epoch's heading, its end, or a score such as the accuracy."""
    if len(lower) > MAX_EPOCH_LINE_CHARS:
        return None
    is_setting = lower.startswith("  ") and lower.lstrip().startswith(("epoch:", "epoch=", "epoch ="))
    if epoch is not None and not is_setting and _HEADING.fullmatch(lower):
        return Reading([], None, None, False, epoch, is_heading=True)
    is_work = _SCORE.search(lower) or (epoch is not None and (_EPOCH_ENDED.search(lower) or _leads_with_epoch(lower)))
    if is_work and not _is_code(lower, False) and not _ALARM.search(lower) and "firstfault" not in lower:
        return Reading([], None, None, True, epoch)
    return None


def _leads_with_epoch(lower: str) -> bool:
    found = _EPOCH.search(lower, 0, 130)
    return bool(found and _BEFORE_OWN_STEP.search(lower, 0, found.start()) and _NAMED_NUMBER.search(lower, found.end()))


def _values(text: str, lower: str) -> list[Value]:
    values = []
    comment = "#" in lower and _COMMENT.search(lower)
    for found in _VALUE.finditer(lower, 0, comment.start() + 1 if comment else len(lower)):
        start = found.start()
        before = lower[max(start - 32, 0) : start]
        name = lower[start - _qualifier_length(before.translate(_ONES)) : found.start("between")]
        role = role_of(name)
        digits = found["value"]
        is_null = digits in ("null", "none")
        if role is None or (is_null and role != "loss"):
            continue
        if role == "loss_scale" and "overflow" in lower and (reduced := _REDUCED_SCALE.search(lower, found.end())):
            digits = reduced[1] if reduced[1].count(".") < 2 else digits
        elif digits.isdigit() and role != "loss_scale" and not {":", "="} & set(found["between"]):
            continue  # prose: "the loss 3 years ago"
        number = None if is_null else float(digits)
        values.append(Value(name, role, number, text[found.start("between") - len(name) : found.start("value")]))
    return values


@lru_cache(maxsize=1024)
def _qualifier_length(before: str) -> int:
    found = _QUALIFIER.search(before)
    return len(found[0]) if found else 0


def _step(lower: str, has_values: bool) -> int | None:
    batch = None
    for found in _STEP.finditer(lower):
        before = lower[max(found.start() - 24, 0) : found.start()]
        if _NOT_A_STEP_WORD.search(before):
            continue
        step = int(found[1].replace(",", ""))
        if not has_values:
            # Without a metric, only a line that leads with its step is about that step.
            leads = found.start() < 120 and _BEFORE_OWN_STEP.search(before) and len(lower) > found.end() + 2
            return step if leads and not found[0].startswith(("batch", "update")) else None
        if not found[0].startswith("batch"):
            return step
        batch = step
    if has_values and batch is None and "%|" not in lower and (counter := _COUNTER.search(lower)):
        return int(counter[1])
    return batch


def _bar(text: str) -> Bar | None:
    found = BAR.search(text) if " [" in text else None
    if not found:
        found = None if text.isascii() else _LINE_BAR.search(text)
        return found and Bar(text[: found.start()].rstrip("━─╸╺ :"), found["done"], found["total"], True)
    title = text[: found.start()].partition("%|")[0].rstrip("0123456789").strip(" :")
    unit = found["unit"].replace(" ", "")
    counts_steps = any(word in unit for word in ("it", "step", "batch"))
    if found["count"] == "0" and not title:  # no name, no length and no turn: any loop over nothing draws it
        counts_steps = False
    return Bar(title, found["done"] or found["count"], found["total"], counts_steps)
