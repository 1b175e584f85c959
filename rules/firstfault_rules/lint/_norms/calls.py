"""Recognises calls that normalise, and so usually keep their result in range."""

import ast

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import helper_of
from firstfault_engine.analysis.operator_table import PRODUCTS
from firstfault_rules.lint._norms.statistics import find_norms

_NORMS = ("layer_norm", "rms_norm")


def is_norm(def_use: DefUse, origin: ast.AST | None) -> bool:
    if not isinstance(origin, ast.Call):
        return False
    layers = def_use.origins(origin.func)
    is_layer = all(isinstance(layer, ast.Call) and ast.unparse(layer.func).endswith("Norm") for layer in layers)
    return is_layer or def_use.name_of(origin) in _NORMS or _is_norm_function(def_use, origin)


def _is_norm_function(def_use: DefUse, call: ast.Call) -> bool:
    """Whether it is a plain function of the project that does nothing but normalise."""
    helper = helper_of(def_use, call) if isinstance(call.func, ast.Name) and not def_use.bindings(call.func) else None
    if helper is None or any(isinstance(node, ast.If | ast.IfExp) for node in ast.walk(helper.function)):
        return False
    names = {helper.def_use.name_of(node) for node in ast.walk(helper.function)}
    if not names.isdisjoint({*PRODUCTS, "linear", "layer"}):
        return False
    owners = (
        helper.def_use.module.function_of(norm.root.node) for norm in find_norms(helper.def_use) if norm.is_divisor
    )
    return not names.isdisjoint(_NORMS) or helper.function in owners
