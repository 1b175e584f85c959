"""Tells whether the masks of a chain surely hide their keys, and whether they can hide all keys of a query."""

import ast
from itertools import dropwhile

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import helper_of
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.operator_table import CASTS, VIEWS
from firstfault_engine.analysis.precision import FP16_MAX
from firstfault_rules.lint._attention.fill_values import is_huge_and_finite
from firstfault_rules.lint.attention_overflow.sdpa.chain import Chain, Step
from firstfault_rules.lint.attention_overflow.sdpa.triangles import triangle_of

_LEAST_SCALE_OF_A_FILL = 1e-6  # it leaves a gap of 1,000, and exp(-1000) is 0 in every dtype
_MIXING = {"add", "sub", "mul", "masked_fill", "where", "full", "full_like", "new_full"}
_FINITE = {"layer", "linear", "embedding", "Parameter", "arange", "sigmoid", "tanh", "randn", "rand", "zeros", "ones"}


def survives_scaling(def_use: DefUse, chain: Chain, mask: Step) -> bool:
    """Whether the scales after a mask keep its sign and leave it large. A learned one may be zero or negative."""
    least = 1.0
    for step in dropwhile(lambda step: step is not mask, chain.steps):
        if step.kind == "scale":
            numbers = def_use.numbers(step.operand) or [1.0]
            if min(numbers) <= 0 or kind_of(def_use, step.operand) == "uniform":
                return False
            least *= 1 / max(numbers) if step.is_inverse else min(numbers)
    return least >= _LEAST_SCALE_OF_A_FILL


def may_hide_rows(def_use: DefUse, masks: list[Step]) -> bool:
    """Whether a query can lose all its keys. Not so with only causal triangles and biases that mask nothing."""
    return not all(triangle_of(def_use, step) or is_plain_bias(def_use, step) for step in masks)


def competes_with_other_masks(def_use: DefUse, step: Step, masks: list[Step]) -> bool:
    """Whether it adds a finite value, and another mask may hide all other keys, as causality does left padding.

    The fused kernels keep each row's logsumexp for the backward pass, and beside -1e9 that has lost its sum.
    """
    others = (other for other in masks if other is not step and not is_plain_bias(def_use, other))
    return step.kind == "bias" and any(others) and _holds_finite_fill(def_use, step.operand)


def _holds_finite_fill(def_use: DefUse, bias: ast.expr | None) -> bool:
    pending = [bias] if bias else []
    for value in pending:
        sources = (source for source in def_use.sources(value, VIEWS | CASTS) if source.name in _MIXING)
        pending += (part for source in sources for part in source.args if part not in pending)
    return any(is_huge_and_finite(def_use, value) for value in pending)


def is_plain_bias(def_use: DefUse, step: Step) -> bool:
    """Whether it adds something learned or made of positions, and no mask."""
    return step.kind == "bias" and step.operand is not None and _is_moderate(def_use, step.operand, set())


def _is_moderate(def_use: DefUse, value: Node, seen: set[Node]) -> bool:
    for origin in def_use.origins(value, (VIEWS - {"pad"}) | CASTS | {"abs", "neg"}):
        if origin is None:
            return False
        if origin in seen:
            continue
        seen.add(origin)
        operation = def_use.operation(origin)
        if numbers := def_use.numbers(origin) if isinstance(origin, ast.expr) else []:
            is_moderate = max(map(abs, numbers)) < FP16_MAX
        elif operation and operation.name in ("add", "sub", "mul"):
            is_moderate = all(_is_moderate(def_use, each, seen) for each in operation.args)
        elif helper := helper_of(def_use, origin):
            results = [node.value for node in ast.walk(helper.function) if isinstance(node, ast.Return)]
            is_moderate = all(result and _is_moderate(helper.def_use, result, seen) for result in results)
        else:
            is_moderate = isinstance(origin, ast.Compare) or (operation is not None and operation.name in _FINITE)
        if not is_moderate:
            return False
    return True
