"""Finds the angles of rotary and sinusoidal embeddings that pass through 16 bits, and where they do."""

import ast
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation, spread_out
from firstfault_engine.analysis.def_use.products import product_at
from firstfault_engine.analysis.flow.entry_points import callers_of
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import CASTS, CONTRACTIONS
from firstfault_engine.analysis.precision import Evaluation, Place, Precision, Rounding
from firstfault_engine.analysis.rule import Context
from firstfault_rules.lint._rounding.formats import coarsest, format_of
from firstfault_rules.lint._rounding.spelling import SAME_VALUES, names_of, near, scope_name, steps_to

Unit = Literal["positions", "timesteps"]

# Up to here an angle is off by little, as in the grids of vision models.
_SHORT = {"fp16": 128, "bf16": 32}
_SCALINGS = CONTRACTIONS | {"mul", "div", "outer", "ger"}
_FREQUENCY = re.compile(r"freq|theta|omega|div_term|dim_t\b|timescale")
_POSITION_NAME = re.compile(r"^(?:t|pos|positions?|seq|seq_idx|pos_seq)$")
_ROTARY = re.compile(r"(?i)rotary|rope")
_EMBEDS_TIME = re.compile(r"timestep|time_?emb|sinusoidalposemb\b")
_TIME_NAME = re.compile(r"^(?:t|x|times?)$")


class Angles(NamedTuple):
    unit: Unit
    node: ast.expr  # what rounds them, if that is an expression of this file; else where they are made or used
    precision: Precision
    are_frequencies: bool = False  # only the frequencies were rounded
    rounded_at: Place | None = None


def rounded_angles(def_use: DefUse, unit: Unit) -> Iterator[Angles]:
    context = def_use.context
    is_near = near(context.module, _FREQUENCY)
    waves = filter(None, map(def_use.operation, context.module.calls("sin", "cos", "polar")))
    phases = {product.node for wave in waves for angles in wave.args for product in _products(def_use, angles)}
    phases.update(context.module.calls("outer"))
    products = context.operations(*_SCALINGS, where=lambda node: node in phases or is_near(node))
    found = [_of_product(def_use, each) for each in products]
    found += (_of_cast(context, each) for each in context.operations("cast", where=is_near))
    found += (_of_wave(def_use, each) for each in context.operations("sin", "cos"))
    return (angles for angles in found if angles and angles.unit == unit)


def sides_of(def_use: DefUse, node: Node) -> list[ast.expr]:
    """Returns the two factors of a product; nothing for any other expression."""
    product, operation = product_at(def_use, node), def_use.operation(node)
    if product:
        return [product.left, product.right]
    return operation.args[:2] if operation and operation.name in _SCALINGS else []


def _of_product(def_use: DefUse, product: Evaluation) -> Angles | None:
    context, sides = def_use.context, sides_of(def_use, product.node)
    are_frequencies = [each.facts.meaning == "frequencies" for each in product.operands]
    if not any(are_frequencies) and _ROTARY.search(scope_name(context.module, product.node)):
        # Frequencies that are learned, or are one of several kinds, are known only by their name.
        are_frequencies = ["freqs" in names_of(def_use, side) for side in sides]
        if any(each.facts.meaning == "angles" for each in product.operands) or len(product.operands) != 2:
            return None
    if sorted(are_frequencies) != [False, True] or len(sides) != 2:
        return None
    at = are_frequencies.index(False)
    counts, frequencies = product.operands[at], product.operands[1 - at]
    unit = _unit_of(def_use, sides[at], counts)
    if unit is None or (product.name == "div" and at == 1):
        return None
    size, stored = counts.range.size, frequencies.facts.rounded
    own = Angles(unit, product.node, product.result)
    options = [_at_rounding(context, own, counts.facts.rounded), _if_coarse(own, size)]
    if stored and stored.dtype != "unknown" and _casts_buffers(context, stored):
        options.append(_if_coarse(own._replace(precision=stored.precision, are_frequencies=True), size))
    if product.name in CONTRACTIONS and product.result.dtype == "fp32" and _is_open_to_autocast(context, product.node):
        options.append(_if_coarse(own._replace(precision=Precision("unknown")), size))
    return min(filter(None, options), key=lambda angles: angles.precision.dtype == "unknown", default=None)


def _is_open_to_autocast(context: Context, node: ast.expr) -> bool:
    """Whether it is in a forward pass that only a caller out of view runs, and nothing in its file heeds autocast."""
    module = context.module
    function = module.function_of(node)
    if function is None or "autocast" in module.text or context.callers(function):
        return False
    return any(caller.name == "forward" for caller in callers_of(module, function))


def _unit_of(def_use: DefUse, node: ast.expr, counts: Precision) -> Unit | None:
    meaning = counts.facts.meaning
    if meaning == "positions" or meaning == "timesteps":
        return meaning
    names, scope = names_of(def_use, node), scope_name(def_use.module, node).lower()
    scaled = map(last_name, steps_to(def_use, node, SAME_VALUES | {"mul"})) if _EMBEDS_TIME.search(scope) else ()
    if any(map(_TIME_NAME.match, scaled)):
        return "timesteps"
    return "positions" if _ROTARY.search(scope) and any(map(_POSITION_NAME.match, names)) else None


def _of_cast(context: Context, cast: Evaluation) -> Angles | None:
    facts = cast.result.facts
    is_first = facts.rounded and context.node_at(facts.rounded.place) is cast.node
    if facts.meaning != "angles" or not is_first:
        return None
    return _at_rounding(context, Angles("positions", cast.node, cast.result), facts.rounded)


def _of_wave(def_use: DefUse, wave: Evaluation) -> Angles | None:
    context, given = def_use.context, wave.operands[0]
    facts, operation = given.facts, def_use.operation(wave.node)
    if not facts.is_scaled or facts.meaning not in ("positions", "timesteps", "angles") or not operation:
        return None
    products = _products(def_use, operation.subject) if operation.subject else []
    if any(_is_input(def_use, side) for product in products for side in sides_of(def_use, product.node)):
        return None  # the harmonics of an angle, as in Fourier features
    if facts.meaning == "angles" and not (facts.rounded and context.node_at(facts.rounded.place)):
        return None  # it is judged where the frequencies are applied
    node = next((product.node for product in products if isinstance(product.node, ast.expr)), wave.node)
    angles = Angles("timesteps" if facts.meaning == "timesteps" else "positions", node, given)
    return _at_rounding(context, angles, facts.rounded)


def _at_rounding(context: Context, angles: Angles, rounding: Rounding | None) -> Angles | None:
    """Returns the angles as of their first rounding."""
    if rounding is None:
        return None
    origin = rounding.origin
    is_of_module = origin is not None and origin.place == rounding.place and origin.kind != "tensor"
    node = (None if is_of_module else context.node_at(rounding.place)) or angles.node
    return _if_coarse(
        angles._replace(node=node, precision=rounding.precision, rounded_at=rounding.place), rounding.size
    )


def _if_coarse(angles: Angles, size: float) -> Angles | None:
    precision = coarsest(angles.precision)
    return angles._replace(precision=precision) if precision and size > _SHORT[format_of(precision)] else None


def _casts_buffers(context: Context, rounding: Rounding) -> bool:
    """Whether it rounds a buffer that was made in fp32, which `from_pretrained` and FSDP leave as it is."""
    if rounding.origin is None or rounding.origin.place != rounding.place:
        return True
    module = context.module_at(rounding.place.path)
    call = module.expression_at(rounding.place.span) if module else None
    return rounding.origin.kind == "module" and call is not None and last_name(call) in CASTS


def _products(def_use: DefUse, angles: ast.expr) -> list[Operation]:
    """The products in this function that these angles are joined from."""
    found = []
    pending: list[Node] = [angles]
    for node in pending:
        for source in def_use.sources(node, SAME_VALUES):
            if source.name in ("cat", "stack"):
                pending += (part for part in spread_out(source.args[:1]) if part not in pending)
            elif source.name in _SCALINGS:
                found.append(source)
    return found


def _is_input(def_use: DefUse, operand: ast.expr) -> bool:
    """Whether it is the activation that a module is run on, and so neither positions nor frequencies."""
    function = def_use.module.function_of(operand)
    parameter = def_use.parameter(def_use.root(operand, SAME_VALUES))
    if function is None or parameter is None or function.name != "forward":
        return False
    return parameter.site in function.args.args[1:2] and not re.search("freq|pos|time", parameter.name)
