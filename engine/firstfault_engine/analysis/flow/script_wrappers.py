"""Finds the functions of a script that only call what a run has been through, such as a `run()` beside `main()`."""

import ast
import builtins
from collections.abc import Iterable

from firstfault_engine.analysis.flow.core.recording import EntryPoint, Recording
from firstfault_engine.analysis.flow.repeats import NAMES_A_PRECISION
from firstfault_engine.analysis.module import FunctionNode, Module, last_name

_MAX_LINES = 12  # of code; a longer function does work of its own
_TABLE_METHODS = ("items", "get", "update")


def wrappers_covered(module: Module, start: int, recording: Recording) -> set[EntryPoint]:
    """Returns the wrappers that could show nothing beyond a run from the file's top level or from another wrapper.

    Where the run meets 16 bits or its functions name a precision, a wrapper's own argument may choose another branch,
    and another pairing of functions may hand them another model.
    """
    functions = {node.name: node for node in module.tree.body if isinstance(node, FunctionNode)}
    if not recording.is_complete or (
        start and not any(_nodes_of_wrapper(module, f) for f in functions.values() if f.lineno == start)
    ):
        return set()
    entries = {name: EntryPoint(module.path, node.lineno) for name, node in functions.items()}
    followed = {name: node for name, node in functions.items() if entries[name] in recording.reached}
    own = (node for node in module.tree.body if not isinstance(node, FunctionNode | ast.ClassDef))
    started = followed.keys() & _outside_names(_nodes_in(own))
    is_at_stake = recording.sources or recording.has_bf16
    is_at_stake = is_at_stake or any(NAMES_A_PRECISION.search(module.source(each)) for each in followed.values())
    covered = set()
    for name, function in functions.items():
        nodes = _nodes_of_wrapper(module, function)
        used = _outside_names(nodes)
        if not used or not used <= followed.keys():
            continue
        if any(NAMES_A_PRECISION.search(ast.unparse(followed[callee].args)) for callee in used):
            continue
        steered = {callee for callee in used if not _parses_options(module, followed[callee])}
        if not is_at_stake or (used == started and not _passes_own_values(nodes, steered)):
            covered.add(entries[name])
    return covered if start == 0 or EntryPoint(module.path, start) in covered else set()


def _passes_own_values(nodes: list[ast.AST], callees: set[str]) -> bool:
    """Whether one of these functions is given anything but a call's result, or a text is written anywhere."""
    results = {
        ast.unparse(node.targets[0])
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
    }
    calls = (node for node in nodes if isinstance(node, ast.Call) and last_name(node) in callees)
    given = (each for call in calls for each in (*call.args, *(keyword.value for keyword in call.keywords)))
    texts = (node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return any(texts) or any(not isinstance(each, ast.Call) and ast.unparse(each) not in results for each in given)


def _parses_options(module: Module, function: FunctionNode) -> bool:
    """Whether it returns the command line's options, where a flag only says how strictly they are read."""
    return isinstance(last := function.body[-1], ast.Return) and ".parse_" in module.source(last)


def _nodes_of_wrapper(module: Module, function: FunctionNode) -> list[ast.AST]:
    """Returns the nodes of a short function that computes nothing and names no precision. Of any other, none."""
    body = function.body[ast.get_docstring(function, clean=False) is not None :]
    if not body or function.decorator_list or (function.end_lineno or 0) - body[0].lineno >= _MAX_LINES:
        return []
    nodes = _nodes_in([function.args, *body])
    computes = any(
        isinstance(node, ast.BinOp | ast.AugAssign)
        or (isinstance(node, ast.Attribute) and node.attr not in _TABLE_METHODS)
        for node in nodes
    )
    texts = (ast.unparse(function.args), *map(module.source, body))
    return [] if computes or any(map(NAMES_A_PRECISION.search, texts)) else nodes


def _nodes_in(trees: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for tree in trees for node in ast.walk(tree)]


def _outside_names(nodes: list[ast.AST]) -> set[str]:
    """Returns the names that this code uses and does not bind, without the built-ins."""
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names if name.id not in own and not hasattr(builtins, name.id)}
