"""Recognises calls that normalise, and so usually keep their result in range."""

import ast
from collections.abc import Collection

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import Helper, helper_of
from firstfault_engine.analysis.def_use.operations import spread_out
from firstfault_engine.analysis.operator_table import JOINS, PRODUCTS
from firstfault_rules.lint._norms.statistics import find_norms

_NORMS = ("layer_norm", "rms_norm")
_PROJECTIONS = {*PRODUCTS, "linear", "layer"}
_MAX_DEPTH = 16


def is_norm(def_use: DefUse, origin: ast.AST | None) -> bool:
    if not isinstance(origin, ast.Call):
        return False
    layers = def_use.origins(origin.func)
    is_layer = all(isinstance(layer, ast.Call) and ast.unparse(layer.func).endswith("Norm") for layer in layers)
    return is_layer or def_use.name_of(origin) in _NORMS or _is_norm_function(def_use, origin)


def is_normed(def_use: DefUse, node: Node | None, through: Collection[str], depth: int = 0) -> bool:
    """Whether a value comes from a norm on every path, perhaps rotated, repeated or joined to a cache since."""
    if not isinstance(node, ast.expr) or depth > _MAX_DEPTH:
        return False
    node = def_use.root(node, through)
    if is_norm(def_use, node):
        return True
    sources: list[Node | None]
    if isinstance(node, ast.Name) and def_use.bindings(node):
        sources = [each.value or _passed_for(def_use, each) for each in def_use.bindings(node)]
    elif (operation := def_use.operation(node)) and operation.name in JOINS:
        sources = [*spread_out(operation.args[:1])[-1:]]  # what comes before it is the cache
    elif isinstance(node, ast.Call):
        sources = [*node.args[:1]] if _only_moves(def_use, node) else []
    else:
        sources = [each for each in def_use.origins(node, through) if each is not node]
    return bool(sources) and all(is_normed(def_use, source, through, depth + 1) for source in sources)


def _passed_for(def_use: DefUse, binding: Binding) -> ast.expr | None:
    """Returns the old `k` of `q, k = rotate(q, k, angles)`."""
    match binding.site:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Call() as call) if _only_moves(def_use, call):
            pairs = zip(targets, call.args, strict=False)
            return next((passed for target, passed in pairs if getattr(target, "id", "") == binding.name), None)
    return None


def _only_moves(def_use: DefUse, call: ast.Call) -> bool:
    """Whether it runs a plain function of the project that has no layer and no matrix product."""
    helper = _plain_helper(def_use, call)
    return helper is not None and _operations_in(helper).isdisjoint(_PROJECTIONS)


def _plain_helper(def_use: DefUse, call: ast.Call) -> Helper | None:
    return helper_of(def_use, call) if isinstance(call.func, ast.Name) and not def_use.bindings(call.func) else None


def _operations_in(helper: Helper) -> set[str]:
    """Returns their names. A call of a parameter, or of an attribute of one, counts as a layer."""
    def_use, nodes = helper.def_use, list(ast.walk(helper.function))
    callees = (node.func for node in nodes if isinstance(node, ast.Call) and not def_use.operation(node))
    is_handed_a_layer = any(def_use.parameter(getattr(callee, "value", callee)) for callee in callees)
    return {def_use.name_of(node) for node in nodes} | ({"layer"} if is_handed_a_layer else set())


def _is_norm_function(def_use: DefUse, call: ast.Call) -> bool:
    """Whether it is a plain function of the project that does nothing but normalise."""
    helper = _plain_helper(def_use, call)
    if helper is None or any(isinstance(node, ast.If | ast.IfExp) for node in ast.walk(helper.function)):
        return False
    names = _operations_in(helper)
    if not names.isdisjoint(_PROJECTIONS):
        return False
    owners = (
        helper.def_use.module.function_of(norm.root.node) for norm in find_norms(helper.def_use) if norm.is_divisor
    )
    return not names.isdisjoint(_NORMS) or helper.function in owners
