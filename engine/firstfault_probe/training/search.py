"""Searches the user's files for lines that no hook sees run, such as the one that assigns a variable."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import FunctionType
from typing import Any

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.crash.objects import stored
from firstfault_probe.files import is_users
from firstfault_probe.training.source import Statement, enclosing, file_statements, statements_of

MAX_FILES = 300
MAX_CALL_DEPTH = 2

Test = Callable[[ast.AST], bool]


def body_of(owner: Any, method: str | None = None) -> list[Statement]:
    """The statements of a function, or of a method of a class, if it is the user's."""
    function = inspect.getattr_static(owner, method, None) if method else owner
    while type(function) is functools.partial:
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None) if type(function) is FunctionType else None
    if code is None or not is_users(code.co_filename):
        return []
    if code.co_name == "<lambda>":
        return enclosing((code, code.co_firstlineno))[-1:]
    return statements_of(code)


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


def is_said(*words: str) -> bool:
    """Whether one of the user's files has one of the words, in any case."""
    return bool(files_matching("(?i)" + "|".join(map(re.escape, words))))


def files_matching(pattern: str) -> list[str]:
    """The user's files whose text has it. A framework's checkout has hundreds, too many to parse."""
    return [path for path in _users_files() if re.search(pattern, _text(path))]


def _users_files() -> list[str]:
    paths = {stored(module).get("__file__") for module in list(sys.modules.values())}
    paths |= {code.co_filename for code, _ in running_sites()}
    return [path for path in paths if type(path) is str and path.endswith(".py") and is_users(path)]


def _known_files() -> list[str]:
    """Those that are running, and of those that have been imported the closest to the script."""
    running = [code.co_filename for code, _ in running_sites()]
    script = PurePath(*running[:1]).parts
    imported = sorted(_users_files(), key=lambda path: (-sum(map(str.__eq__, PurePath(path).parts, script)), path))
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
