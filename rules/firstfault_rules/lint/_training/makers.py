"""Finds the library's class or function that made an object."""

import ast
from collections.abc import Iterator

from firstfault_engine.analysis.module import Module, last_name
from firstfault_engine.analysis.rule import Context
from firstfault_rules.lint._training.frames import Frame

_RETURN_SELF = ("to", "cuda", "cpu", "eval", "train", "clone")


def modules_on_runs(context: Context, word: str) -> Iterator[Module]:
    """Yields this file and those that run with it, if they hold the word."""
    return (module for path in context.files_on_runs if (module := context.module_at(path)) and word in module.text)


def assignments_to(module: Module, node: ast.expr) -> Iterator[ast.expr]:
    """Yields what a variable or attribute is assigned in this file. The first of a tuple gets the whole value."""
    name, text = last_name(node), ast.unparse(node)
    scopes = {module.function_of(node), None, *module.ancestors(node)}
    assignments: list[ast.Assign | ast.AnnAssign] = [*module.nodes(ast.Assign), *module.nodes(ast.AnnAssign)]
    for assignment in assignments:
        for target in assignment.targets if isinstance(assignment, ast.Assign) else [assignment.target]:
            target = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target
            if not assignment.value or last_name(target) != name or ast.unparse(target) != text:
                continue
            is_member = text.startswith("self.")
            if (module.class_of(assignment) if is_member else module.function_of(assignment)) in scopes:
                yield assignment.value


def reads_of(module: Module, name: str) -> list[ast.expr]:
    """Returns the reads of every variable and attribute of this name in the file."""
    nodes: list[ast.Name | ast.Attribute] = [*module.nodes(ast.Name), *module.nodes(ast.Attribute)]
    return [node for node in nodes if last_name(node) == name and isinstance(node.ctx, ast.Load)]


def making_calls(frame: Frame, node: ast.expr) -> Iterator[tuple[Frame, ast.Call]]:
    """Yields the calls whose result an expression may be."""
    frame, node = frame.meaning(node)
    for value in assignments_to(frame.module, node) if isinstance(node, ast.Name | ast.Attribute) else [node]:
        while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in _RETURN_SELF:
            value = value.func.value
        if isinstance(value, ast.Call):
            yield frame, value


def makers(frame: Frame, node: ast.expr) -> set[str]:
    """Returns the dotted names of what may have made an object, of its annotation, and for `self` of its bases."""
    found = {there.module.qualified(call.func) for there, call in making_calls(frame, node)}
    module = frame.module
    if isinstance(node, ast.Name) and not isinstance(frame.scope, ast.Module):
        parameters = (each for each in ast.walk(frame.scope.args) if isinstance(each, ast.arg) and each.arg == node.id)
        found |= {module.qualified(each.annotation) for each in parameters if each.annotation}
        if node.id == "self" and (owner := module.class_of(node)):
            found |= {module.qualified(base) for base in owner.bases}
    return {name for name in found if name}
