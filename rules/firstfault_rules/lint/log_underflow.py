"""log-underflow: the logarithm of a probability that rounds to 0."""

import ast
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.rewrite import Piece
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require
from firstfault_engine.model.findings import Fix, Offer
from firstfault_rules.lint._stability.gradients import is_differentiated
from firstfault_rules.lint._stability.logits import largest
from firstfault_rules.lint._stability.stable_forms import TITLE, Formula
from firstfault_rules.lint._stability.steps import LOGS, MOVES, Step, are_alike, calls_named

_SQUASHES = re.compile(r"(?i)sigmoid|softmax|tanh")
# The size of logit from which the result is exactly 0, or exactly 1, in fp32, fp16 and bf16.
_ZERO_FROM = {"sigmoid": (89, 17, 89), "softmax": (104, 17, 93)}
_ONE_FROM = {"sigmoid": (17, 8, 6), "softmax": (17, 8, 6), "tanh": (9, 4.5, 3.5)}


class Saturation(NamedTuple):
    """A sigmoid, softmax or tanh whose result, or whose distance from 1, is the argument of a logarithm."""

    step: Step
    is_complement: bool

    @property
    def limit(self) -> float:
        precision = self.step.precision
        limits = (_ONE_FROM if self.is_complement else _ZERO_FROM)[self.step.name]
        return min(
            limits[0],
            limits[1] if precision.dtype == "fp16" else math.inf,
            limits[2] if precision.can_be_bf16 else math.inf,
        )

    @property
    def is_reached(self) -> bool:
        step = self.step
        size = largest(step, step.args[0], either_sign=True) if step.args else math.inf
        return size * (2 if step.name == "softmax" else 1) >= self.limit


def check(context: Context) -> None:
    def_use = DefUse(context)
    looks_far = _SQUASHES.search(context.module.text) is not None or len(context.files_on_runs) > 1
    for log in calls_named(def_use, *LOGS, "log1p", looks_far=looks_far):
        if log.name == "log1p":
            found = [
                each for step in log.before() if step.name == "neg" for each in _saturations(step, step.args[0], True)
            ]
        else:
            found = _saturations(log, log.args[0], False)
        saturation = next((each for each in found if each.is_reached), None)
        if saturation and not _skips_zeros(log) and is_differentiated(log):
            place = saturation.step.precision.facts.made_at
            is_near = saturation.step.def_use is def_use and saturation.step.node.lineno == log.node.lineno
            related = [context.related(place, f"the {saturation.step.name}")] if place and not is_near else []
            context.report(log.node, _message(saturation), None, _fixes(log, saturation), related)


def _skips_zeros(log: Step) -> bool:
    """Whether it is `log(p[p > 0])`."""
    def_use = log.def_use
    return any(
        isinstance(test, ast.Compare) and are_alike(test.left, part.args[0])
        for part in def_use.sources(log.args[0])
        if part.name == "getitem"
        for test in def_use.origins(part.args[1])
    )


def _saturations(step: Step, operand: ast.expr, is_complement: bool) -> list[Saturation]:
    """Returns what can make an operand 0, or else 1. Nothing if one of the ways to it is guarded."""
    found = [_saturations_of(inner, is_complement) for inner in step.before(operand)]
    return [each for some in found for each in some] if all(found) else []


def _saturations_of(step: Step, is_complement: bool) -> list[Saturation]:
    name, args = step.name, step.args
    if name in (_ONE_FROM if is_complement else _ZERO_FROM):
        return [Saturation(step, is_complement)]
    if whole := step.complemented():
        return _saturations(step, whole, not is_complement)
    if name == "square" or (name == "sum" and all(inner.name == "mul" for inner in step.before())):  # with a one-hot
        return _saturations(step, args[0], is_complement) if args else []
    if name == "div" and not is_complement and len(args) == 2:
        found_above = _saturations(step, args[0], False)
        return found_above if found_above and step.number(args[1]) else []
    if is_complement or name not in ("mul", "add", "where"):
        return []
    found = [_saturations(step, arg, False) for arg in args if literal(arg) is None or name == "add"]
    # A product needs one factor to be 0. `p * t + (1 - p) * (1 - t)` and `where` choose between their two sides.
    one_hots = sum(inner.name == "one_hot" for arg in args for inner in step.before(arg)) if name == "add" else 0
    is_zero = name == "mul" or sum(map(bool, found)) + one_hots == 2
    return [each for some in found for each in some] if is_zero else []


def _message(saturation: Saturation) -> str:
    name, limit = saturation.step.name, saturation.limit
    if saturation.is_complement:
        when = f"one logit leads by about {limit:g}" if name == "softmax" else f"its input passes about {limit:g}"
    else:
        when = (
            f"a logit trails the largest by about {limit:g}"
            if name == "softmax"
            else f"its input is below about -{limit:g}"
        )
    cause = f"the {name} rounds to {saturation.is_complement:d} once {when}"
    return f"This logarithm can be -inf, with NaN gradients: {cause}."


def _fixes(log: Step, saturation: Saturation) -> Iterator[Offer]:
    if saturation.step.name == "sigmoid" or not saturation.is_complement:
        yield _stable_fix(log, saturation)


@offered_as(TITLE)
def _stable_fix(log: Step, saturation: Saturation) -> Fix:
    require(log.name in ("log", "log1p"), "the logarithm has another base")
    formula, operand = Formula(log), log.args[0]
    if log.name == "log1p":
        operand = formula.inner(operand, "neg").args[0]
    elif saturation.is_complement:
        operand = require(formula.inner(operand, "sub").complemented(), "it has further terms")
    whole = log.def_use.root(operand, MOVES)
    squash = formula.inner(whole, saturation.step.name)
    logits = squash.args[0]
    if squash.name == "softmax":
        options = [formula.text(arg) for arg in squash.args]
        options += (f"{key}={formula.text(value)}" for key, value in squash.operation.keywords.items())
        require(
            "**" not in squash.operation.keywords and "axis" not in squash.operation.keywords,
            "the softmax has other options",
        )
        function, new = "log_softmax", formula.call("nn.functional.log_softmax", ", ".join(options))
    elif log.precision.autocast:  # CUDA's autocast gives fp32 for a logarithm and a softplus, but not for logsigmoid
        given = formula.text(logits) if saturation.is_complement else formula.negated(logits)
        function, new = "softplus", f"(-{formula.call('nn.functional.softplus', given)})"
    else:
        given = formula.negated(logits) if saturation.is_complement else formula.text(logits)
        function, new = "logsigmoid", formula.call("nn.functional.logsigmoid", given)
    pieces: list[Piece] = [new]
    if whole is not operand:
        formula.text(operand)
        formula.rewrite.replace(whole, new)
        pieces = [formula.rewrite.text(operand)]
        require(
            log.def_use.module.statement_of(whole) is log.def_use.module.statement_of(log.node),
            "it is indexed in another statement",
        )
    return formula.fix(function, pieces, logits)


RULE = Rule(
    name="log-underflow",
    summary="The logarithm of a softmax or a sigmoid is -inf once the model is confident, in any dtype.",
    explanation="""\
Flags `log` of a softmax or a sigmoid, of one minus either, and of `1 - tanh(x)**2`, also where another function or \
a layer computes the probability, and where a target picks one out.

In fp32, `1 - sigmoid(x)` is exactly 0 from x = 17 on, and a softmax once a logit trails by 104. In fp16, 8 and 17 \
are enough. The loss is then Inf, and every gradient NaN.

Not flagged: an added eps or a clamp (`eps-underflow` checks those); logits that are bounded, or are parameters; \
metrics, tests and code under `no_grad`.

The fix calls `log_softmax` or `logsigmoid`, which never form the probability.""",
    bad="""\
import torch

logits = torch.tensor([2.0, 20.0], requires_grad=True)
result = -torch.log(1 - torch.sigmoid(logits))  # the second is Inf
""",
    good="""\
import torch
import torch.nn.functional as F

logits = torch.tensor([2.0, 20.0], requires_grad=True)
result = -F.logsigmoid(-logits)
""",
    check=check,
    needles=("log(", "log_(", "log1p", "log2(", "log10("),
)
