"""exp-overflow: a softplus, logsumexp, softmax or sigmoid that is written out with `exp`."""

import ast
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.unavailable import Inapplicable, offered_as, require
from firstfault_engine.model.findings import Fix, Offer, Severity
from firstfault_rules.lint._stability.gradients import feeds_loss, is_differentiated, is_in_loss
from firstfault_rules.lint._stability.logits import largest
from firstfault_rules.lint._stability.stable_forms import TITLE, Formula
from firstfault_rules.lint._stability.steps import LOGS, Step, addends, are_alike, calls_named, operators, step_of

_SUMS = ("sum", "mean", "cumsum", "reduce")
_SETS_UP = re.compile(r"init|reset")
_OVERFLOWS_FROM = {"fp16": 11.09, "fp32": 88.7}
_OUTCOMES = {
    "softplus": "and so is the logarithm",
    "logsumexp": "and so is the logarithm of the sum",
    "softmax": "and the softmax NaN. No maximum is subtracted first",
    "sigmoid": "and the sigmoid or its gradient NaN",
    "log-cosh": "and so is the logarithm",
    "inverse softplus": "and so is the logarithm. `x + log(-expm1(-x))` is the same, and stays finite",
    "tanh": "and the quotient NaN. `tanh` stays finite",
}


class Form(NamedTuple):
    name: Literal["softplus", "logsumexp", "softmax", "sigmoid", "log-cosh", "inverse softplus", "tanh"]
    outer: Step  # the logarithm or the division
    exponentials: list[Step]


def check(context: Context) -> None:
    def_use = DefUse(context)
    for form in _find_forms(def_use):
        if _is_chosen_by_where(form.outer):
            continue
        for exp in form.exponentials:
            exp = exp._replace(looks_far=True, depth=0)
            precision = exp.precision
            limit = _OVERFLOWS_FROM["fp16" if precision.dtype == "fp16" else "fp32"]
            size = largest(exp, exp.args[0], either_sign=exp.name == "cosh")
            if size > limit and is_differentiated(exp):
                needs_fp16 = size <= _OVERFLOWS_FROM["fp32"]
                where = " in fp16" if precision.dtype == "fp16" else ""
                message = f"This can overflow: beyond {limit}{where}, `{exp.name}` is Inf, {_OUTCOMES[form.name]}."
                severity: Severity | None = "hint" if _is_mostly_small(form, exp) else None
                context.report(exp.node, message, precision if needs_fp16 else None, _fixes(form), severity=severity)
                break


def _is_mostly_small(form: Form, exp: Step) -> bool:
    """Whether real code seldom gives this exponential an argument that is large enough."""
    def_use = exp.def_use
    if form.name == "inverse softplus":  # it turns a small setting into a parameter's first value
        return not feeds_loss(def_use, form.outer.operation.node)
    if exp.precision.dtype == "fp16":
        return False
    if form.name == "softmax":  # the taps of a kernel, or weights by distance
        scaled = def_use.root(exp.args[0], {"mul", "div"})
        return def_use.context.is_side_code or isinstance(scaled, ast.UnaryOp)
    hurts_only_gradients = form.name == "sigmoid" and literal(form.outer.args[0]) == 1
    return def_use.context.is_side_code or (hurts_only_gradients and not is_in_loss(def_use, exp.node))


def _find_forms(def_use: DefUse) -> Iterator[Form]:
    module = def_use.module
    scopes = {module.function_of(step.node) for step in calls_named(def_use, "exp", "expm1", "cosh")}
    if not scopes:
        return
    for log in calls_named(def_use, *LOGS, "log1p"):
        if module.function_of(log.node) in scopes:
            yield from _forms_of_log(log)
    for node in (*operators(def_use, ast.Div), *module.calls("div", "div_")):
        if module.function_of(node) in scopes and (step := step_of(def_use, node)) and len(step.args) == 2:
            yield from _forms_of_quotient(step)


def _forms_of_log(log: Step) -> Iterator[Form]:
    terms = list(addends(log, log.args[0]))
    if powers := _less_one(log, log.args[0]):
        function = log.def_use.module.function_of(log.node)
        if log.name != "log1p" and not _SETS_UP.search(getattr(function, "name", "init")):
            yield Form("inverse softplus", log, powers)
    if any(sign < 0 for sign, _, _ in terms):
        return
    plain = [exp for _, step, term in terms for exp in _exponentials(step, term)]
    summed = [exp for _, step, term in terms for exp in _summed_exponentials(step, term)]
    if summed or len(plain) > 1:
        yield Form("logsumexp", log, plain + summed)
    elif plain and (log.name == "log1p" or any(literal(term) == 1 for _, _, term in terms)):
        yield Form("softplus", log, plain)
    elif hyperbolic := [step for step in log.before() if step.name == "cosh"]:
        yield Form("log-cosh", log, hyperbolic)


def _less_one(step: Step, operand: ast.expr) -> list[Step]:
    """Returns the exponentials of `exp(x) - 1` and `expm1(x)`."""
    match list(addends(step, operand)):
        case [(1, taker, power), (-1, _, one)] if literal(one) == 1:
            return _exponentials(taker, power)
    return [inner for inner in step.before(operand) if inner.name == "expm1"]


def _forms_of_quotient(quotient: Step) -> Iterator[Form]:
    above = _exponentials(quotient, quotient.args[0])
    differences = [inner for inner in quotient.before() if inner.name == "sub"]
    rising = [exp for inner in differences for exp in _exponentials(inner, inner.args[0])]
    if not above and not rising and literal(quotient.args[0]) != 1:
        return
    terms = [(step, term) for sign, step, term in addends(quotient, quotient.args[1]) if sign > 0]
    plain = [exp for step, term in terms for exp in _exponentials(step, term)]
    if rising:
        if len(terms) == 2 and any(are_alike(one.args[0], other.args[0]) for one in rising for other in plain):
            yield Form("tanh", quotient, rising)
        return
    summed = [exp for step, term in terms for exp in _summed_exponentials(step, term)]
    if above and (summed or len(plain) > 1):
        yield Form("softmax", quotient, above)
    is_logistic = len(plain) == 1 and not summed and any(literal(term) == 1 for _, term in terms)
    # 1 / (1 + Inf) is rightly 0, so only its gradient suffers.
    if is_logistic and (above or feeds_loss(quotient.def_use, quotient.operation.node)):
        yield Form("sigmoid", quotient, above or plain)


def _exponentials(step: Step, operand: ast.expr) -> list[Step]:
    """Returns the exponentials that an operand is, or is a masked or weighted copy of."""
    found = []
    for inner in step.before(operand):
        if inner.name == "exp":
            found.append(inner)
        elif inner.name in ("mul", "masked_fill", "diag", "diagonal"):
            found += (exp for arg in inner.args[:2] for exp in _exponentials(inner, arg))
    return found


def _summed_exponentials(step: Step, operand: ast.expr) -> list[Step]:
    makers = step.before(operand)
    makers += [inner for maker in makers if _is_floor(maker) for inner in maker.before()]
    sums = (inner for inner in makers if inner.name in _SUMS)
    return [exp for total in sums for exp in _exponentials(total, total.args[0])]


def _is_floor(step: Step) -> bool:
    """Whether it is a clamp from below alone, which lets Inf pass."""
    return step.name == "clamp_min" or (step.name == "clamp" and step.operation.argument(2, "max") is None)


def _is_chosen_by_where(outer: Step) -> bool:
    """Whether another formula stands in for large inputs."""
    return any(use and use.name in ("where", "setitem") for _, use in outer.def_use.consumers(outer.operation.node))


def _fixes(form: Form) -> Iterator[Offer]:
    yield _stable_fix(form)


@offered_as(TITLE)
def _stable_fix(form: Form) -> Fix:
    outer = form.outer
    if form.name in ("log-cosh", "inverse softplus", "tanh"):
        raise Inapplicable
    require(outer.name in ("log", "log1p", "div") and not outer.operation.keywords, "it has another base or options")
    formula = Formula(outer)
    if form.name == "softplus":
        power = outer.args[0] if outer.name == "log1p" else formula.beside_one(outer.args[0])
        logits = formula.inner(power, "exp").args[0]
        return formula.fix("softplus", [formula.call("nn.functional.softplus", formula.text(logits))], logits)
    if form.name == "sigmoid":
        logits = formula.inner(formula.beside_one(outer.args[1]), "exp").args[0]
        # CUDA's autocast gives fp32 for an exponential, but not for a sigmoid.
        require(not outer.precision.autocast, "under autocast the result would no longer be fp32")
        is_inverse = literal(outer.args[0]) == 1
        require(is_inverse or _has_power(formula, outer.args[0], logits), "its two exponentials differ")
        given = formula.negated(logits) if is_inverse else formula.text(logits)
        return formula.fix("sigmoid", [formula.call("sigmoid", given)], logits)
    require(outer.name != "log1p", "it has further terms")
    total = formula.inner(outer.args[-1], "sum")
    logits = formula.inner(total.args[0], "exp").args[0]
    axis = require(total.operation.argument(1, "dim", "axis"), "the sum names no axis")
    options = formula.axes(total)
    if form.name == "logsumexp":
        return formula.fix("logsumexp", [formula.call("logsumexp", formula.text(logits) + options)], logits)
    require(_has_power(formula, outer.args[0], logits), "its two exponentials differ")
    is_kept = literal(total.operation.argument(2, "keepdim", "keepdims")) is True
    require(is_kept and isinstance(literal(axis), int), "the sum is not over one axis that it keeps")
    return formula.fix(
        "softmax", [formula.call("softmax", f"{formula.text(logits)}, dim={formula.text(axis)}")], logits
    )


def _has_power(formula: Formula, node: ast.expr, logits: ast.expr) -> bool:
    own = formula.inner(node, "exp").args[0]
    is_pure = own is logits or not any(isinstance(part, ast.Call) for part in ast.walk(own))
    return is_pure and are_alike(own, logits) and formula.text(own) == formula.text(logits)


RULE = Rule(
    name="exp-overflow",
    summary="A softplus, logsumexp, softmax or sigmoid that is written out with `exp` overflows, in any dtype.",
    explanation="""\
Flags `log(1 + exp(x))`, `log(sum(exp(x)))`, `exp(x) / sum(exp(x))`, `exp(x) / (1 + exp(x))`, `log(cosh(x))` and a \
`tanh` made of exponentials, where nothing bounds x. `1 / (1 + exp(-x))` has the right value but a NaN gradient, and \
is flagged on the way to a loss. So is the inverse softplus, `log(exp(x) - 1)`, which elsewhere gets a hint.

`exp` is Inf beyond 88.7 in fp32 and bf16, and beyond 11.09 in fp16, although the result of the whole formula is small.

Not flagged: a subtracted maximum, a clamp, `-abs(x)` and log-probabilities; similarities over a temperature, unless \
that is so low that their dtype overflows, as 0.07 is in fp16; metrics, tests and code under `no_grad`.

The fix calls `softplus`, `logsumexp`, `softmax` or `sigmoid`.""",
    bad="""\
import torch

margins = torch.tensor([2.0, 100.0], requires_grad=True)
result = torch.log(1 + torch.exp(margins))  # the second is Inf
""",
    good="""\
import torch
import torch.nn.functional as F

margins = torch.tensor([2.0, 100.0], requires_grad=True)
result = F.softplus(margins)
""",
    check=check,
    needles=("exp(", "exp_(", "expm1(", "cosh("),
)
