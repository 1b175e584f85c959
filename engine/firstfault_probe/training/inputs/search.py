"""Searches the user's files for lines that no hook sees run, such as the one that assigns a variable."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from types import FunctionType
from typing import Any, NamedTuple

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.crash.objects import stored
from firstfault_probe.files import is_users
from firstfault_probe.training.source import FUNCTIONS, tree_of, users_files

MAX_FILES = 300
MAX_CALL_DEPTH = 2

_NO_CODE = compile("", "", "exec")

Test = Callable[[ast.AST], bool]


class Statement(NamedTuple):
    path: str
    function: str
    node: ast.stmt
    around: tuple[ast.stmt, ...]  # the blocks and definitions that hold it, outermost first

    @property
    def site(self) -> Site:
        return self.site_of(self.node)

    @property
    def scope(self) -> ast.stmt | None:
        return next((each for each in reversed(self.around) if isinstance(each, (*FUNCTIONS, ast.ClassDef))), None)

    @property
    def parts(self) -> list[ast.AST]:
        """Every expression of it, without those in its body."""
        own = (each for each in ast.iter_child_nodes(self.node) if isinstance(each, (ast.expr, ast.withitem)))
        return [node for part in own for node in ast.walk(part)]

    @property
    def bound(self) -> list[str]:
        """The variables, attributes and items that it assigns to."""
        targets = (each for each in self.parts if isinstance(each, (ast.Name, ast.Attribute, ast.Subscript)))
        return [ast.unparse(each) for each in targets if isinstance(each.ctx, ast.Store)]

    def site_of(self, part: Any) -> Site:
        return site_in(self.path, part.lineno, self.function)


def site_in(path: str, line: int, function: str) -> Site:
    """The site of a line that is known by its text alone."""
    return _NO_CODE.replace(co_filename=path, co_name=function), line


def file_statements(path: str) -> list[Statement]:
    """All of a file, in order, without the definitions themselves."""
    return _statements(path, _text(path))


def statement_at(site: Site) -> Statement | None:
    inner_first = reversed(file_statements(site[0].co_filename))
    return next((each for each in inner_first if each.node.lineno <= site[1] <= (each.node.end_lineno or 0)), None)


def beside(statement: Statement) -> list[Statement]:
    """The statements of the same function."""
    return [each for each in file_statements(statement.path) if each.scope is statement.scope]


def body_of(owner: Any, method: str | None = None) -> list[Statement]:
    """The statements of a function, or of a method of a class, if it is the user's."""
    function = inspect.getattr_static(owner, method, None) if method else owner
    while type(function) is functools.partial:
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None) if type(function) is FunctionType else None
    if code is None or not is_users(code.co_filename):
        return []
    statements = file_statements(code.co_filename)
    if code.co_name == "<lambda>":
        return list(filter(None, [statement_at((code, code.co_firstlineno))]))
    first = next(
        (each for each in statements if each.function == code.co_name and each.node.lineno >= code.co_firstlineno), None
    )
    return beside(first) if first else []


def called_from(statements: Iterable[Statement], depth: int = MAX_CALL_DEPTH) -> list[Statement]:
    """The statements of the user's functions that these call, where the name leaves no doubt."""
    names = {called_name(part) for each in statements for part in each.parts} - {"", "forward", "__init__"}
    found: list[Statement] = []
    defined = [(name, path) for path in _known_files() for name in _defined_in(_text(path)) if name in names]
    counts = Counter(name for name, _ in defined)
    for name, path in defined:
        if counts[name] == 1:
            found += [each for each in file_statements(path) if each.function == name]
    return list(dict.fromkeys(found + called_from(found, depth - 1))) if found and depth > 1 else found


def _known_files() -> list[str]:
    """Those that are running, and of those that have been imported the closest to the script."""
    running = [code.co_filename for code, _ in running_sites()]
    script = PurePath(*running[:1]).parts
    imported = sorted(users_files(), key=lambda path: (-sum(map(str.__eq__, PurePath(path).parts, script)), path))
    return list(dict.fromkeys(running + imported))[:MAX_FILES]


def nearby_statements() -> list[Statement]:
    """Those of the running files, and of the user's files that they import."""
    running = list(dict.fromkeys(code.co_filename for code, _ in running_sites()))
    statements = [each for path in running for each in file_statements(path)]
    names = [name for each in statements for name in _imported_by(each.node)]
    imported = {stored(sys.modules.get(name)).get("__file__") for name in names}
    others = [path for path in _known_files() if path in imported and path not in running]
    return statements + [each for path in others for each in file_statements(path)]


def _imported_by(node: ast.stmt) -> list[str]:
    """The names that may be modules."""
    if isinstance(node, ast.ImportFrom):
        return [node.module or "", *(f"{node.module}.{each.name}" for each in node.names)]
    return [each.name for each in node.names] if isinstance(node, ast.Import) else []


def matching(statements: Iterable[Statement], test: Test) -> list[Site]:
    """For each statement with a part that passes the test, the line of that part."""
    firsts = ((each, next(filter(test, each.parts), None)) for each in statements)
    return [each.site_of(part) for each, part in firsts if part is not None]


def only(sites: list[Site]) -> Site | None:
    return sites[0] if len(set(sites)) == 1 else None


def attribute_site(owner: object, name: str) -> Site | None:
    """The line of the object's constructor that sets an attribute."""
    statements = (each for kind in type(owner).__mro__ for each in reversed(body_of(vars(kind).get("__init__"))))
    return next((each.site for each in statements if f"self.{name}" in each.bound), None)


def calls(*names: str) -> Test:
    return lambda node: called_name(node) in names


def called_name(node: ast.AST) -> str:
    """The last part of the name that a call calls, or "" for anything else."""
    return getattr(node.func, "attr", "") or getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""


def _text(path: str) -> str:
    return "".join(linecache.getlines(path))


@functools.lru_cache(maxsize=MAX_FILES)
def _defined_in(text: str) -> list[str]:
    """The names of its functions, without parsing it."""
    return re.findall(r"\bdef (\w+)\(", text)


@functools.lru_cache(maxsize=32)
def _statements(path: str, text: str) -> list[Statement]:
    """The text is only the cache's key, as a notebook's cell or a file may change."""
    return list(_walk(path, "<module>", tree_of(path), ()))


def _walk(path: str, function: str, node: ast.AST, around: tuple[ast.stmt, ...]) -> Iterator[Statement]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from _walk(path, child.name, child, (*around, child))
        elif isinstance(child, ast.stmt):
            yield Statement(path, function, child, around)
            yield from _walk(path, function, child, (*around, child))
        elif not isinstance(child, ast.expr):
            yield from _walk(path, function, child, around)
