"""Makes the edits of an entry's patch: each finds a pattern of code in one statement, and rewrites it."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.module import Module, statements
from firstfault_engine.model.findings import TextEdit
from firstfault_engine.model.patch import PatternEdit

_HOLE = re.compile(r"(?P<comma>, )?\$(?P<star>\*)?(?P<name>\w+)(?=(?P<trailer>[.\[(])?)")
_PREFIX = "hole__"
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
_USUAL_IMPORTS = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional"}

Argument = ast.expr | ast.keyword
Holes = dict[str, list[Argument]]


def pattern_edit(module: Module, line: int, edit: PatternEdit, text: str) -> TextEdit | None:
    """Returns the edit with `text` as its new code. None unless the pattern is there exactly once, and all is kept."""
    pattern = ast.parse(
        _HOLE.sub(lambda hole: f"{hole['comma'] or ''}{hole['star'] or ''}{_PREFIX}{hole['name']}", edit.find)
    )
    around = [each for each in statements(module.tree.body) if _is_simple_at(each, line)]
    found = list(_matches(pattern.body[0], around[0], edit.action)) if len(around) == 1 else []
    used = (name for name in _USUAL_IMPORTS if re.search(rf"(?<![\w.$]){name}\.", text))
    if len(found) != 1 or any(module.imports.get(name) != _USUAL_IMPORTS[name] for name in used):
        return None
    node, holes = found[0]
    if "self." in text and not _has_self(module, node):
        return None
    code = _HOLE.sub(lambda hole: _filled(module, hole, holes | {"_": [node]}), text)
    if edit.action in ("replace", "complete"):
        is_kept = module.source(node).count("#") <= code.count("#")  # a comment within it
        return module.edit(module.start(node), module.end(node), code) if is_kept else None
    return _line_edit(module, module.statement_of(node), code if edit.action == "follow" else None)


def _has_self(module: Module, node: ast.AST) -> bool:
    function = module.function_of(node)
    return function is not None and any(each.arg == "self" for each in function.args.args[:1])


def _is_simple_at(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt) and not hasattr(node, "body") and node.lineno <= line <= (node.end_lineno or 0)


def _matches(pattern: ast.stmt, statement: ast.AST, action: str) -> Iterator[tuple[ast.expr, Holes]]:
    """An expression is looked for at any depth, unless the action needs a statement. Of an assignment, its value is."""
    is_anywhere = isinstance(pattern, ast.Expr) and action == "replace"
    for node in ast.walk(statement) if is_anywhere else [statement]:
        holes: Holes = {}
        if _fits(pattern.value if isinstance(pattern, ast.Expr) and is_anywhere else pattern, node, holes):
            value = node.value if isinstance(node, ast.Expr | ast.Assign) else node
            assert isinstance(value, ast.expr)
            yield value, holes


def _fits(pattern: object, node: object, holes: Holes) -> bool:
    if isinstance(pattern, ast.Name) and pattern.id.startswith(_PREFIX):
        if not isinstance(node, ast.expr) or isinstance(node, ast.Starred):
            return False
        return ast.unparse(holes.setdefault(pattern.id.removeprefix(_PREFIX), [node])[0]) == ast.unparse(node)
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, ast.Call) and isinstance(node, ast.Call):
        match pattern.args:
            case [*first, ast.Starred(value=ast.Name(id=rest))]:
                others: list[Argument] = [*node.args[len(first) :], *node.keywords]
                holes[rest.removeprefix(_PREFIX)] = sorted(others, key=lambda each: (each.lineno, each.col_offset))
                return _fits([pattern.func, *first], [node.func, *node.args[: len(first)]], holes)
    if isinstance(pattern, ast.AST):
        fields = (name for name in pattern._fields if name != "ctx")
        return all(_fits(getattr(pattern, name, None), getattr(node, name, None), holes) for name in fields)
    if isinstance(pattern, list) and isinstance(node, list):
        return len(pattern) == len(node) and all(_fits(*pair, holes) for pair in zip(pattern, node, strict=True))
    return pattern == node


def _filled(module: Module, hole: re.Match[str], holes: Holes) -> str:
    parts = holes[hole["name"]]
    code = ", ".join(module.text[module.start(part) : module.end(part)] for part in parts)
    needs_brackets = hole["trailer"] and not all(isinstance(part, _ATOMS) for part in parts)
    return (hole["comma"] or "") + (f"({code})" if needs_brackets else code) if parts else ""


def _line_edit(module: Module, statement: ast.stmt, following: str | None) -> TextEdit | None:
    """Adds a line after the statement, or removes its own. It must have its lines to itself."""
    start, last = module.line_starts[statement.lineno - 1], statement.end_lineno or statement.lineno
    end = module.line_starts[last] if last < len(module.line_starts) else len(module.text)
    indent, rest = module.text[start : module.start(statement)], module.text[module.end(statement) : end]
    if indent.strip() or rest.strip()[:1] not in ("", "#"):
        return None
    if following is None:
        return module.edit(start, end, "") if not rest.strip() and len(module.block_of(statement)) > 1 else None
    newline, at = "\r\n" if "\r\n" in module.text else "\n", end - (len(rest) - len(rest.rstrip("\r\n")))
    return module.edit(at, at, f"{newline}{indent}{following}")
