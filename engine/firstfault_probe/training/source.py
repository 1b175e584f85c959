"""Reads the user's source around a line, for what a run cannot show: which line to change, and what was meant."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.crash.objects import stored
from firstfault_probe.crash.statements import parsed
from firstfault_probe.files import is_users

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NO_CODE = compile("", "", "exec")


class Statement(NamedTuple):
    """Any but a `def` or a `class`. Its text, parts and targets leave out the block under it."""

    path: str
    node: ast.stmt
    scope: ast.stmt | None  # the function or class that holds it
    blocks: tuple[ast.stmt, ...]  # those around it within its scope, outermost first

    @property
    def function(self) -> str:
        return getattr(self.scope, "name", "<module>")

    @property
    def site(self) -> Site:
        return self.site_of(self.node)

    @property
    def text(self) -> str:
        return " ".join(map(ast.unparse, self._head)) if hasattr(self.node, "body") else ast.unparse(self.node)

    @property
    def parts(self) -> list[ast.AST]:
        """Its expressions, at any depth."""
        return [node for part in self._head for node in ast.walk(part)]

    @property
    def targets(self) -> list[ast.expr]:
        """The variables, attributes and items that it assigns to."""
        named = (each for each in self.parts if isinstance(each, (ast.Name, ast.Attribute, ast.Subscript)))
        return [each for each in named if isinstance(each.ctx, ast.Store)]

    @property
    def bound(self) -> list[str]:
        """Its targets as text."""
        return list(map(ast.unparse, self.targets))

    @property
    def siblings(self) -> list[Statement]:
        """All the statements of its scope, in order."""
        return [each for each in file_statements(self.path) if each.scope is self.scope]

    @property
    def body(self) -> list[Statement]:
        """The statements under it, at any depth."""
        return [each for each in self.siblings if self.node in each.blocks]

    @property
    def _head(self) -> list[ast.AST]:
        return [each for each in ast.iter_child_nodes(self.node) if isinstance(each, (ast.expr, ast.withitem))]

    def spans(self, line: int) -> bool:
        return self.node.lineno <= line <= (self.node.end_lineno or 0)

    def site_of(self, part: Any) -> Site:
        return site_in(self.path, part.lineno, self.function)


class _File(NamedTuple):
    lines: list[str]
    tree: ast.Module
    statements: list[Statement]
    by_line: dict[int, list[Statement]]  # for the lines that were asked about


_files: dict[str, _File] = {}


def _file(path: str) -> _File:
    """It is parsed again when `linecache` has read it again, as after an edit in a notebook's session."""
    lines = linecache.getlines(path)
    if path not in _files or _files[path].lines is not lines:
        tree = parsed("".join(lines))
        _files[path] = _File(lines, tree, list(_walk(path, tree, None, ())), {})
    return _files[path]


def _walk(path: str, node: ast.AST, scope: ast.stmt | None, blocks: tuple[ast.stmt, ...]) -> Iterator[Statement]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from _walk(path, child, child, ())
        elif isinstance(child, ast.stmt):
            yield Statement(path, child, scope, blocks)
            yield from _walk(path, child, scope, (*blocks, child))
        elif not isinstance(child, ast.expr):
            yield from _walk(path, child, scope, blocks)


def tree_of(path: str) -> ast.Module:
    return _file(path).tree


def file_statements(path: str) -> list[Statement]:
    return _file(path).statements


def site_in(path: str, line: int, function: str) -> Site:
    """The site of a line that is known by its text alone."""
    return _NO_CODE.replace(co_filename=path, co_name=function), line


def enclosing(site: Site) -> list[Statement]:
    """The statements around the line within its function, outermost first. The last is the line's own."""
    file, line = _file(site[0].co_filename), site[1]
    if line not in file.by_line:
        around = [each for each in file.statements if each.spans(line)]
        file.by_line[line] = [each for each in around if each.scope is around[-1].scope]
    return file.by_line[line]


def statement_at(site: Site | None) -> Statement | None:
    return next(reversed(enclosing(site)), None) if site else None


def statements_beside(site: Site | None) -> list[Statement]:
    """The statements of the function or script that holds the line."""
    statement = statement_at(site)
    return statement.siblings if statement else []


def statements_of(code: CodeType) -> list[Statement]:
    """The statements of a function or a script. For a lambda or a comprehension, those of what holds it."""
    named = (each for each in file_statements(code.co_filename) if each.function == code.co_name)
    first = next((each for each in named if each.node.lineno >= code.co_firstlineno), None)
    return first.siblings if first else statements_beside((code, code.co_firstlineno))


def text_at(site: Site | None) -> str:
    """The whole statement that the line is part of, or all that share the line."""
    around = enclosing(site) if site else []
    return "; ".join(each.text for each in around if each is around[-1] or not hasattr(each.node, "body"))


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
    for statement in (each for site in reversed(running_sites()) for each in statements_beside(site)):
        if any(word in statement.text for word in words):
            naming = (each for each in statement.parts if isinstance(each, ast.keyword) and each.arg in words)
            return statement.site_of(next(naming, statement.node))
    return None


def comments_at(site: Site) -> str:
    """The comment at the end of the line, and one on the line before."""
    before, own = (linecache.getline(site[0].co_filename, site[1] + shift).strip() for shift in (-1, 0))
    return (before if before.startswith("#") else "") + " " + own.partition("#")[2]


def words_in(*texts: str) -> set[str]:
    """The parts of names, in lower case: `valLoader` has "val" and "loader"."""
    return {word.lower() for text in texts for word in _WORD.findall(text)}


def names_in(node: ast.AST) -> set[str]:
    return {ast.unparse(each) for each in ast.walk(node) if isinstance(each, (ast.Name, ast.Attribute))}


def loop_depth(sites: Iterable[Site]) -> int:
    """How many loops the lines lie in, all told."""
    return sum(isinstance(each.node, LOOPS) for site in sites for each in enclosing(site)[:-1])


def uncalled(site: Site, method: str) -> Site | None:
    """The line in the site's function that names the method and does not call it, as `optimizer.step` does."""
    bare = (each for each in statements_beside(site) if isinstance(each.node, ast.Expr))
    return next((each.site for each in bare if each.text.endswith(f".{method}")), None)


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


def lines_setting(owner: object, name: str) -> list[Statement]:
    """The statements of the object's methods that assign to its attribute, those of the constructor first."""
    statements = (each for code in methods_of(type(owner)) for each in statements_of(code))
    return [each for each in statements if any(target.endswith(f".{name}") for target in each.bound)]
