"""Lists a function's calls in order, through its helpers, each with the condition under which it is reached."""

import ast
import builtins
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.module import FunctionNode, Module, last_name, span_of
from firstfault_engine.analysis.precision import Place
from firstfault_engine.analysis.rule import Context
from firstfault_rules.lint._training.formulas import (
    FIRST_RANK,
    Flag,
    Formula,
    all_of,
    depends_on_rank,
    either,
    negation,
)
from firstfault_rules.lint._training.frames import Frame, ScopeNode

MAX_HELPER_DEPTH = 3
MAX_HELPERS = 200  # entered from one function
_LEAVES = (ast.Name, ast.Constant, ast.Load)
_PLAIN_PACKAGES = ("torch", "numpy", "math", "os", "time", "logging", "json", "tqdm")
_PLAIN_METHODS = ("info", "debug", "warning", "error", "append", "item", "items", "format", "join", "mkdir")
_FIRST_RANK_ONLY = re.compile(r"(?:rank_?(?:zero|0)|master|main(?:_process)?)_only|on_(?:local_)?main_process")


class Way(NamedTuple):
    """How a statement is reached."""

    condition: Formula = True
    splits: tuple[Place, ...] = ()  # the tests of the rank that the condition comes from
    calls: tuple[ast.Call, ...] = ()  # that lead into helpers, outermost first
    outermost: Formula = True  # the part of the condition that stands in the function where the walk began

    def under(self, condition: Formula, split: Place | None = None) -> "Way":
        return Way(
            all_of([self.condition, condition]),
            (*self.splits, split) if split and depends_on_rank(condition) else self.splits,
            self.calls,
            self.outermost if self.calls else all_of([self.outermost, condition]),
        )


class Visit(NamedTuple):
    call: ast.Call
    frame: Frame
    way: Way
    is_entered: bool  # the helper's own calls come next

    @property
    def place(self) -> Place:
        return Place(self.frame.module.path, span_of(self.call))

    @property
    def outermost_call(self) -> ast.Call:
        return (*self.way.calls, self.call)[0]


class _Ending(NamedTuple):
    """The conditions, from the start of a block, for getting past its end and for not leaving the function."""

    goes_on: Formula = True
    stays: Formula = True
    split: Place | None = None


Helper = tuple[Module, FunctionNode]
FindHelper = Callable[[Frame, ast.Call, Way], Helper | None]


def scope_of(module: Module, node: ast.AST) -> ScopeNode:
    return module.function_of(node) or module.tree


def is_plain(module: Module, call: ast.Call) -> bool:
    """Whether a call's spelling shows that it runs none of the project's code, so that none has to be followed."""
    if isinstance(call.func, ast.Name) and hasattr(builtins, call.func.id):
        return True
    package = (module.qualified(call.func) or "").partition(".")[0]
    return package in _PLAIN_PACKAGES or (isinstance(call.func, ast.Attribute) and call.func.attr in _PLAIN_METHODS)


def visits(frame: Frame, find_helper: FindHelper) -> list[Visit]:
    """Returns the calls that can run. `find_helper` gives the definition of each that is to be followed."""
    walk = _Walk(find_helper)
    walk.function(frame, Way())
    return walk.found


class _Walk:
    def __init__(self, find_helper: FindHelper) -> None:
        self.found: list[Visit] = []
        self._find_helper = find_helper
        self._contexts: dict[Path, Context | None] = {}
        self._entered = 0

    def function(self, frame: Frame, way: Way) -> None:
        for decorator in getattr(frame.scope, "decorator_list", ()):
            if frame.is_job and _FIRST_RANK_ONLY.fullmatch(last_name(decorator)):
                way = way.under(FIRST_RANK, Place(frame.module.path, span_of(decorator)))
        self._block(frame, frame.scope.body, way)

    def _block(self, frame: Frame, body: Sequence[ast.stmt], way: Way) -> _Ending:
        whole = _Ending()
        for statement in body:
            if way.condition is False:
                break
            ending = self._statement(frame, statement, way)
            if ending.goes_on is not True:
                way = way.under(ending.goes_on, ending.split)
                goes_on, stays = all_of([whole.goes_on, ending.goes_on]), all_of([whole.stays, ending.stays])
                whole = _Ending(goes_on, stays, whole.split or ending.split)
        return whole

    def _statement(self, frame: Frame, statement: ast.stmt, way: Way) -> _Ending:
        if isinstance(statement, FunctionNode | ast.ClassDef):
            return _Ending()
        for part in _own_expressions(statement):
            self._expression(frame, part, way)
        if isinstance(statement, ast.Return | ast.Break | ast.Continue):
            return _Ending(False, not isinstance(statement, ast.Return))
        if isinstance(statement, ast.If):
            test, place = frame.condition(statement.test), Place(frame.module.path, span_of(statement.test))
            one = self._block(frame, statement.body, way.under(test, place))
            other = self._block(frame, statement.orelse, way.under(negation(test), place))
            split = place if depends_on_rank(test) else one.split or other.split
            return _Ending(either(test, one.goes_on, other.goes_on), either(test, one.stays, other.stays), split)
        if isinstance(statement, ast.For | ast.AsyncFor | ast.While):
            inner = self._block(frame, statement.body, way)
            self._block(frame, statement.orelse, way)
            return inner._replace(goes_on=inner.stays)
        ending = self._block(frame, [*getattr(statement, "body", ()), *getattr(statement, "orelse", ())], way)
        for arm in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            self._block(frame, arm.body, way.under(Flag("", arm)))
        self._block(frame, getattr(statement, "finalbody", ()), way)
        return ending

    def _expression(self, frame: Frame, root: ast.AST, way: Way) -> None:
        pending: list[tuple[ast.AST, Way, bool]] = [(root, way, False)]
        while pending:
            node, way, has_arguments = pending.pop()
            if way.condition is False or isinstance(node, ast.Lambda):
                continue
            if isinstance(node, ast.Call):
                if has_arguments:
                    self._call(frame, node, way)
                    continue
                pending.append((node, way, True))
            parts = [(part, inner, False) for part, inner in _parts(frame, node, way) if type(part) not in _LEAVES]
            pending += reversed(parts)

    def _call(self, frame: Frame, call: ast.Call, way: Way) -> None:
        has_room = len(way.calls) < MAX_HELPER_DEPTH and self._entered < MAX_HELPERS
        helper = self._find_helper(frame, call, way) if has_room and not is_plain(frame.module, call) else None
        if helper and helper[0].path not in self._contexts:
            self._contexts[helper[0].path] = frame.context.at(helper[0].path)
        context = self._contexts[helper[0].path] if helper else None
        if helper and context and context.module is helper[0]:
            self._entered += 1
            self.found.append(Visit(call, frame, way, True))
            self.function(Frame(context, helper[1], frame, call), way._replace(calls=(*way.calls, call)))
        else:
            self.found.append(Visit(call, frame, way, False))


def _own_expressions(statement: ast.stmt) -> Iterator[ast.AST]:
    return (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem))


def _parts(frame: Frame, node: ast.AST, way: Way) -> Iterator[tuple[ast.AST, Way]]:
    """Yields an expression's parts in the order in which they run, each with its own way."""
    if not isinstance(node, ast.IfExp | ast.BoolOp):
        yield from ((part, way) for part in ast.iter_child_nodes(node))
    elif not any(isinstance(inner, ast.Call) for inner in ast.walk(node)):
        return
    elif isinstance(node, ast.IfExp):
        test, place = frame.condition(node.test), Place(frame.module.path, span_of(node.test))
        yield from ((node.test, way), (node.body, way.under(test, place)))
        yield node.orelse, way.under(negation(test), place)
    else:
        for part in node.values:
            yield part, way
            test, place = frame.condition(part), Place(frame.module.path, span_of(part))
            way = way.under(test if isinstance(node.op, ast.And) else negation(test), place)
