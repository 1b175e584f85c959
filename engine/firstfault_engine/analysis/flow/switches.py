"""Tells, from a project's code and configuration files, the branches that none of its settings selects."""

import ast
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.configuration import Setting
from firstfault_engine.analysis.discovery import SOURCE_SUFFIXES
from firstfault_engine.analysis.flow.core.recording import EntryPoint, Recording
from firstfault_engine.analysis.flow.core.values import INTEGERS
from firstfault_engine.analysis.layout import is_test
from firstfault_engine.analysis.module import FunctionNode, Module, last_name, span_of
from firstfault_engine.analysis.suites import is_in_suite
from firstfault_engine.analysis.workspace import Workspace

_MAX_FILES = 25  # a name that more source files hold is too common to be one setting
_LOOK_UPS = {"getattr": 1, "get": 0, "pop": 0, "setdefault": 0}  # the position of the key, which the default follows
_EITHER = frozenset({True, False})
_SET_BY_TORCH = ("training", "requires_grad", "type")


class _Given(NamedTuple):
    value: ast.expr | None  # None if it is out of view
    is_default: bool = False


class Switches:
    """A setting is known by its name alone, so settings that share one have the values of all."""

    def __init__(self, workspace: Workspace, files_read: set[Path], runs: dict[EntryPoint, Recording]) -> None:
        self._workspace = workspace
        self._runs = runs
        self._files_read = files_read
        self._values: dict[str, frozenset[object] | None] = {}

    def is_off(self, module: Module, node: ast.AST) -> bool:
        """Whether a node is in a branch, or is an entry of a table, that none of the project's settings selects."""
        values_of = partial(self._values_at, module)
        is_unreached = any(needed not in _outcomes(test, values_of) for test, needed in _conditions(module, node))
        return is_unreached or self._is_never_picked(module, node)

    def is_passed_by(self, module: Module, node: ast.AST) -> bool:
        """Whether a run is seen to take the other branch than a node's, or does so unless an option is given."""
        return any(self._comes_out(module, test, not needed) for test, needed in _conditions(module, node))

    def may_look_up(self, owner: str, name: str) -> bool:
        """Whether `getattr` or `__dict__` can take this name from a module, by a key that the project computes."""
        mentions = self._workspace.mentions
        if mentions.watched_files_with(f"{owner}.__dict__["):
            return True
        for module in self._modules(mentions.watched_files_with(f"getattr({owner},"), owner):
            keys = (
                call.args[1] for call in module.calls("getattr") if call.args[1:] and last_name(call.args[0]) == owner
            )
            if any(name in (self._values_at(module, key) or [name]) for key in keys if type(key) is not ast.Constant):
                return True
        return False

    def values(self, name: str) -> frozenset[object] | None:
        """Returns the truth values and texts that a setting is given. None if it is computed, or up to the user."""
        if name not in self._values:
            self._values[name] = None  # for a setting that is made from itself by way of another
            found = self._search(name)
            is_setting = found and any(type(value) in (bool, str) for value in found)
            self._values[name] = frozenset(found) if found and is_setting else None
        return self._values[name]

    def _is_never_picked(self, module: Module, entry: ast.AST) -> bool:
        table = module.parent(entry)
        if not isinstance(table, ast.Dict) or entry not in table.values:
            return False
        match module.parent(table), table.keys[table.values.index(entry)]:
            case ast.Assign(targets=[ast.Name(id=name)]), ast.Constant(value=str(key)):
                users = self._modules(self._workspace.mentions.watched_files_with(name), name)
                picked = [values for user in users for values in self._keys_picked(user, name)]
                return bool(picked) and all(values and key not in values for values in picked)
        return False

    def _keys_picked(self, module: Module, table: str) -> Iterator[frozenset[object] | None]:
        """Yields the keys with which a file reads a table. None where it can take any entry."""
        for use in _named(module, table):
            match module.parent(use):
                case ast.Subscript(slice=key) if key is not use:
                    yield self._values_at(module, key)
                case ast.Assign() if isinstance(use.ctx, ast.Store):
                    pass
                case ast.Compare() | ast.Attribute(attr="keys"):
                    pass
                case _ if not is_in_isinstance(module, use):
                    yield None

    def _comes_out(self, module: Module, test: ast.expr, outcome: bool) -> bool:
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._comes_out(module, operand, not outcome)
            case ast.BoolOp(op=operator, values=parts):
                combine = any if isinstance(operator, ast.Or) == outcome else all
                return combine(self._comes_out(module, part, outcome) for part in parts)
            case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot() as sign], comparators=[ast.Constant(value=None)]):
                is_none = isinstance(sign, ast.Is) == outcome
                return any((value is None) == is_none for value in self._seen(module, left))
        if not outcome and self._is_opt_in(_setting_read_by(test)):
            return True
        seen = self._seen(module, test.left if isinstance(test, ast.Compare) else test) - {...}
        return any(_outcomes(test, partial(_only, value)) == {outcome} for value in seen)

    def _is_opt_in(self, name: str | None) -> bool:
        """Whether an option switches it on, and no launch script gives that option."""
        if name is None:
            return False
        mentions = self._workspace.mentions
        option = rf"--(?:(?:use|enable)[_-])?{re.sub('^(?:use|enable)_', '', name).replace('_', '[_-]')}(?![\w-])"
        files = mentions.files_matching(re.compile(option), "--")
        self._files_read.update(files)
        declared = re.compile(rf"""{option}["'][^()]*store_true""")
        return bool(files) and all(declared.search(mentions.text(path)) for path in files)

    def _values_at(self, module: Module, node: ast.expr) -> frozenset[object] | None:
        """A search by name can miss the way in which a value arrives, so those that runs are seen to bring count."""
        values = self._values_of(node)
        return values and values | self._seen(module, node)

    def _seen(self, module: Module, node: ast.expr) -> set[object]:
        """Returns what an expression is certain to be on the runs in 16 bits, tests apart. `...` is any tensor."""
        values: set[object] = set()
        for entry, recording in self._runs.items():
            seen = recording.observations.get(module.path, {}).get(span_of(node)) if recording.sources else None
            if seen and not is_in_suite(self._workspace, entry.path, self._files_read):
                for tensor, constants, *_ in seen:
                    if len(constants) == 1 and tensor == INTEGERS:
                        values.add(constants[0].value)
                    elif not constants and not tensor.guessed and tensor.dtype != "other":
                        values.add(...)
        return values

    def _values_of(self, node: ast.expr) -> frozenset[object] | None:
        return self.values(name) if (name := _setting_read_by(node)) else None

    def _search(self, name: str) -> set[object] | None:
        mentions = self._workspace.mentions
        if sum(path.suffix in SOURCE_SUFFIXES for path in mentions.files_with(name)) > _MAX_FILES:
            return None
        paths = sorted({*mentions.watched_files_with(name), *mentions.watched_files_with(name.replace("_", "-"))})
        sources = [path for path in paths if path.suffix in SOURCE_SUFFIXES]
        self._files_read.update(paths)
        option = re.compile(rf"""["']--?(?:no[_-])?{name.replace("_", "[_-]")}["'/]""")
        if any(option.search(mentions.text(path)) for path in sources):
            return None
        written = (self._workspace.configuration.settings_of(path) for path in paths if path not in sources)
        settings = [setting for each in written for setting in each if setting.keys[-1] == name]
        found = {setting.value for setting in settings}
        if any(value is ... or "$" in str(value) for value in found):
            return None
        skips_defaults = self._is_set_everywhere(settings)
        is_read_in, is_stored = False, bool(settings)
        for module in self._modules(sources, name):
            for value, is_default in self._given_in(module, name):
                is_passed_on = value is not None and _setting_read_by(value) == name
                is_read_in |= is_passed_on and _is_taken_from_settings(value)
                is_stored |= not is_default and not is_passed_on
                if isinstance(value, ast.Constant):
                    found |= set() if is_default and skips_defaults else {value.value}
                elif not is_passed_on:
                    if value is None or (others := self._values_of(value)) is None:
                        return None
                    found |= others
        return None if is_read_in and not is_stored else found  # a key that nothing stores comes from the user

    def _is_set_everywhere(self, settings: list[Setting]) -> bool:
        """Whether configuration files set it, and none of their like leaves a default in force.

        Those have the same section or, for a key at the top, lie in the same folder.
        """
        files = {setting.place.path for setting in settings}
        sections = {next((key for key in each.keys[-2::-1] if key != "params"), "") for each in settings}
        others = {path for section in sections - {""} for path in self._workspace.mentions.files_with(str(section))}
        if "" in sections:
            folders = {path.parent for path in files}
            others.update(path for path in self._workspace.files if path.parent in folders)
        suffixes = {path.suffix for path in files}
        return bool(files) and all(path in files for path in others if path.suffix in suffixes)

    def _modules(self, paths: list[Path], name: str) -> Iterator[Module]:
        """Yields the files that hold a word, those that cost no parsing first. A test offers the user nothing."""
        workspace, word = self._workspace, re.compile(rf"{name}\b(?<!\w{name})")
        for path in sorted(paths, key=lambda path: not workspace.is_parsed(path)):
            if path.suffix in SOURCE_SUFFIXES and word.search(workspace.mentions.text(path)):
                self._files_read.add(path)
                if not is_test(path, workspace.project) and (module := workspace.last_good_module(path)):
                    yield module

    def _given_in(self, module: Module, name: str) -> Iterator[_Given]:
        """Yields what a file assigns to a name, passes for it or puts under it as a key."""
        yield from (_assigned(module, node) for node in _named(module, name) if isinstance(node.ctx, ast.Store))
        passed = (keyword for keyword in module.nodes(ast.keyword) if keyword.arg == name)
        yield from (_Given(keyword.value) for keyword in passed if not _is_in_self_test(module, keyword))
        for key in (node for node in module.nodes(ast.Constant) if node.value == name):
            yield from _put_under(module, key)
        for function in module.nodes(ast.FunctionDef):
            yield from self._bound_to(module, function, name)

    def _bound_to(self, module: Module, function: ast.FunctionDef, name: str) -> Iterator[_Given]:
        """Yields a parameter's default, and what is passed for it by position."""
        signature, owner = function.args, module.parent(function)
        positional = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
        keyword_only = dict(zip((each.arg for each in signature.kwonlyargs), signature.kw_defaults, strict=True))
        if name not in positional and name not in keyword_only:
            return
        if default := defaults.get(name) or keyword_only.get(name):
            yield _Given(default, is_default=True)
        callee = owner.name if function.name == "__init__" and isinstance(owner, ast.ClassDef) else function.name
        naming = self._workspace.mentions.files_with(callee)
        if any(map(self._is_interface, naming)):
            yield _Given(None)
        uses = _named(module, callee) if owner is module.tree else ()
        if any(getattr(module.parent(use), "func", None) is not use for use in uses):
            yield _Given(None)  # it is handed to something else to call, such as `fire.Fire`
        users = self._modules(naming, callee)
        calls = [] if callee == "forward" else [call for user in users for call in _calls_in(user, callee)]
        if not calls and function.name != "__init__":  # a configuration file can build a class, but calls no function
            yield _Given(None)
        index = positional.index(name) - (positional[0] in ("self", "cls")) if name in positional else None
        for call in calls if index is not None else ():
            if not any(isinstance(each, ast.Starred) for each in call.args):
                yield from map(_Given, call.args[index:][:1])
            elif last_name(call) != "__init__":  # a subclass hands on its own arguments
                yield _Given(None)

    def _is_interface(self, path: Path) -> bool:
        """Whether it is the `__init__` of a package that is there to be installed, whose users pass what they like."""
        if path.stem != "__init__" or self._workspace.module_in(path.parent.parent, "__init__"):
            return False
        return is_installable(self._workspace)


def is_installable(workspace: Workspace) -> bool:
    """Whether the project is made into a package."""
    paths = (path for name in ("setup.py", "pyproject.toml") if (path := workspace.project / name) in workspace.files)
    return any(mark in workspace.mentions.text(path) for path in paths for mark in ("setup(", "[project]", "poetry"))


def _outcomes(test: ast.expr, values_of: Callable[[ast.expr], frozenset[object] | None]) -> frozenset[bool]:
    """Returns the ways in which a test can come out."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return frozenset(not outcome for outcome in _outcomes(operand, values_of))
        case ast.BoolOp(op=operator, values=parts):
            ends, outcomes = isinstance(operator, ast.Or), [_outcomes(part, values_of) for part in parts]
            goes_on = {not ends} if all((not ends) in each for each in outcomes) else set()
            return frozenset(goes_on | ({ends} if any(ends in each for each in outcomes) else set()))
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn() as operator]):
            right = test.comparators[0]
            named = getattr(right, "elts", [None]) if isinstance(operator, ast.In | ast.NotIn) else [right]
            texts = {each.value if isinstance(each, ast.Constant) else None for each in named}
            values = values_of(left) if all(type(text) is str for text in texts) else None
            is_negated = isinstance(operator, ast.NotEq | ast.NotIn)
            return frozenset((value in texts) != is_negated for value in values) if values else _EITHER
    values = values_of(test)
    return frozenset(map(bool, values)) if values else _EITHER


def _only(value: object, _: ast.expr) -> frozenset[object]:
    return frozenset([value])


def _conditions(module: Module, node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Yields the tests around a node and of the early returns before it, each with the outcome that it needs."""
    for inner, outer in pairwise((node, *module.ancestors(node))):
        if isinstance(outer, ast.If) and inner is not outer.test:
            yield outer.test, inner in outer.body
        elif isinstance(outer, ast.IfExp) and inner is not outer.test:
            yield outer.test, inner is outer.body
        if isinstance(outer, FunctionNode) and inner in outer.body:
            for before in outer.body[: outer.body.index(inner)]:
                if isinstance(before, ast.If) and isinstance(before.body[-1], ast.Return):
                    yield before.test, False


def is_in_isinstance(module: Module, node: ast.AST) -> bool:
    return any(isinstance(outer, ast.Call) and last_name(outer) == "isinstance" for outer in module.ancestors(node))


def _named(module: Module, name: str) -> Iterator[ast.Name | ast.Attribute]:
    yield from (node for node in module.nodes(ast.Name) if node.id == name)
    yield from (node for node in module.nodes(ast.Attribute) if node.attr == name)


def _is_in_self_test(module: Module, node: ast.AST) -> bool:
    """Whether it is in the block that tries out a file of models when that is run by itself."""
    tests = (outer.test for outer in module.ancestors(node) if isinstance(outer, ast.If))
    return any(module.source(test).startswith("__name__") for test in tests) and "def forward(" in module.text


def _setting_read_by(node: ast.expr) -> str | None:
    """Returns "kind" for `kind`, `self.kind`, `config["kind"]`, `getattr(config, "kind", None)` and `kind.lower()`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name if name.isidentifier() and name not in _SET_BY_TORCH else None
        case ast.Call(func=ast.Attribute(value=text, attr="lower")):
            return _setting_read_by(text)
        case ast.Call(func=ast.Attribute(value=table)) if last_name(table) == "environ":
            return None
        case ast.Call(func=function, args=arguments) if last_name(function) in _LOOK_UPS:
            keys = [key.value for key in arguments[_LOOK_UPS[last_name(function)] :][:1] if type(key) is ast.Constant]
            return next((key for key in keys if isinstance(key, str) and key.isidentifier()), None)
    return None


def _is_taken_from_settings(node: ast.expr | None) -> bool:
    """Whether it is `config["kind"]` or `config.kind`, which has no default."""
    return isinstance(node, ast.Subscript | ast.Attribute) and last_name(node.value) != "self"


def _assigned(module: Module, target: ast.expr) -> _Given:
    """Returns what is assigned. A class's field is there for the user to set."""
    statement = module.parent(target)
    if isinstance(statement, ast.Assign | ast.AnnAssign) and not isinstance(module.parent(statement), ast.ClassDef):
        return _Given(statement.value)
    return _Given(None)


def _put_under(module: Module, key: ast.Constant) -> Iterator[_Given]:
    """Yields what goes with a name that is written as a text: its value in a table, or the default of a look-up."""
    match module.parent(key):
        case ast.Dict(keys=keys, values=values) if key in keys:
            yield _Given(values[keys.index(key)])
        case ast.Subscript(ctx=context) as item:
            yield from [_assigned(module, item)] if isinstance(context, ast.Store) else []
        case ast.Call(args=arguments) as call if _setting_read_by(call) == key.value:
            default = arguments[arguments.index(key) + 1 :] or [ast.Constant(None)]
            yield _Given(default[0], is_default=True)
        case ast.Call(func=ast.Name(id="hasattr")) | ast.Compare():
            pass
        case _:
            yield _Given(None)


def _calls_in(module: Module, callee: str) -> list[ast.Call]:
    """Returns the calls of a function or class, and those by which a subclass sets that class up."""
    heirs = (each for each in module.nodes(ast.ClassDef) if callee in map(last_name, each.bases))
    owners = set(heirs)
    return [*module.calls(callee), *(call for call in module.calls("__init__") if module.class_of(call) in owners)]
