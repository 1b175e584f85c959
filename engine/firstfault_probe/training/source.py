"""Reads the user's source around a line, for what a run cannot show: which line to change, and what was meant."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.crash.objects import stored
from firstfault_probe.crash.statements import parsed
from firstfault_probe.files import is_users

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def tree_of(path: str) -> ast.Module:
    return parsed("".join(linecache.getlines(path)))


@functools.lru_cache(maxsize=512)
def _nesting(path: str, line: int) -> tuple[ast.stmt, ...]:
    around = (each for each in ast.walk(tree_of(path)) if isinstance(each, ast.stmt))
    return tuple(each for each in around if _first_line(each) <= line <= (each.end_lineno or 0))


def _first_line(statement: ast.stmt) -> int:
    return min(each.lineno for each in [statement, *getattr(statement, "decorator_list", ())])


def enclosing(site: Site) -> list[ast.stmt]:
    """The statements around the line within its function, outermost first. The last is the line's own."""
    around = _nesting(site[0].co_filename, site[1])
    start = max((at + 1 for at, each in enumerate(around) if isinstance(each, FUNCTIONS)), default=0)
    return list(around[start:])


def scope_of(site: Site) -> ast.AST:
    """The function that holds the line, or else its file."""
    functions = [each for each in _nesting(site[0].co_filename, site[1]) if isinstance(each, FUNCTIONS)]
    return functions[-1] if functions else tree_of(site[0].co_filename)


def statements_in(scope: ast.AST) -> Iterator[ast.stmt]:
    """In order, without those of the functions and classes that it defines."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef, ast.expr)):
            yield from statements_in(child)


def head_of(statement: ast.AST) -> str:
    """The statement as text, without the block under it."""
    if not hasattr(statement, "body"):
        return ast.unparse(statement)
    parts = (each for each in ast.iter_child_nodes(statement) if isinstance(each, (ast.expr, ast.withitem)))
    return " ".join(map(ast.unparse, parts))


def text_at(site: Site | None) -> str:
    around = enclosing(site) if site else []
    return "; ".join(head_of(each) for each in around if each is around[-1] or not hasattr(each, "body"))


def if_it_says(site: Site | None, word: str) -> Site | None:
    """Returns the site if its statement has the word. `trainer.fit()` is running too, but is not the line to change."""
    return site if word in text_at(site) else None


def line_making(made: object, word: str) -> Site | None:
    """The running line that makes this object, and is no trainer's call: it names the class, or has the word."""
    own = set(methods_of(type(made)))
    site = next((each for each in reversed(running_sites()) if each[0] not in own), None)
    text = text_at(site).lower()
    return site if word in text or any(kind.__name__.lower() in text for kind in type(made).__mro__[:-1]) else None


def running_line_with(*words: str) -> Site | None:
    """The first line with one of the words in the user's functions that are running, from the innermost."""
    for code, _ in reversed(running_sites()):
        for statement, site in statements_of(code):
            if any(word in head_of(statement) for word in words):
                naming = (each for each in ast.walk(statement) if isinstance(each, ast.keyword) and each.arg in words)
                return code, next((each.lineno for each in naming), site[1])
    return None


def comments_at(site: Site) -> str:
    """The comment at the end of the line, and one on the line before."""
    before, own = (linecache.getline(site[0].co_filename, site[1] + shift).strip() for shift in (-1, 0))
    return (before if before.startswith("#") else "") + " " + own.partition("#")[2]


def words_in(*texts: str) -> set[str]:
    """The parts of names, in lower case: `valLoader` has "val" and "loader"."""
    return {word.lower() for text in texts for word in _WORD.findall(text)}


def targets_of(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    return [statement.target] if isinstance(statement, (ast.AugAssign, ast.AnnAssign)) else []


def names_in(node: ast.AST) -> set[str]:
    return {ast.unparse(each) for each in ast.walk(node) if isinstance(each, (ast.Name, ast.Attribute))}


def loops_around(sites: Iterable[Site]) -> int:
    return sum(isinstance(each, LOOPS) for site in sites for each in enclosing(site)[:-1])


def uncalled(site: Site, method: str) -> Site | None:
    """The line in the site's function that names the method and does not call it, as `optimizer.step` does."""
    for each in statements_in(scope_of(site)):
        if isinstance(each, ast.Expr) and isinstance(each.value, ast.Attribute) and each.value.attr == method:
            return site[0], each.lineno
    return None


def methods_of(kind: type) -> tuple[CodeType, ...]:
    """The code of the methods that the user wrote, the constructor first."""
    return _methods_of(kind)


@functools.lru_cache(maxsize=256)
def _methods_of(kind: type) -> tuple[CodeType, ...]:
    codes = (
        getattr(stored(method).get("__wrapped__", method), "__code__", None)
        for base in kind.__mro__
        for _, method in sorted(vars(base).items(), key=lambda each: each[0] != "__init__")
    )
    return tuple(code for code in codes if type(code) is CodeType and is_users(code.co_filename))


def statements_of(code: CodeType) -> Iterator[tuple[ast.stmt, Site]]:
    scope = tree_of(code.co_filename) if code.co_name == "<module>" else scope_of((code, code.co_firstlineno))
    return ((each, (code, each.lineno)) for each in statements_in(scope))


def is_said(*words: str) -> bool:
    """Whether one of the user's files has one of the words, in any case."""
    return bool(files_matching("(?i)" + "|".join(map(re.escape, words))))


def files_matching(pattern: str) -> list[str]:
    """The user's files whose text has it. A framework's checkout has hundreds, too many to parse."""
    return [path for path in users_files() if re.search(pattern, "".join(linecache.getlines(path)))]


def users_files() -> list[str]:
    paths = {stored(module).get("__file__") for module in list(sys.modules.values())}
    paths |= {code.co_filename for code, _ in running_sites()}
    return [path for path in paths if type(path) is str and path.endswith(".py") and is_users(path)]
