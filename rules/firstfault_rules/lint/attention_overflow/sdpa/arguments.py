"""Works out SDPA's `scale`, `is_causal` and `dropout_p`, from the steps of a chain."""

import ast

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import Kind, kind_of
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import SHAPE_READS
from firstfault_engine.fixes.rewriting.rewrite import Rewrite, as_primary
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, require
from firstfault_rules.lint.attention_overflow.sdpa.chain import Chain, Step, stacked_layers

Moved = list[tuple[ast.expr, ast.stmt]]  # expressions that the call reads, and the statements that used to

_SCALE_NAMES = ("scale", "scaling", "scale_factor", "temperature", "tau")


def scale_argument(rewrite: Rewrite, chain: Chain, query: str) -> tuple[str, str, Moved]:
    """Returns the scale, 1.0 where the code has none, and the queries with any tensor factor folded in."""
    scale = ""
    moved: Moved = []
    for step in chain.of_kind("scale"):
        assert step.operand
        kind = require(
            _kind_of_factor(rewrite.def_use, step.operand),
            "the scores are multiplied by something that may differ from key to key",
        )
        factor = rewrite.text(step.operand)
        moved += [(step.operand, step.statement), *_tests(step)]
        if (
            kind == "number"
            and (step.conditions or not step.is_inverse)
            and _needs_float(rewrite.def_use, step.operand)
        ):
            factor = f"{rewrite.names.builtin('float')}({factor})"
        if step.conditions:
            factor = f"{factor} if {_all_of(_conditions(rewrite, step))} else 1.0"
        if kind == "uniform":
            scaled = f"{_left(query)} {'/' if step.is_inverse else '*'} {_right(factor)}"
            query = f"({scaled}).type_as({query})" if chain.of_kind("cast") or step.operation.in_place else scaled
        elif _reads_size(rewrite.def_use, step.operand) and (user := rewrite.def_use.context.project_uses("fx")):
            raise FixUnavailable(f"{user} traces with torch.fx, where its scale cannot come from a tensor's size")
        elif step.is_inverse:
            scale = f"{_left(scale or '1')} / {_right(factor)}"
        else:
            scale = f"{_left(scale)} * {_right(factor)}" if scale else factor
    return scale or "1.0", query, moved


def causal_argument(rewrite: Rewrite, mask: Step | None) -> tuple[str | None, Moved]:
    if mask is None or not mask.conditions:
        return "True" if mask else None, []
    return f"{rewrite.names.builtin('bool')}({_all_of(_conditions(rewrite, mask))})", _tests(mask)


def dropout_argument(rewrite: Rewrite, chain: Chain) -> tuple[str | None, Moved]:
    """Returns the code for `dropout_p`. SDPA drops out in evaluation too, so the rate must be zero there."""
    steps = chain.of_kind("dropout")
    if not steps:
        return None, []
    require(len(steps) == 1, "the weights go through two dropouts")
    [step] = steps
    operation = step.operation
    conditions = _conditions(rewrite, step)
    if operation.is_layer and isinstance(operation.node, ast.Call):
        read = [operation.node.func]
        require(not isinstance(read[0], ast.Call), "the dropout layer is built where it is called")
        layer = rewrite.text(read[0]) + ("[1]" if stacked_layers(rewrite.def_use, operation) else "")
        may_be_identity = any(rewrite.def_use.name_of(built) == "Identity" for built in operation.layers)
        rate = f'{rewrite.names.builtin("getattr")}({layer}, "p", 0.0)' if may_be_identity else f"{layer}.p"
        conditions.append(f"{layer}.training")
    else:
        given, training = operation.argument(1, "p"), operation.argument(2, "training", "train")
        read = [node for node in (given, training) if node]
        rate = _left(rewrite.text(given)) if given else "0.5"
        conditions += [rewrite.text(training)] if training and literal(training) is not True else []
    moved = [*((node, step.statement) for node in read), *_tests(step)]
    return f"{rate} if {_all_of(conditions)} else 0.0" if conditions else rate, moved


def _needs_float(def_use: DefUse, factor: ast.expr) -> bool:
    """Whether the argument must be written as a float. TorchScript takes no integer for a float."""
    are_floats = (_is_float(def_use, origin) for origin in def_use.origins(factor))
    return not all(are_floats) and def_use.context.project_uses("script") is not None


def _is_float(def_use: DefUse, node: Node | None) -> bool:
    operation = def_use.operation(node)
    if operation and operation.name in ("mul", "pow"):
        return any(isinstance(literal(each), float) for each in operation.args)
    return operation.name in ("div", "math.sqrt", "builtins.float") if operation else isinstance(literal(node), float)


def _reads_size(def_use: DefUse, factor: ast.expr) -> bool:
    """Whether it is no constant of the module, as far as the function shows."""
    pending: list[ast.AST] = [factor]
    for node in (inner for each in pending for inner in ast.walk(each)):
        bindings = def_use.bindings(node) if isinstance(node, ast.Name) and not def_use.is_self(node) else frozenset()
        if def_use.name_of(node) in SHAPE_READS or any(binding.value is None for binding in bindings):
            return True
        pending += (binding.value for binding in bindings if binding.value and binding.value not in pending)
    return False


def _kind_of_factor(def_use: DefUse, factor: ast.expr) -> Kind | None:
    """Returns a factor's kind.

    What the callers pass settles what the function's own text leaves open, or only suggests.
    """
    kind = kind_of(def_use, factor)
    if kind == "uniform" or not isinstance(factor, ast.Name | ast.Attribute):
        return kind
    passed = def_use.context.precision(factor)
    if kind == "number":
        return None if passed.is_tensor and passed.dtype in ("fp16", "bf16", "fp32") else kind
    # A mask of bools is no floating-point tensor either, so the name must say that this is a scale.
    return "number" if passed.dtype == "other" and last_name(factor).endswith(_SCALE_NAMES) else None


def _conditions(rewrite: Rewrite, step: Step) -> list[str]:
    return [
        rewrite.text(branch.test) if holds else f"not {rewrite.primary(branch.test)}"
        for branch, holds in step.conditions
    ]


def _tests(step: Step) -> Moved:
    return [(branch.test, branch.body[0]) for branch, _ in step.conditions]


def _all_of(conditions: list[str]) -> str:
    loose = (ast.BoolOp, ast.IfExp)
    return " and ".join(f"({text})" if isinstance(_parsed(text), loose) else text for text in dict.fromkeys(conditions))


def _left(text: str) -> str:
    """Returns the code as the left side of `*` or `/`."""
    node = _parsed(text)
    return text if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div) else _right(text)


def _right(text: str) -> str:
    node = _parsed(text)
    return text if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) else as_primary(text)


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
