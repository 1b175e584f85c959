"""Finds the functions of a script that only call what a run has been through, such as a `run()` beside `main()`."""

import ast
import builtins

from firstfault_engine.analysis.flow.core.recording import EntryPoint, Recording
from firstfault_engine.analysis.flow.repeats import NAMES_A_PRECISION
from firstfault_engine.analysis.module import FunctionNode, Module

_MAX_LINES = 12  # of code; a longer function does work of its own


def wrappers_covered(module: Module, start: int, recording: Recording) -> set[EntryPoint]:
    """Returns the wrappers that could show nothing beyond a run from the file's top level or from another wrapper.

    A text that a wrapper passes may choose a model, which matters only if the run has met 16 bits.
    """
    functions = {node.name: node for node in module.tree.body if isinstance(node, FunctionNode)}
    followed = {
        name: node for name, node in functions.items() if EntryPoint(module.path, node.lineno) in recording.reached
    }
    has_16_bits = bool(recording.sources or recording.has_bf16)
    covered = {
        EntryPoint(module.path, node.lineno)
        for node in functions.values()
        if _only_calls(module, node, followed, may_pass_texts=not has_16_bits)
    }
    return covered if recording.is_complete and (start == 0 or EntryPoint(module.path, start) in covered) else set()


def _only_calls(
    module: Module, function: FunctionNode, followed: dict[str, FunctionNode], may_pass_texts: bool
) -> bool:
    """Whether it uses nothing but its own variables, built-ins and those functions, and cannot choose a precision."""
    body = function.body[ast.get_docstring(function, clean=False) is not None :]
    if not body or function.decorator_list or (function.end_lineno or 0) - body[0].lineno >= _MAX_LINES:
        return False
    nodes = [node for part in (function.args, *body) for node in ast.walk(part)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    others = {name.id for name in names if name.id not in own and not hasattr(builtins, name.id)}
    if not others or not others <= followed.keys():
        return False
    for node in nodes:
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        is_method = isinstance(node, ast.Attribute) and node.attr not in ("items", "get", "update")
        if (is_text and not may_pass_texts) or is_method or isinstance(node, ast.BinOp | ast.AugAssign):
            return False
    signatures = (ast.unparse(each.args) for each in (function, *map(followed.__getitem__, others)))
    return not any(map(NAMES_A_PRECISION.search, (*signatures, *map(module.source, body))))
