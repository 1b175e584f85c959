"""One parsed file or notebook, with the indexes that every rule shares."""

import ast
import re
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

from firstfault_engine.analysis.node_index import NodeIndex
from firstfault_engine.errors import InputError
from firstfault_engine.model.findings import TextEdit

NodeT = TypeVar("NodeT", bound=ast.AST)
Located = ast.expr | ast.stmt
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
Span = tuple[int, int, int, int]  # as `ast` counts: line, UTF-8 column, end line, end column

_LINE_END = re.compile(r"\r\n|\r|\n")
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Position(NamedTuple):
    line: int
    column: int
    cell: int | None


class Module:
    """Python source and its tree. A notebook is its cells one after another, each followed by a line end.

    Raises InputError if the text does not parse.
    """

    def __init__(self, path: Path, text: str, cell_starts: Sequence[int] = (), tree: ast.Module | None = None) -> None:
        self.path = path
        self.text = text
        self.cell_starts = cell_starts
        self.tree = tree or parse(text)

    def qualified(self, node: ast.AST) -> str | None:
        """Returns the dotted name behind the imports: `F.softmax` is "torch.nn.functional.softmax".

        None if not imported.
        """
        if isinstance(node, ast.Attribute):
            base = self.qualified(node.value)
            return base and f"{base}.{node.attr}"
        if isinstance(node, ast.Name) and node.id in self.imports and not self._is_shadowed(node):
            return self.imports[node.id]
        return None

    @cached_property
    def imports(self) -> dict[str, str]:
        """Each imported name, at any depth, and what it stands for. A relative import keeps its leading dots."""
        return {
            name: target
            for statement in statements(self.tree.body)
            if isinstance(statement, ast.Import | ast.ImportFrom)
            for name, target in imported_names(statement)
        }

    @cached_property
    def mentions_torch(self) -> bool:
        return "torch" in self.text

    @cached_property
    def reassigned_attributes(self) -> set[str]:
        """The names of the attributes that a function assigns after initialisation."""
        stores = (node for node in self.nodes(ast.Attribute) if isinstance(node.ctx, ast.Store))
        return {node.attr for node in stores if (owner := self.function_of(node)) and "init" not in owner.name}

    @cached_property
    def assigned_attributes(self) -> set[str]:
        return {node.attr for node in self.nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)}

    def is_global(self, node: ast.expr) -> bool:
        """Whether it is a name, or a dotted one, that no variable or inner definition in the file hides."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id not in self._variables

    def nodes(self, kind: type[NodeT]) -> list[NodeT]:
        """Returns every node of exactly this type, by top-level statement and within one the outer ones first."""
        return self._index.nodes(kind)  # type: ignore[return-value]

    def calls(self, *names: str) -> list[ast.Call]:
        """Returns the calls of a function or method with one of these last names, also under an import alias."""
        return sorted((call for name in names for call in self._calls_by_name.get(name, ())), key=span_of)

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._index.parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields the nodes around this one, innermost first."""
        parents = self._index.parents
        while node in parents:
            node = parents[node]
            yield node

    def function_of(self, node: ast.AST) -> FunctionNode | None:
        parents = self._index.parents
        outer = parents.get(node)
        while outer is not None and type(outer) is not ast.FunctionDef and type(outer) is not ast.AsyncFunctionDef:
            outer = parents.get(outer)
        return outer

    def class_of(self, node: ast.AST) -> ast.ClassDef | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, ast.ClassDef)), None)

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(outer for outer in (node, *self.ancestors(node)) if isinstance(outer, ast.stmt))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """Returns the statement and its neighbours at the same depth."""
        parent = self.parent(statement)
        return next(block for name in _BLOCKS if statement in (block := getattr(parent, name, [])))

    def expression_at(self, span: Span) -> ast.expr | None:
        """Returns the expression that `span_of` gave this span for."""
        line = span[0]
        pending: list[ast.AST] = [self.tree]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.expr) and span_of(node) == span:
                return node
            children = ast.iter_child_nodes(node)
            if getattr(node, "lineno", line) > line:  # only its decorators can be above it
                children = iter(getattr(node, "decorator_list", ()))
            pending += (child for child in children if getattr(child, "end_lineno", line) >= line)
        return None

    @cached_property
    def line_starts(self) -> list[int]:
        return line_starts_of(self.text)

    def offset(self, line: int, utf8_column: int) -> int:
        """Returns the index into `text` of a position as `ast` counts it."""
        start = self.line_starts[line - 1]
        head = self.text[start : start + utf8_column]
        if head.isascii():
            return start + utf8_column
        return start + len(head.encode(errors="replace")[:utf8_column].decode(errors="ignore"))

    def start(self, node: Located | ast.keyword) -> int:
        return self.offset(node.lineno, node.col_offset)

    def end(self, node: Located | ast.keyword) -> int:
        return self.offset(*span_of(node)[2:])

    def source(self, node: Located) -> str:
        return self.text[self.start(node) : self.end(node)]

    def position(self, offset: int) -> Position:
        """Returns an offset as people count it: 1-based, in characters, and within its cell."""
        line = bisect_right(self.line_starts, offset)
        column = offset - self.line_starts[line - 1] + 1
        if not self.cell_starts:
            return Position(line, column, None)
        cell = bisect_right(self.cell_starts, offset)
        return Position(line - bisect_right(self.line_starts, self.cell_starts[cell - 1]) + 1, column, cell)

    def edit(self, start: int, end: int, new_text: str) -> TextEdit:
        """Returns the edit that replaces `text[start:end]`. In a notebook the range must lie within one cell."""
        if not self.cell_starts:
            return TextEdit(path=str(self.path), start=start, end=end, new_text=new_text)
        cell = bisect_right(self.cell_starts, start)
        first = self.cell_starts[cell - 1]
        length = (*self.cell_starts, len(self.text))[cell] - first - 1  # less the line end that joins the cells
        start, end = min(start - first, length), min(end - first, length)
        return TextEdit(path=str(self.path), start=start, end=end, new_text=new_text, cell=cell)

    def with_replaced(self, text: str, first: int, end: int, new: list[ast.stmt], added_lines: int) -> "Module":
        """Returns the module of an edited text, in which `new` stands for the top-level statements `[first:end]`.

        It takes over and renumbers the others, so this one is of no use afterwards.
        """
        body = self.tree.body
        if added_lines:
            self._index.move_lines(body[end:], added_lines)
        module = Module(self.path, text, tree=ast.Module([*body[:first], *new, *body[end:]], []))
        module._index = NodeIndex(module.tree, self._index)
        return module

    def narrowed(self, tops: Iterable[ast.stmt]) -> "Module":
        """Returns the same module, but `nodes` and `calls` look only in these top-level statements."""
        module = Module(self.path, self.text, self.cell_starts, self.tree)
        module._index, module.line_starts = self._index.only(tops), self.line_starts
        return module

    def _is_shadowed(self, name: ast.Name) -> bool:
        scopes = self._scopes_that_rebind_imports.get(name.id)
        return scopes is not None and any(outer in scopes for outer in self.ancestors(name))

    @cached_property
    def _scopes_that_rebind_imports(self) -> dict[str, set[ast.AST]]:
        imports = self.imports
        bindings: list[tuple[str, ast.AST]] = [(arg.arg, arg) for arg in self.nodes(ast.arg) if arg.arg in imports]
        bindings += [(n.id, n) for n in self.nodes(ast.Name) if n.id in imports and isinstance(n.ctx, ast.Store)]
        scopes: defaultdict[str, set[ast.AST]] = defaultdict(set)
        for name, node in bindings:
            if scope := next((s for s in self.ancestors(node) if isinstance(s, FunctionNode | ast.Lambda)), None):
                scopes[name].add(scope)
        return dict(scopes)

    @cached_property
    def _variables(self) -> set[str]:
        names = {name.id for name in self.nodes(ast.Name) if type(name.ctx) is ast.Store}
        definitions: list[ast.FunctionDef | ast.ClassDef] = [*self.nodes(ast.FunctionDef), *self.nodes(ast.ClassDef)]
        names |= {node.name for node in definitions if not isinstance(self.parent(node), ast.Module | ast.ClassDef)}
        return names | {arg.arg for arg in self.nodes(ast.arg)}

    @cached_property
    def _calls_by_name(self) -> dict[str, list[ast.Call]]:
        calls = defaultdict(list)
        for call in self.nodes(ast.Call):
            if isinstance(call.func, ast.Attribute):
                calls[call.func.attr].append(call)
            elif isinstance(call.func, ast.Name):
                calls[self.imports.get(call.func.id, call.func.id).rpartition(".")[2]].append(call)
        return calls

    @cached_property
    def _index(self) -> NodeIndex:
        return NodeIndex(self.tree)


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user's invalid escapes are not ours to print
            return ast.parse(text)
    except SyntaxError as error:
        place = f"line {error.lineno}: " if error.lineno else ""
        raise InputError(f"does not parse: {place}{error.msg}") from error
    except ValueError as error:
        raise InputError(f"does not parse: {error}") from error
    except (RecursionError, MemoryError) as error:
        raise InputError("is nested too deeply to parse") from error


def line_starts_of(text: str) -> list[int]:
    if "\r" in text:
        return [0, *(match.end() for match in _LINE_END.finditer(text))]
    return list(accumulate((len(line) + 1 for line in text.split("\n")[:-1]), initial=0))


def span_of(node: Located | ast.keyword) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset  # type: ignore[return-value]


def statements(body: Sequence[ast.AST], into_definitions: bool = True) -> Iterator[ast.AST]:
    """Yields these statements and those in their blocks, in source order, without entering any expression."""
    pending = list(reversed(body))
    while pending:
        node = pending.pop()
        yield node
        if hasattr(node, "body") or isinstance(node, ast.Match):
            if not into_definitions and isinstance(node, FunctionNode | ast.ClassDef):
                continue
            for block in reversed(_BLOCKS):
                pending += reversed(getattr(node, block, ()))


def imported_names(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Yields the names that an import binds, each with the dotted name that it stands for."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            package = "." * statement.level + (f"{statement.module}." if statement.module else "")
            yield alias.asname or alias.name, package + alias.name
        elif alias.asname:
            yield alias.asname, alias.name
        else:
            top = alias.name.partition(".")[0]
            yield top, top


def argument(call: ast.Call, position: int | None, *keywords: str) -> ast.expr | None:
    """Returns what a call passes at this position or under one of these keywords."""
    if position is not None and position < len(call.args):
        return None if any(isinstance(arg, ast.Starred) for arg in call.args[: position + 1]) else call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg in keywords), None)


def last_name(node: ast.AST) -> str:
    """Returns the name that a call, attribute or decorator ends in: "step" for `self.optimizer.step()`.

    Otherwise "".
    """
    if isinstance(node, ast.Call):
        node = node.func
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
