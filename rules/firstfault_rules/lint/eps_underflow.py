"""eps-underflow: a guard against zero that is itself zero in fp16."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.operator_table import CASTS, VIEWS
from firstfault_engine.analysis.precision import ROUNDS_TO_ZERO
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.limits import bound_in_fp16
from firstfault_engine.fixes.rewriting.portability import can_call_finfo
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require
from firstfault_engine.fixes.rewriting.upcasting import split_off, tensor_of
from firstfault_engine.model.findings import Fix, Offer
from firstfault_rules.lint._norms.statistics import divides, squares_under

_FP16_TINY = "6.1e-5"
_FP32_TINY = 2.0**-126  # a smaller eps would be raised in fp32 too
_SIZES = frozenset({"norm", "vector_norm", "std", "sum", "amax"})
_POSITIVE = frozenset({"softmax", "sigmoid", "exp", "softplus", "topk"})  # their sums are not zero in practice
_EPS_ARGUMENT = {"clamp": (1, "min"), "clamp_min": (1, "min"), "add": (1, "other"), "normalize": (3, "eps")}


class Guard(NamedTuple):
    operation: Operation
    tensor: ast.expr
    eps: ast.expr


def check(context: Context) -> None:
    def_use = DefUse(context)
    for guard in _find_guards(def_use):
        node = guard.operation.node
        eps = next((number for number in def_use.numbers(guard.eps) if 0 < number <= ROUNDS_TO_ZERO), None)
        if eps is None or kind_of(def_use, guard.tensor) or not isinstance(node, ast.expr):
            continue
        is_logged = any(use and use.name in ("log", "log2", "log10") for _, use in def_use.consumers(node))
        is_harmful = is_logged or guard.operation.name == "normalize" or _divides_by_size(def_use, guard)
        if is_harmful and not (precision := context.precision(node)).learned:
            outcome = "the logarithm of a zero is -inf" if is_logged else "a zero gives Inf or NaN"
            message = f"{eps:g} rounds to 0 in fp16, so it guards nothing: {outcome}."
            context.report(guard.eps, message, precision, _fixes(def_use, guard))


def _divides_by_size(def_use: DefUse, guard: Guard) -> bool:
    """Whether the divisor is a norm, a spread or a count, which padding or a constant row makes exactly zero."""
    for size in def_use.sources(guard.tensor, VIEWS | CASTS | {"sqrt"}):
        if size.name not in _SIZES or not size.args:
            continue
        # A hand-written norm is variance-overflow's to report, and its fix moves the eps to fp32 too.
        if not isinstance(size.node, ast.expr) or squares_under(def_use, size.node):
            continue
        terms = def_use.origins(size.args[0], VIEWS | CASTS | {"mul"}) if size.name == "sum" else []
        is_of_weights = any(def_use.name_of(term) in _POSITIVE for term in terms)
        if not is_of_weights and not _is_unpacked(def_use, size.args[0]):
            return divides(def_use, guard.operation.node)
    return False


def _is_unpacked(def_use: DefUse, node: ast.expr) -> bool:
    """Whether it is unpacked, as from `weights, experts = scores.topk(k)`."""
    bindings = def_use.bindings(node) if isinstance(node, ast.Name) else ()
    return any(def_use.name_of(binding.unpacked) in _POSITIVE for binding in bindings)


def _find_guards(def_use: DefUse) -> Iterator[Guard]:
    module = def_use.module
    for node in module.nodes(ast.BinOp):
        if isinstance(node.op, ast.Add):
            for tensor, eps in ((node.left, node.right), (node.right, node.left)):
                if _looks_small(eps) and (operation := def_use.operation(node)):
                    yield Guard(operation, tensor, eps)
    for operation in filter(None, map(def_use.operation, module.calls(*_EPS_ARGUMENT, "clip", "clamp_", "add_"))):
        given = operation.argument(*_EPS_ARGUMENT[operation.name]) if operation.name in _EPS_ARGUMENT else None
        if given and operation.subject and _looks_small(given):
            yield Guard(operation, operation.subject, given)


def _looks_small(node: ast.expr) -> bool:
    """Whether it looks like an eps. Only these are looked up, which spares the analysis nearly every sum."""
    if isinstance(node, ast.Name | ast.Attribute):
        name = (node.id if isinstance(node, ast.Name) else node.attr).lower()
        return ("eps" in name and "steps" not in name) or "tiny" in name or "small" in name
    return isinstance(number := literal(node), float) and 0 < number <= ROUNDS_TO_ZERO


def _fixes(def_use: DefUse, guard: Guard) -> Iterator[Offer]:
    yield _finfo_fix(def_use, guard)


@offered_as("Raise the eps")
def _finfo_fix(def_use: DefUse, guard: Guard) -> Fix:
    rewrite = Rewrite(def_use, guard.eps)
    tensor = tensor_of(def_use, guard.tensor)
    whole = def_use.root(tensor, {"norm", "sum", "mean", "std", "abs", "amax", "sqrt"})
    source = whole if isinstance(whole, ast.Name) else tensor
    precision = def_use.context.precision(source)
    needs_floats = guard.operation.name == "normalize" or def_use.name_of(tensor) in ("norm", "std")
    require(
        needs_floats or (precision.dtype == "fp16" and not precision.is_assumed),
        "the tensor may hold integers, for which `torch.finfo` raises",
    )
    dtype = f"{split_off(rewrite, source, 'value')}.dtype"
    if can_call_finfo(def_use, guard.eps) and min(def_use.numbers(guard.eps)) >= _FP32_TINY:
        limit = f"{rewrite.names.library('torch.finfo')}({dtype}).tiny"
        rewrite.replace(guard.eps, f"{rewrite.names.builtin('max')}(", guard.eps, f", {limit})")
    else:
        bound_in_fp16(rewrite, guard.eps, dtype, "max", _FP16_TINY)
    title = "Raise the eps to the smallest normal value of the tensor's dtype"
    guarded = guard.operation.node
    result = next((use.node for _, use in def_use.consumers(guarded) if use and use.name in ("div", "log")), guarded)
    proof = cut_out(rewrite, [guarded], result, {source: "activation"})
    return Fix(id="finfo-eps", title=title, safety="safe", edits=rewrite.edits(), proof=proof)


RULE = Rule(
    name="eps-underflow",
    summary="An eps that guards a division or a logarithm rounds to zero in fp16.",
    explanation="""\
Flags a constant of 3e-8 or less that is added to an fp16 tensor, or is its lower clamp, before a logarithm or a \
division by a norm, a spread or a count. An explicit `eps` of `F.normalize` counts too.

The smallest fp16 value is 6e-8, so the usual `1e-8` is zero there. The first all-zero row, such as padding, gives \
0/0 or log(0).

The fix is `max(eps, torch.finfo(x.dtype).tiny)`: the same eps in fp32 and bf16, and 6e-5 in fp16.""",
    bad="""\
import torch

rows = torch.tensor([[3.0, 4.0], [0.0, 0.0]]).half()
result = rows / (rows.norm(dim=-1, keepdim=True) + 1e-8)  # the second row is NaN
""",
    good="""\
import torch

rows = torch.tensor([[3.0, 4.0], [0.0, 0.0]]).half()
result = rows / (rows.norm(dim=-1, keepdim=True) + max(1e-8, torch.finfo(rows.dtype).tiny))
""",
    check=check,
    needles=("e-", "E-", "eps", "EPS", "0.00000"),
)
