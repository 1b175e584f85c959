"""The fix that keeps a fill within the limits of the tensor's dtype."""

import ast
import math

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import Helper, calls_of
from firstfault_engine.analysis.def_use.kinds import (
    defaults_of,
    sets_dtype,
    shows_tensor,
)
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.operator_table import CASTS, VIEWS
from firstfault_engine.analysis.precision import FP16_MAX
from firstfault_engine.fixes.rewriting.limits import bound_in_fp16
from firstfault_engine.fixes.rewriting.portability import can_call_finfo, user_of
from firstfault_engine.fixes.rewriting.proof import cut_out
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.fixes.rewriting.unavailable import offered_as, require
from firstfault_engine.fixes.rewriting.upcasting import model_of_cast, split_off, tensor_of
from firstfault_engine.model.findings import Fix
from firstfault_rules.lint._attention.fill_values import HIDING_FILL
from firstfault_rules.lint.mask_overflow.dtypes import is_always_floating, may_be_integer_mask
from firstfault_rules.lint.mask_overflow.fills import MASKINGS, Fill


@offered_as("Keep the value within the tensor's dtype")
def finfo_fix(def_use: DefUse, fill: Fill, number: float) -> Fix:
    """Returns the fix that uses the dtype's own limit. Where the value could be seen, fp32 keeps the old one."""
    operation, value = fill.operation, fill.value
    require(
        len({found > 0 for found in def_use.numbers(fill.stored or value)}) == 1,
        "the value may be positive or negative",
    )
    require(not fill.is_on_scores, "attention scores can outgrow fp16's lowest value, which then hides no key")
    require(not may_be_integer_mask(def_use, fill), "the mask may hold integers, for which `torch.finfo` raises")
    require(
        not _is_looked_for(def_use, value),
        "the function compares something with the same value, and would no longer find it",
    )
    rewrite = Rewrite(def_use, value)
    if "dtype" in operation.keywords:
        require(not _may_be_none(def_use, operation.keywords["dtype"]), "the dtype may be None")
        dtype = rewrite.text(operation.keywords["dtype"])
    elif fill.tensor:
        dtype = f"{split_off(rewrite, _model_of(def_use, fill.tensor), 'scores')}.dtype"
    else:
        file = user_of(def_use, value, "script")
        require(file is None, f"TorchScript, which {file} uses, cannot read the default dtype")
        dtype = f"{rewrite.names.library('torch.get_default_dtype')}()"
    may_hold_integers = isinstance(number, int) and not _is_only_softmaxed(def_use, operation)
    if (operation.name in ("mul", "where", "add", "sub") or may_hold_integers) and fill.tensor:
        require(
            is_always_floating(def_use, fill.tensor), "the tensor may hold integers, for which `torch.finfo` raises"
        )
    if operation.name == "setitem" and fill.tensor:
        require(
            shows_tensor(def_use, fill.tensor) or _is_only_softmaxed(def_use, operation),
            "what is filled may be a numpy array",
        )
    require(
        not (fill.tensor and _is_also_given_integers(def_use, fill.tensor)),
        "another caller passes integers, for which `torch.finfo` raises",
    )
    how = _bound(rewrite, fill, number, dtype)
    return Fix(
        id="finfo-min",
        title=f"Keep the value within the tensor's dtype{how}",
        safety="safe",
        edits=rewrite.edits(),
        proof=cut_out(rewrite, [], operation.node, {tensor_of(def_use, fill.tensor): "bias"} if fill.tensor else {}),
    )


def _bound(rewrite: Rewrite, fill: Fill, number: float, dtype: str) -> str:
    """Writes the new value, and returns the end of the fix's title."""
    def_use, value = rewrite.def_use, fill.value
    end, bound = ("min", "max") if number < 0 else ("max", "min")
    cast = "" if sets_dtype(def_use, def_use.operation(value)) else f".to({dtype})"
    if fill.stored and user_of(def_use, value, "script", "fx"):
        rewrite.append(value, f"{cast}.nan_to_num()")
        return ""
    is_limit = "finfo" in ast.unparse(value)
    if not can_call_finfo(def_use, value) and not is_limit:
        # TorchScript wants both arms of one type.
        bound_in_fp16(rewrite, value, dtype, bound, repr(type(number)(math.copysign(FP16_MAX, number))))
        return ""
    limit = f"{rewrite.names.library('torch.finfo')}({dtype}).{end}"
    is_plain = is_limit or (literal(value) is not None and not fill.is_wrapped and number <= HIDING_FILL)
    if fill.stored:  # a buffer is in checkpoints, so its own value stays
        rewrite.append(value, f"{cast}.clamp({end}={limit})")
    # A trace freezes the limit of fp32, which bf16 cannot hold.
    elif is_plain and _is_only_softmaxed(def_use, fill.operation) and not user_of(def_use, value, "trace"):
        rewrite.replace(value, limit)
    else:
        rewrite.replace(value, f"{rewrite.names.builtin(bound)}(", value, f", {limit})")
    return f", with finfo(dtype).{end}"


def _may_be_none(def_use: DefUse, dtype: ast.expr) -> bool:
    parameter = def_use.parameter(dtype)
    signature = parameter and def_use.module.parent(parameter.site)
    defaults = defaults_of(signature) if isinstance(signature, ast.arguments) else {}
    given = [*def_use.origins(dtype), *(each for arg, each in defaults.items() if parameter and arg is parameter.site)]
    return None in def_use.context.constants(dtype) or any(each and ast.unparse(each) == "None" for each in given)


def _model_of(def_use: DefUse, tensor: ast.expr) -> ast.expr:
    """The tensor to read the dtype from: `x` for `torch.ones_like(x)` and for `mask.to(x.dtype)`."""
    tensor = tensor_of(def_use, tensor)
    made = def_use.operation(tensor)
    if made and made.name in CASTS and (model := model_of_cast(def_use, made)) and model in ast.walk(tensor):
        return model
    return made.args[0] if made and made.name == "ones_like" and made.args and not made.keywords else tensor


def _is_looked_for(def_use: DefUse, value: ast.expr) -> bool:
    """Whether it is a sentinel, as in `areas[outside] = INF` and later `areas.min() == INF`."""
    module, written = def_use.module, ast.dump(value)
    scope = module.function_of(value) or module.tree
    tests = (node for node in ast.walk(scope) if isinstance(node, ast.Compare))
    tests = (test for test in tests if not isinstance(test.ops[0], ast.Is | ast.IsNot))
    return any(ast.dump(side) == written for test in tests for side in (test.left, *test.comparators))


def _is_also_given_integers(def_use: DefUse, tensor: ast.expr) -> bool:
    """Whether another caller passes integers.

    The analysis gives the worst of all calls, which hides that a helper masks both logits and indexes.
    """
    function = def_use.module.function_of(tensor)
    parameter = def_use.parameter(def_use.root(_model_of(def_use, tensor), VIEWS))
    if function is None or parameter is None:
        return False
    passed = (Helper(def_use, function, call).arguments().get(parameter) for call in calls_of(def_use, function))
    return any(def_use.context.precision(value).dtype == "other" for value in passed if value)


def _is_only_softmaxed(def_use: DefUse, fill: Operation) -> bool:
    consumers = [use for _, use in def_use.consumers(fill.node) if not (use and use.name in ("dtype", "shape", "size"))]
    is_seen_by_caller = fill.in_place and fill.subject is not None and def_use.parameter(fill.subject) is not None
    # In a row that two masks cover between them, the milder fill wins: their order must stay.
    earlier = (source for arg in fill.args for source in def_use.sources(arg, VIEWS | CASTS | {"mul", "div"}))
    is_only_mask = all(source.name not in (*MASKINGS, "add", "sub") for source in earlier)
    is_hidden = fill.name in MASKINGS and is_only_mask and not is_seen_by_caller
    return is_hidden and bool(consumers) and all(use and use.name == "softmax" for use in consumers)
