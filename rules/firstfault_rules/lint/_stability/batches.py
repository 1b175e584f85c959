"""Tells whether a value is made of a batch alone, before any layer, so that it needs no gradient."""

import ast
import re

from firstfault_engine.analysis.def_use.bindings import Binding
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import MAX_HELPER_DEPTH, Helper, all_callers
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import FunctionNode, last_name
from firstfault_engine.analysis.operator_table import CASTS

_ACTIVATIONS = re.compile(r"embed|hidden|state|feat|output|logit|past|latent")


def is_of_batch(def_use: DefUse, value: ast.expr, depth: int = 0) -> bool:
    """Whether all that goes into it, through every model that calls it, is what a trainer hands to a whole model."""
    pending = [value]
    for node in pending:
        parts: list[object] = []
        if isinstance(node, ast.Name) and (bindings := def_use.bindings(node)):
            parameters = [binding for binding in bindings if isinstance(binding.site, ast.arg)]
            if not all(_takes_batch(def_use, node, parameter, depth) for parameter in parameters):
                return False
            parts += (binding.value for binding in bindings if binding not in parameters)
        elif (operation := def_use.operation(node)) and not operation.is_layer:
            is_of_first = operation.name == "getitem" or operation.name in CASTS
            parts += operation.args[:1] if is_of_first else [*operation.args, *operation.keywords.values()]
        elif literal(node) is None:
            return False
        for part in parts:
            if not isinstance(part, ast.expr):
                return False
            pending += [part] if part not in pending else []
    return True


def _takes_batch(def_use: DefUse, name: ast.Name, parameter: Binding, depth: int) -> bool:
    function = def_use.module.function_of(name)
    if function is None or def_use.is_self(name) or depth > MAX_HELPER_DEPTH:
        return False
    if _is_called_by_trainer(def_use, function):
        return not _ACTIVATIONS.search(name.id)
    passed = [
        (caller, Helper(def_use, function, call).arguments().get(parameter))
        for caller, call in all_callers(def_use, name)
        if not _only_infers(caller, call)
    ]
    return bool(passed) and all(value and is_of_batch(caller, value, depth + 1) for caller, value in passed)


def _is_called_by_trainer(def_use: DefUse, function: FunctionNode) -> bool:
    """Whether it is Lightning's step, or the `forward` of a transformers model that computes its own loss."""
    owner = def_use.module.class_of(function)
    is_whole = owner is not None and any(last_name(base).endswith("PreTrainedModel") for base in owner.bases)
    has_loss = is_whole and function.name == "forward" and "loss" in def_use.module.source(function)
    return has_loss or function.name == "training_step"


def _only_infers(def_use: DefUse, call: ast.Call) -> bool:
    function = def_use.module.function_of(call)
    decorators = map(last_name, function.decorator_list if function else ())
    return not {"no_grad", "inference_mode"}.isdisjoint(decorators)
