"""Follows what a value counts, such as positions or pixels, which says how large it gets."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal
from weakref import WeakKeyDictionary

from firstfault_engine.analysis.flow.core.values import NONE, Function, OneOf, Tensor, Unknown, Value, join_all
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import CLAMPS, CONTRACTIONS, JOINS, MULTIPLIES
from firstfault_engine.analysis.precision import Facts, Meaning

_NAMES: dict[Meaning, re.Pattern[str]] = {
    "positions": re.compile(r"(?:^|_)(?:position_ids|pos_ids|cache_position)$"),
    "frequencies": re.compile(r"(?:^|_)(?:inv_?freqs?(?:_expanded)?|frequencies|div_term|inv_timescales)$"),
    "timesteps": re.compile(r"^(?!(?:num|n|max|min|total)_)(?:\w+_)?time_?steps?$"),
    "pixels": re.compile(
        r"^(?!(?:num|n|max|loss|norm\w*)_)(?:\w+_)?(?:b?box(?:es)?|xyxy|xywh|rois)(?:_?[\dab]|_preds?)?$"
    ),
    "log-probabilities": re.compile(r"(?:^|_)(?:log_?probs?|logps)$"),
}
_MASK_NAME = re.compile(r"(?:^|_)masks?$")
_SAME_UNIT = CLAMPS | JOINS | {"add", "sub", "neg", "abs", "where", "masked_fill", "amax", "amin", "relu", "round"}
_CORNER_NAMES = re.compile(r"(\w*_|)([xy])_?(?:2 \1\2_?1|max \1\2_?min)")
_CORNERS = {("2", "0"), ("3", "1"), ("2:", ":2"), ("2:4", ":2"), ("2:4", "0:2")}
_SCALINGS = CONTRACTIONS | {"mul", "div", "outer"}
_NORMALISED = 16  # a value within this has been scaled down, whatever its name
_SMALL_DIVISOR = 8  # a larger or an unknown one is taken to normalise

_lengths: WeakKeyDictionary[ast.AST, frozenset[str]] = WeakKeyDictionary()


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | Literal["mask"] | None:
    """Returns what a variable of this name holds in the field."""
    if _MASK_NAME.search(name):
        return "mask"
    return next((meaning for meaning, pattern in _NAMES.items() if pattern.search(name)), None)


def seeded(name: str, value: Value) -> Value:
    """Returns the value with the meaning that its name has in the field, unless its arithmetic says otherwise."""
    meaning = meaning_of(name)
    if meaning is None:
        return value
    if type(value) is OneOf:
        return join_all(option if option == NONE else seeded(name, option) for option in value.options)
    if not isinstance(value, Tensor | Unknown) or value.facts.range.size <= _NORMALISED:
        return value
    facts = value.facts
    if meaning == "timesteps" and facts.made_by in MULTIPLIES:
        return value  # their embedding, under the same name
    if meaning == "mask":  # it may be additive, so its bounds stay open
        facts = facts._replace(range=facts.range._replace(zero="exact"), made_by="mask") if not facts.made_by else facts
    elif not facts.meaning or (facts.meaning, meaning) == ("positions", "timesteps"):
        facts = facts._replace(meaning=meaning)
    if facts == value.facts:
        return value
    return value._replace(facts=facts) if isinstance(value, Tensor) else replace(value, facts=facts)


def is_side_of_box(node: ast.expr | None, corner: Facts) -> bool:
    """Whether a difference is one of opposite corners, such as `a[:, 2:] - a[:, :2]`, that are not normalised."""
    match node:
        case ast.BinOp(left=ast.Subscript() as far, right=ast.Subscript() as near) if corner.range.size > _NORMALISED:
            last = (each.elts[-1] if isinstance(each, ast.Tuple) else each for each in (far.slice, near.slice))
            return tuple(map(ast.unparse, last)) in _CORNERS
        case ast.BinOp(left=ast.Name(id=far_name), right=ast.Name(id=near_name)) if corner.range.size > _NORMALISED:
            is_activation = "features" in corner.axes  # `x1` and `x2` are also two inputs of a network
            return not is_activation and _CORNER_NAMES.fullmatch(f"{far_name} {near_name}") is not None
    return False


def lengths_in(function: Function) -> frozenset[str]:
    """Returns the names from which a function works out the arguments of `arange`. They hold numbers."""
    node, module = function.node, function.scope.module
    if node not in _lengths:
        has_any = "arange(" in module.source(node)
        calls = [each for each in ast.walk(node) if isinstance(each, ast.Call)] if has_any else []
        pending = [arg for call in calls if last_name(call) == "arange" for arg in call.args]
        for part in pending:
            pending += (part.left, part.right) if isinstance(part, ast.BinOp) else ()
        _lengths[node] = frozenset(part.id for part in pending if isinstance(part, ast.Name))
    return _lengths[node]


def _of_waves(name: str, operands: Sequence[Facts], are_numbers: Sequence[bool]) -> Meaning | None:
    """Returns whether an operation makes or rescales frequencies or angles."""
    meanings = [each.meaning for each in operands]
    if name in ("pow", "exp", "exp2") and meanings[-1] == "positions":
        return "frequencies"
    if name in _SCALINGS and {"positions", "frequencies"} <= set(meanings):
        return "angles"
    counted = [meaning for meaning, is_number in zip(meanings, are_numbers, strict=True) if meaning or not is_number]
    return counted[0] if name in ("mul", "div", "reciprocal") and counted in (["frequencies"], ["angles"]) else None


def meaning_after(name: str, operands: Sequence[Facts], are_numbers: Sequence[bool]) -> tuple[Meaning | None, bool]:
    """Returns what an operation's result counts, and whether another tensor has scaled it."""
    first = operands[0]
    if name in ("log_softmax", "logsigmoid") or (name == "log" and first.made_by in ("softmax", "sigmoid")):
        return "log-probabilities", False
    if name == "sub" and operands[-1].made_by == "logsumexp":
        return "log-probabilities", False
    if name == "cumsum" and first.made_by == "mask":
        return "positions", False
    counting = [each for each in operands if each.meaning]
    if not counting:
        return None, False
    meaning, is_scaled = counting[0].meaning, any(each.is_scaled for each in counting)
    if meaning in ("positions", "frequencies", "angles") and (wave := _of_waves(name, operands, are_numbers)):
        return wave, wave == "angles"
    if any(each.meaning == "frequencies" for each in counting) and name not in _SAME_UNIT:
        is_embedded = name in _SCALINGS and any(each.meaning == "timesteps" for each in counting)
        return ("timesteps", True) if is_embedded else (None, False)
    if name in _SAME_UNIT or (meaning == "positions" and name == "floor_divide"):
        # An activation that positions are added to counts nothing.
        is_diluted = name in ("add", "sub") and any(each.made_by in MULTIPLIES for each in operands if not each.meaning)
        return None if is_diluted and meaning != "pixels" else meaning, is_scaled
    if meaning == "pixels" and (name == "prod" or name == "square" or (name == "mul" and len(counting) == 2)):
        return "areas", False
    if meaning == "pixels" and name == "pow" and operands[-1].range[:2] == (2, 2):
        return "areas", False
    if name in ("sum", "mean", "cumsum") and meaning in ("log-probabilities", "areas"):
        return meaning, False
    if name == "div" and (operands[-1].meaning or not first.meaning):
        return None, False
    if name == "div" and meaning in ("pixels", "areas", "timesteps") and operands[-1].range.size > _SMALL_DIVISOR:
        return None, False
    is_count = meaning in ("positions", "timesteps")
    if name in ("mul", "div") or (is_count and (name == "outer" or (name in CONTRACTIONS and not is_scaled))):
        others = [
            each for each, is_number in zip(operands, are_numbers, strict=True) if not (each.meaning or is_number)
        ]
        return meaning, is_scaled or any(each.made_by != "mask" for each in others)
    return None, False
