"""singular-gradient: a root at 0 or an arc cosine at 1, whose slope is infinite, on the way to a loss."""

import ast
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.operator_table import MULTIPLIES
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.unavailable import Inapplicable, offered_as, require, require_torch
from firstfault_engine.model.findings import Fix, Offer
from firstfault_rules.lint._norms.statistics import divides
from firstfault_rules.lint._stability.batches import is_of_batch
from firstfault_rules.lint._stability.gradients import feeds_loss, is_differentiated, is_in_loss
from firstfault_rules.lint._stability.logits import is_cosine
from firstfault_rules.lint._stability.squares import is_cancelling, is_sum_of_squares
from firstfault_rules.lint._stability.stable_forms import TITLE, Formula
from firstfault_rules.lint._stability.steps import Step, calls_named, roots

_AT_ZERO = "Where this is 0, as for equal points or padding, its slope is infinite and the gradients can be NaN."
_EPS_OUTSIDE = " An eps that is added after the root does not prevent that."
_AT_ONE = "Where two directions agree the cosine is 1, or rounds beyond it, and the gradients here can be NaN."


def check(context: Context) -> None:
    def_use = DefUse(context)
    for root in roots(def_use):
        root = root._replace(looks_far=is_in_loss(def_use, root.node))
        if _is_sine(root):
            _check_angle(context, root)
        elif _can_be_zero(root):
            _check_root(context, root)
    for arc in calls_named(def_use, "acos", "arccos", "asin", "arcsin", looks_far=True):
        if _can_be_one(arc, arc.args[0]):
            _check_angle(context, arc)


def _check_root(context: Context, root: Step) -> None:
    is_guarded_late = _is_guarded_late(root)
    is_trained = feeds_loss(root.def_use, root.operation.node)
    is_expected = is_guarded_late or any(maker.name in ("clamp", "clamp_min") for maker in root.before())
    if not (is_trained or is_expected) or not is_differentiated(root):
        return
    operand = context.precision(root.args[0])
    if operand.learned or operand.range.zero == "never" or _is_constant(root):
        return
    if not is_of_batch(root.def_use, root.args[0]):
        message = _AT_ZERO + (_EPS_OUTSIDE if is_guarded_late else "")
        is_likely = is_trained and not context.is_side_code and not _is_length_of_features(root)
        is_likely = is_likely and feeds_loss(root.def_use, root.operation.node, callers=1)
        context.report(root.node, message, None, _fixes(root), severity=None if is_likely else "hint")


def _is_length_of_features(root: Step) -> bool:
    """Whether it is the length of what a layer gives, which nothing is seen to set to zero."""
    squares = [inner for total in root.before() if total.name in ("sum", "mean") for inner in total.before()]
    vectors = [each.def_use.context.precision(each.args[0]) for each in squares if each.name == "square"]
    return bool(vectors) and all(each.facts.made_by in MULTIPLIES for each in vectors)


def _check_angle(context: Context, step: Step) -> None:
    if feeds_loss(step.def_use, step.operation.node) and is_differentiated(step):
        context.report(step.node, f"{_AT_ONE} Clamp it short of 1.")


def _can_be_zero(root: Step) -> bool:
    makers = root.before()
    if makers and all(map(_floors_at_zero, makers)):
        return all(is_sum_of_squares(each, each.args[0]) or is_cancelling(each, each.args[0]) for each in makers)
    return is_sum_of_squares(root, root.args[0]) or (bool(makers) and all(maker.name == "abs" for maker in makers))


def _floors_at_zero(step: Step) -> bool:
    if step.name in ("max", "maximum") and len(step.args) == 2:
        return any(floor.name in ("zeros", "zeros_like", "new_zeros") for floor in step.before(step.args[1]))
    if step.name in ("clamp", "clamp_min"):
        return literal(step.operation.argument(1, "min")) == 0
    return False  # `relu` passes no gradient at 0, where a clamp passes it all


def _is_guarded_late(root: Step) -> bool:
    """Whether its author expects a zero, and guards only the division by the root."""
    uses = (use for _, use in root.def_use.consumers(root.operation.node) if use)
    return any(use.name in ("add", "clamp", "clamp_min") and divides(root.def_use, use.node) for use in uses)


def _is_constant(root: Step) -> bool:
    """Whether all that goes into it is detached, or is a target."""
    pending: list[ast.expr] = [root.args[0]]
    for node in pending:
        for origin in root.def_use.origins(node):
            operation = root.def_use.operation(origin)
            if operation and operation.name in ("detach", "shape", "size", "arange", "linspace", "meshgrid"):
                continue
            if operation and not operation.is_layer:
                given = operation.args[:1] if operation.name == "getitem" else operation.args
                pending += (arg for arg in given if arg not in pending)
            elif literal(origin) is None and not _is_target(origin or node):
                return False
    return True


def _is_target(node: ast.AST) -> bool:
    words = set(getattr(node, "id", "").lower().split("_"))
    return getattr(node, "attr", "") in ("data", "grad") or not words.isdisjoint(
        ("target", "targets", "gt", "label", "labels", "true")
    )


def _is_sine(root: Step) -> bool:
    """Whether it is `sqrt(1 - cos**2)` of a cosine in 16 bits, which is 1 for all angles below 1 degree."""
    for difference in root.before():
        squared = difference.complemented()
        for square in difference.before(squared) if squared else ():
            if square.name == "square" and _can_be_one(square._replace(looks_far=True), square.args[0]):
                cosine = square.def_use.context.precision(square.args[0])
                return cosine.dtype == "fp16" or cosine.can_be_bf16
    return False


def _can_be_one(step: Step, operand: ast.expr) -> bool:
    makers = step.before(operand)
    return bool(makers) and all(
        is_cosine(maker) or (maker.name == "clamp" and maker.number(maker.operation.argument(2, "max")) == 1)
        for maker in makers
    )


def _fixes(root: Step) -> Iterator[Offer]:
    yield _norm_fix(root)


@offered_as(TITLE)
def _norm_fix(root: Step) -> Fix:
    if root.name != "sqrt" or [maker.name for maker in root.before()] != ["sum"]:
        raise Inapplicable
    require_torch(root.def_use.context, (1, 9), "vector_norm")
    formula = Formula(root)
    total = formula.inner(root.args[0], "sum")
    square = formula.inner(total.args[0], "square")
    vector = square.args[0]
    is_pure = square.operation.name != "mul" or not any(isinstance(part, ast.Call) for part in ast.walk(vector))
    require(is_pure, "its two factors may differ")
    require(root.def_use.context.precision(vector).dtype != "other", "vector_norm takes no integers")
    new = formula.call("linalg.vector_norm", formula.text(vector) + formula.axes(total))
    return formula.fix("vector_norm", [new], vector, "activation")


RULE = Rule(
    name="singular-gradient",
    summary="A root that can be 0, or an arc cosine that can be at 1, gives a loss NaN gradients, in any dtype.",
    explanation="""\
Flags the root, or another power below 1, of a sum of squares, a variance or a magnitude, where a gradient comes back \
to it from a loss. Likewise `acos` and `asin` of a cosine or of a value that is clamped at exactly 1, and \
`sqrt(1 - cos**2)` in 16 bits.

The value is finite, so the loss looks healthy. The slope is infinite, and times the zero slope of the square it is \
NaN. One pair of equal points or one padded row makes every weight NaN at the next step. An eps after the root does \
not help, and gets a hint even where no loss is in sight. So does the length of what a layer gives, which is seldom \
0, and a root that is more than one call away from the loss, or is in an example or a vendored package.

Not flagged: an eps or a positive clamp under the root; `norm` and `std`, which define the gradient at 0; weights, \
targets, detached values and a batch before any layer; metrics, optimizers, tests and code under `no_grad`.

The fix calls `torch.linalg.vector_norm`, whose gradient at 0 is 0.""",
    bad="""\
import torch

points = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
wanted = torch.tensor([[1.0, 2.0], [0.0, 0.0]])
loss = (points - wanted).pow(2).sum(dim=1).sqrt().mean()
loss.backward()
result = points.grad  # the first row is NaN
""",
    good="""\
import torch

points = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
wanted = torch.tensor([[1.0, 2.0], [0.0, 0.0]])
loss = torch.linalg.vector_norm(points - wanted, dim=1).mean()
loss.backward()
result = points.grad
""",
    check=check,
    needles=("sqrt", "pow", "**", "cos(", "sin("),
)
