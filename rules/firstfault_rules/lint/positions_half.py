"""positions-half: rotary or sinusoidal angles computed in fp16."""

import ast
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation, spread_out
from firstfault_engine.analysis.def_use.products import product_at
from firstfault_engine.analysis.operator_table import CASTS, VIEWS
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.autocast_off import autocast_off_fix
from firstfault_engine.fixes.rewriting.upcasting import is_wide_already
from firstfault_engine.model.findings import Offer

SHORT_SEQUENCE = 128  # up to here an fp16 angle is within 0.03 radians, as in the grids of vision models
_JOINS = ("cat", "stack")


def check(context: Context) -> None:
    def_use = DefUse(context)
    waves = filter(None, map(def_use.operation, context.module.calls("sin", "cos")))
    found = (
        angles
        for wave in waves
        if wave.name in ("sin", "cos") and wave.subject
        for angles in _products(def_use, wave.subject)
    )
    for angles in dict.fromkeys(found):
        product = product_at(def_use, angles.node)
        sides = [product.left, product.right] if product else angles.args[:2]
        if not isinstance(angles.node, ast.expr) or not any(_counts_positions(def_use, side) for side in sides):
            continue
        if any(_is_input(def_use, side) for side in sides):
            continue  # the harmonics of an angle, as in Fourier features
        precision = context.precision(angles.node)
        if precision.autocast and all(is_wide_already(def_use, side) for side in sides):
            continue  # upcast-under-autocast's
        message = (
            "These angles are computed in fp16, which cannot tell positions past 2,048 apart and is off by up to "
            "half a radian from position 1,024 on."
        )
        context.report(angles.node, message, precision, _fixes(def_use, angles.node, sides))


def _products(def_use: DefUse, angles: ast.expr) -> list[Operation]:
    """The products of positions and frequencies that these angles are joined from."""
    found = []
    pending: list[Node] = [angles]
    for node in pending:
        for source in def_use.sources(node, VIEWS | CASTS):
            if source.name in _JOINS:
                pending += (part for part in spread_out(source.args[:1]) if part not in pending)
            elif source.name in ("mul", "div", "outer", "ger") or product_at(def_use, source.node):
                found.append(source)
    return found


def _counts_positions(def_use: DefUse, operand: ast.expr) -> bool:
    """Whether it is `arange(n)` for a length that may be long.

    Frequencies come from `arange` too, but through a power.
    """
    for source in def_use.sources(operand, VIEWS | CASTS | {"add", "div"}):
        if source.name == "arange" and 0 < len(source.args) < 3:
            ends = def_use.numbers(source.args[-1])
            return not ends or max(ends) > SHORT_SEQUENCE
    return False


def _is_input(def_use: DefUse, operand: ast.expr) -> bool:
    """Whether it is what a module is run on, and so no table of frequencies."""
    function = def_use.module.function_of(operand)
    parameter = def_use.parameter(def_use.root(operand, VIEWS | CASTS))
    if function is None or parameter is None or function.name != "forward":
        return False
    return parameter.site in function.args.args[1:2] and "freq" not in parameter.name


def _fixes(def_use: DefUse, angles: ast.expr, sides: list[ast.expr]) -> Iterator[Offer]:
    """Yields the fixes.

    Only autocast can be undone here: frequencies that were stored in fp16 have lost their digits for good.
    """
    if len(sides) == 2 and all(def_use.context.precision(side).dtype == "fp32" for side in sides):
        yield autocast_off_fix(def_use, angles, *sides)


RULE = Rule(
    name="positions-half",
    summary="Rotary or sinusoidal position angles are computed in fp16.",
    explanation="""\
Flags `arange` positions times frequencies, in fp16, that go into `sin` or `cos`. It happens when the positions take \
the dtype of a halved buffer, and under autocast when the product is an `einsum` or a `matmul`.

fp16 has 11 bits. From position 1,024 on an angle is off by up to half a radian, and past 2,048 neighbouring \
positions get the same one. Nothing turns NaN; long contexts just get worse.

Not flagged: lengths that are known to be 128 or less, and multiples of a module's own input, as in Fourier features.

Keep the positions and the frequencies in fp32, and cast after `sin` and `cos`. A buffer of frequencies is rounded by \
`model.half()`, so compute them where they are used. A fix is offered only where autocast alone is the cause.""",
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
    needles=("sin(", "cos("),
)
