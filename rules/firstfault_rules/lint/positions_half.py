"""positions-half: positions, or the angles that are made from them, are rounded to 16 bits."""

import ast
import re
from collections import Counter
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation
from firstfault_engine.analysis.flow.stubs.meanings import meaning_of
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import VIEWS
from firstfault_engine.analysis.precision import Evaluation, Place, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.autocast_off import autocast_off_fix
from firstfault_engine.fixes.rewriting.upcasting import is_wide_already
from firstfault_engine.model.findings import Offer, Severity
from firstfault_rules.lint._rounding.angles import rounded_angles, sides_of
from firstfault_rules.lint._rounding.formats import LAST_EXACT, coarsest, format_of, held_in
from firstfault_rules.lint._rounding.spelling import SAME_VALUES, names_given, near, scope_name, steps_to
from firstfault_rules.lint._sizes.steps import steps_after

_COUNTS = ("arange", "linspace", "cumsum")
_KEEPS_COUNTING = SAME_VALUES | {"add", "sub", "mul", "meshgrid", "stack"}
_COUNTING = re.compile(r"arange|linspace|cumsum|pos|alibi|grid")
_PLACE = re.compile(r"pos|location")
_PITCH = re.compile(r"(?i)f0|freq|pitch|omega|sampl\w*_rate")
_SEQUENCE = re.compile(r"(?i)seq|position|ctx|context|tokens|numel|^(?:max|[kq]|kv|key|query|src|tgt)_len|^block_size$")
_IMAGE_SIDE = re.compile(r"(?i)^(?:[hw]|ht|wd|height|width)$")
_SAMPLES_PIXELS = re.compile(r"(?i)warp|coords_grid")


def check(context: Context) -> None:
    def_use = DefUse(context)
    with_angles = set()
    for angles in rounded_angles(def_use, "positions"):
        with_angles.add(context.module.function_of(angles.node) or angles.node)
        sides = sides_of(def_use, angles.node)
        if sides and context.precision(angles.node).autocast and all(is_wide_already(def_use, side) for side in sides):
            continue  # upcast-under-autocast's
        if _is_flagged_elsewhere(context, angles.rounded_at):
            continue
        precision = angles.precision
        last = LAST_EXACT[format_of(precision)]
        message = (
            f"The frequencies of these angles {held_in(precision)} before they are upcast, so an angle can be off by "
            f"half a radian from position {last:,} on."
            if angles.are_frequencies
            else f"These positions or their angles {held_in(precision)}, which cannot tell positions past {last:,} "
            f"apart and can be off by half a radian from position {last // 2:,} on."
        )
        severity: Severity | None = (
            "hint" if precision.dtype == "fp16" and _is_on_a_grid(context, angles.node) else None
        )
        context.report(angles.node, message, precision, _fixes(def_use, angles.node, sides), severity=severity)
    for node, narrow in _long_counts(def_use):
        if context.module.function_of(node) in with_angles:
            continue
        last = LAST_EXACT[format_of(narrow)]
        message = f"These positions {held_in(narrow)}, which cannot tell more than {last:,} of them apart."
        context.report(node, message, narrow)
    if context.meets_16_bits:
        _check_indices(def_use)
        _check_phases(def_use)


def _is_on_a_grid(context: Context, angles: ast.expr) -> bool:
    """Whether its function lays out the rows and columns of a feature map, which are too few for fp16 to hurt."""
    function = context.module.function_of(angles)
    return any(context.module.function_of(call) is function for call in context.module.calls("meshgrid"))


def _check_indices(def_use: DefUse) -> None:
    """Reports whole numbers that are worked out in 16 bits: `(row * width + column).long()` and `mask.sum().long()`."""
    context = def_use.context
    for cast in filter(None, map(def_use.operation, context.module.calls("long", "int"))):
        makers = def_use.sources(cast.args[0], VIEWS) if cast.is_method else []
        terms = (step for each in makers if each.name == "add" for arg in each.args for step in def_use.sources(arg))
        rows = [step for step in terms if step.name == "mul" and _IMAGE_SIDE.match(last_name(step.args[-1]))]
        nodes = {step.node for step in (*rows, *(each for each in makers if each.name == "sum"))}
        for way in context.operations("mul", "sum", where=nodes.__contains__) if nodes else ():
            narrow = coarsest(way.result)
            if narrow is None or narrow.dtype == "unknown" or not narrow.is_tensor or way.terms.length == "short":
                continue
            if way.result.range.is_within(LAST_EXACT[format_of(narrow)]):
                continue
            # In fp16 a sequence is mostly short enough, and a longer count is sum-overflow's.
            if way.name == "mul" or (way.operands[0].facts.made_by == "mask" and narrow.dtype == "bf16"):
                what, last = "indices" if way.name == "mul" else "counts", LAST_EXACT[format_of(narrow)]
                context.report(way.node, f"These {what} {held_in(narrow)}, which rounds those past {last:,}.", narrow)


def _check_phases(def_use: DefUse) -> None:
    """Reports a running sum whose small differences matter: an oscillator's phase, or the log-decay of a recurrence."""
    module = def_use.module

    def purpose(node: ast.expr) -> str:
        later = [step for _, step in steps_after(def_use, node, SAME_VALUES | {"mul", "add"})]
        if any(step.name in ("sin", "cos") for step in later):  # a heading or a joint's angle stays small
            return "phases" if _PITCH.search(module.source(module.function_of(node) or node)) else ""
        differences = Counter(step.node for step in later if step.name == "sub")
        gaps = (gap for gap, sides in differences.items() if sides > 1)  # between two places of the sum
        uses = (use for gap in gaps for _, use in steps_after(def_use, gap, SAME_VALUES | {"masked_fill", "tril"}))
        return "log-decays" if any(use.name == "exp" for use in uses) else ""

    for way in def_use.context.operations("cumsum", where=purpose):
        narrow = coarsest(way.result)
        if narrow and narrow.dtype != "unknown" and way.operands[0].facts.made_by != "mask":
            last = LAST_EXACT[format_of(narrow)] // 2
            message = f"These {purpose(way.node)} {held_in(narrow)}, so past {last:,} they can be off by 0.5."
            def_use.context.report(way.node, message, narrow)


def _long_counts(def_use: DefUse) -> Iterator[tuple[ast.expr, Precision]]:
    """Yields what puts more positions into 16 bits than those hold, whatever is made of them."""
    context, is_near = def_use.context, near(def_use.module, _COUNTING)
    for each in context.operations(*_COUNTS, "cast", where=lambda node: is_near(node) and _may_count(def_use, node)):
        if (narrow := _first_rounding(context, each)) and _counts_far(def_use, each, narrow):
            yield each.node, narrow


def _may_count(def_use: DefUse, node: ast.expr) -> bool:
    """Whether it may round a count, going by the spelling alone: following the code is the costly part."""
    if last_name(node) in ("float", "double") or not (def_use.context.meets_16_bits or _takes_dtype(def_use, node)):
        return False
    return any(
        source.name in _COUNTS if (source := def_use.operation(step)) else meaning_of(last_name(step)) == "positions"
        for step in steps_to(def_use, node, _KEEPS_COUNTING)
    )


def _takes_dtype(def_use: DefUse, node: ast.expr) -> bool:
    """Whether a call is given a dtype or tensor that the source leaves open."""
    if not isinstance(node, ast.Call):
        return False
    given = [keyword.value for keyword in node.keywords if keyword.arg in ("dtype", None)]
    given += [] if last_name(node) in _COUNTS else node.args
    return any("device" not in last_name(each) and not def_use.module.qualified(each) for each in given)


def _is_flagged_elsewhere(context: Context, place: Place | None) -> bool:
    other = context.at(place.path) if place and place.path != context.module.path else None
    return bool(place and other and other.node_at(place) in dict(_long_counts(DefUse(other))))


def _first_rounding(context: Context, operation: Evaluation) -> Precision | None:
    facts = operation.result.facts
    is_counted = facts.meaning == "positions" or operation.name == "linspace"
    is_first = facts.rounded is not None and context.node_at(facts.rounded.place) is operation.node
    return coarsest(operation.result) if is_counted and is_first else None


def _counts_far(def_use: DefUse, rounding: Evaluation, precision: Precision) -> bool:
    """Whether the positions are seen to go on past those that the format holds."""
    if any(meaning_of(name) == "timesteps" for name in names_given(def_use, rounding.node)):
        return False  # timesteps-half's
    for step in steps_to(def_use, rounding.node, _KEEPS_COUNTING):
        source = def_use.operation(step)
        if source and source.name == "sub" and not def_use.numbers(source.args[-1]):
            return False  # distances, of which the near ones stay exact
        if source and source.name in ("arange", "linspace"):
            return _is_long(def_use, source, LAST_EXACT[format_of(precision)])
        if (source and source.name == "cumsum") or (not source and meaning_of(last_name(step)) == "positions"):
            statement = def_use.module.source(def_use.module.statement_of(step))
            return _PLACE.search(statement) is not None or "alibi" in _scope(def_use, step)
    return False


def _is_long(def_use: DefUse, count: Operation, last: int) -> bool:
    end = count.argument(2, "steps") if count.name == "linspace" else count.argument(len(count.args[:2]) // 2, "end")
    if end is None or (count.name == "arange" and count.argument(2, "step")):
        return False
    function = def_use.module.function_of(end)
    is_sampled = _SAMPLES_PIXELS.search(_scope(def_use, end)) or (
        function is not None and "grid_sample(" in def_use.module.source(function)
    )
    if count.name == "linspace" and not is_sampled:
        return False
    if sizes := def_use.numbers(end):
        return max(sizes) > last + 1
    names = [last_name(part) for part in ast.walk(end) if isinstance(part, ast.Name | ast.Attribute)]
    sides = len(set(filter(_IMAGE_SIDE.match, names)))
    is_sequence = any(map(_SEQUENCE.search, names)) or "alibi" in _scope(def_use, end)
    return is_sequence or sides > 1 or (bool(is_sampled) and last < LAST_EXACT["fp16"])


def _scope(def_use: DefUse, node: ast.AST) -> str:
    return scope_name(def_use.module, node).lower()


def _fixes(def_use: DefUse, angles: ast.expr, sides: list[ast.expr]) -> Iterator[Offer]:
    """Yields the fixes.

    Only autocast can be undone here: frequencies that were stored in 16 bits have lost their digits for good.
    """
    context = def_use.context
    is_lowered = len(sides) == 2 and context.precision(angles).dtype != "fp32" and context.precision(angles).product
    if is_lowered and all(context.precision(side).dtype == "fp32" for side in sides):
        yield autocast_off_fix(def_use, angles, *sides)


RULE = Rule(
    name="positions-half",
    summary="Positions, or rotary or sinusoidal angles, are rounded to fp16 or bf16.",
    explanation="""\
Flags the place where positions first come into 16 bits, if they are then multiplied by frequencies or go into \
`sin` or `cos`, in any module. That is a cast, an `arange` in a buffer's dtype or in a 16-bit default dtype, or an \
`einsum` or `matmul` under autocast. It also flags frequencies that a cast of the model has rounded, and 16-bit \
counts along a sequence, over all pixels of an image or for `grid_sample`, as in ALiBi and in warping. In a library, \
an `einsum` or `matmul` of fp32 positions and frequencies gets a hint, since its caller's autocast would lower it.

So are a flat index such as `(y * width + x).long()`, a length that is counted in bf16, and the `cumsum` of an \
oscillator's phase or of a recurrence's log-decay.

bf16 holds every whole number only up to 256, and fp16 up to 2,048. Past that, neighbouring positions get the same \
angle. Nothing turns NaN; long contexts just get worse.

Not flagged: a cast of the finished `sin` and `cos`, angles of at most 128 positions in fp16 or 32 in bf16, \
distances that are taken before the cast, and multiples of a module's own input, as in Fourier features.

Keep the positions and the frequencies in fp32, and cast after `sin` and `cos`. A buffer of frequencies is rounded \
by `model.half()`, so compute them where they are used. A fix is offered only where autocast alone is the cause.""",
    bad="""\
import torch


def rotary_cos(length, frequencies):
    positions = torch.arange(length, dtype=frequencies.dtype)
    return torch.outer(positions, frequencies).cos()


result = rotary_cos(4096, torch.tensor([1.0, 0.25]).half())  # rows 2048 and 2049 are the same
""",
    good="""\
import torch


def rotary_cos(length, frequencies):
    positions = torch.arange(length, dtype=torch.float32)
    return torch.outer(positions, frequencies.float()).cos().to(frequencies.dtype)


result = rotary_cos(4096, torch.tensor([1.0, 0.25]).half())
""",
    check=check,
    needs_16_bits=True,
    needles=("sin(", "cos(", "arange(", "linspace(", "inv_freq", "position_ids", "alibi", "cumsum(", ").long("),
    bf16_harms=True,
)
