"""Cuts the code that a fix changes out of its function, so that `verify` can run it before and after."""

import ast
import builtins
import textwrap
from collections.abc import Iterable, Iterator

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.operator_table import CLAMPS, SOFTMAXES
from firstfault_engine.analysis.precision import FP16_MAX
from firstfault_engine.fixes.rewriting.rewrite import Rewrite
from firstfault_engine.model.findings import InputRole, Proof

_RUNNABLE_IMPORTS = ("torch", "math", "einops", "numpy")
_RESULT = "verified_result"


def cut_out(rewrite: Rewrite, steps: Iterable[ast.AST], result: Node, roles: dict[ast.expr, InputRole]) -> Proof | None:
    """Returns the statements that hold `steps`, up to `result`, as a proof.

    The roles of inputs not in `roles` are read from their use.
    """
    module = rewrite.module
    last = module.statement_of(result)
    block = rewrite.lines.block(last)
    held = [next((s for s in (step, *module.ancestors(step)) if s in block), None) for step in steps]
    if None in held or hasattr(last, "body"):
        return None
    statements = [statement for statement in block[: block.index(last)] if statement in held]
    before = [ast.unparse(statement) for statement in statements]
    after = [line for statement in statements for line in _afterwards(rewrite, statement)]
    value: ast.AST = result
    if isinstance(result, ast.AugAssign) or isinstance(getattr(result, "ctx", None), ast.Store):
        value = last
        changed = rewrite.def_use.root(result.target if isinstance(result, ast.AugAssign) else result)
        before += [ast.unparse(last), f"{_RESULT} = {ast.unparse(changed)}"]
        after += [*rewrite.statement_lines(last), before[-1]]
    else:
        before.append(f"{_RESULT} = {ast.unparse(result)}")
        after += rewrite.ending_in(last, result, _RESULT)
    free = list(_free_expressions(rewrite.def_use, [*statements, value], roles))
    fills = {ast.unparse(node): number for node in free if (number := _fill_value(rewrite.def_use, node))}
    inputs = {text: _role(rewrite.def_use, node) for node in free if (text := ast.unparse(node)) not in fills}
    code = "\n".join(after)
    try:
        names = {node.id for node in ast.walk(ast.parse("\n".join([*before, code]))) if isinstance(node, ast.Name)}
    except SyntaxError:
        return None
    inputs |= {ast.unparse(node): role for node, role in roles.items()}
    imports = {name: module.imports.get(name, name) for name in names if name in module.imports or name == "torch"}
    lines = [_import(name, target) for name, target in imports.items() if name not in inputs and _is_runnable(target)]
    old, new = (_written_in(text, fills) for text in ("\n".join(before), code))
    return Proof(imports=sorted(lines), before=old, after=new, result=_RESULT, inputs=inputs)


def _fill_value(def_use: DefUse, node: ast.expr) -> float | None:
    """Returns the number of a named fill such as `IGNORED = -1e30`, for which no made-up input may stand."""
    return next((number for number in def_use.numbers(node) if abs(number) > FP16_MAX), None)


def _written_in(code: str, numbers: dict[str, float]) -> str:
    class Inliner(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            number = numbers.get(ast.unparse(node)) if isinstance(node, ast.expr) else None
            return self.generic_visit(node) if number is None else ast.Constant(number)

    return ast.unparse(Inliner().visit(ast.parse(code))) if numbers else code


def _afterwards(rewrite: Rewrite, statement: ast.stmt) -> list[str]:
    if not hasattr(statement, "body") or rewrite.is_restated(statement):
        return rewrite.statement_lines(statement)
    module = rewrite.module
    position, end = module.line_starts[statement.lineno - 1], module.end(statement)
    pieces = []
    for change in rewrite.changes():
        if module.start(statement) < change.start < end:
            pieces += [module.text[position : change.start], change.text]
            position = change.end
    text = "".join([*pieces, module.text[position:end]]).replace("\r\n", "\n")
    return [*rewrite.prepended(statement), *textwrap.dedent(text).splitlines()]


def _free_expressions(def_use: DefUse, code: list[ast.AST], roles: dict[ast.expr, InputRole]) -> Iterator[ast.expr]:
    inside = {node for root in code for node in ast.walk(root)}
    given = {ast.unparse(node) for node in roles}
    pending = list(code)
    while pending:
        node = pending.pop()
        base = node
        while isinstance(base, ast.Attribute | ast.Subscript) and not _is_tensor_use(def_use, base):
            base = base.value
        if node in roles or (isinstance(base, ast.Name) and ast.unparse(node) in given):
            continue
        if not isinstance(base, ast.Name) or not isinstance(node, ast.expr):
            pending += ast.iter_child_nodes(node)
        elif _is_free(def_use, base, inside):
            yield node
        elif isinstance(node, ast.Subscript):
            pending.append(node.slice)


def _is_tensor_use(def_use: DefUse, node: ast.Attribute | ast.Subscript) -> bool:
    """Whether it is `x.shape` or `x.method`, and no part of a path such as `self.config.eps` or `self.bias[:n]`."""
    if isinstance(node, ast.Subscript):
        return False
    call = def_use.module.parent(node)
    is_method = isinstance(call, ast.Call) and call.func is node and not def_use.is_self(node.value)
    return is_method or def_use.operation(node) is not None


def _is_free(def_use: DefUse, name: ast.Name, inside: set[ast.AST]) -> bool:
    if isinstance(name.ctx, ast.Store) and not isinstance(def_use.module.parent(name), ast.AugAssign):
        return False
    if bindings := def_use.bindings(name):
        return all(binding.site not in inside for binding in bindings)
    return not hasattr(builtins, name.id) and not _is_runnable(def_use.module.qualified(name) or "")


def _role(def_use: DefUse, node: ast.expr) -> InputRole:
    consumer = def_use.consumer(node)
    operation = def_use.operation(consumer)
    name = operation.name if operation else ""
    if isinstance(consumer, ast.Call) and consumer.func is node:
        return "softmax" if name in SOFTMAXES else "dropout" if name == "dropout" else "unknown"
    if isinstance(consumer, ast.If | ast.IfExp | ast.BoolOp) or ast.unparse(node).endswith("training"):
        return "flag"
    if name == "dropout":
        return "rate"
    if name in ("to", "type", "finfo") and operation and (name == "finfo" or node is not operation.subject):
        return "dtype"
    if kind_of(def_use, node):
        is_size = name not in {"mul", "div", "add", "baddbmm", *CLAMPS}
        return "size" if is_size else "eps" if name in {"add", *CLAMPS} else "scale"
    for inner, outer in zip((node, *def_use.module.ancestors(node)), def_use.module.ancestors(node), strict=False):
        use = def_use.operation(outer)
        if use and inner is use.argument({"masked_fill": 1, "where": 0, "setitem": 1}.get(use.name)):
            return "mask"
    return "bias"


def _is_runnable(target: str) -> bool:
    return target.partition(".")[0] in _RUNNABLE_IMPORTS


def _import(name: str, target: str) -> str:
    package, _, last = target.rpartition(".")
    statement = f"from {package} import {last}" if package else f"import {last}"
    return statement if name == last else f"{statement} as {name}"
