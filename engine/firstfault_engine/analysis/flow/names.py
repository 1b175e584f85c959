"""Resolves names and imports. Of an imported file, only the statements that make the wanted name are followed."""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

from firstfault_engine.analysis.flow.core.recording import CallContext
from firstfault_engine.analysis.flow.core.state import MAX_FILES_WITHOUT_FP16, Frame, State
from firstfault_engine.analysis.flow.core.values import (
    Const,
    Import,
    Library,
    OneOf,
    Package,
    Scope,
    Unknown,
    Value,
    join_all,
)
from firstfault_engine.analysis.flow.stubs.dtypes import library_value
from firstfault_engine.analysis.module import FunctionNode, Module, imported_names, last_name, statements

MAX_STAR_IMPORTS = 30  # a file with more is an index of a large library, too costly to search
_SET_UP = "<set-up>"

_makers: WeakKeyDictionary[Module, dict[str, list[ast.stmt]]] = WeakKeyDictionary()
_stars: WeakKeyDictionary[Module, list[str]] = WeakKeyDictionary()


def look_up(state: State, scope: Scope, name: str) -> Value:
    while name not in scope.names and scope.outer:
        scope = scope.outer
    value = scope.names.get(name) or global_value(state, scope, name)
    if value is None:
        if name == "__name__":
            return Const(scope.module.path.stem)
        return Library(f"builtins.{name}") if hasattr(builtins, name) else Unknown(name)
    return resolved(state, value)


def global_value(state: State, scope: Scope, name: str) -> Value | None:
    if name not in scope.names:
        for statement in makers(scope.module).get(name, ()):
            if statement not in state.executed:
                _execute_at_top(state, scope, statement)
            if isinstance(statement, ast.ClassDef) and state.is_infrastructure(scope.module):
                break  # what patches it afterwards is of no more interest than its methods
    return scope.names.get(name) or _from_star_imports(state, scope, name)


def package_attribute(state: State, package: Package, name: str) -> Value:
    file = package.path if package.path.suffix == ".py" else package.path / "__init__.py"
    submodule = None if file == package.path else state.workspace.module_in(package.path, name)
    scope = _globals_of(state, file)
    value = global_value(state, scope, name) if scope else None
    value = Unknown(name) if value is None else resolved(state, value)
    # `from . import layers` in a package leads back here, and ends as an import cycle does.
    return Package(submodule) if submodule and type(value) is Unknown else value


def resolved(state: State, value: Value) -> Value:
    if type(value) is OneOf and any(type(option) is Import for option in value.options):
        return join_all(resolved(state, option) for option in value.options)
    if type(value) is not Import:
        return value
    if value not in state.imported:
        state.imported[value] = Unknown()  # an import cycle ends here
        state.imported[value] = _follow(state, value)
    found = state.imported[value]
    return library_value(state, found.name, None) if type(found) is Library else found


def _follow(state: State, imported: Import) -> Value:
    state.recording.imported.update(imported.target.split("."))
    found = state.workspace.resolve(imported.importer, imported.target, state.entry_path)
    if found is None:
        return Unknown() if imported.target.startswith(".") else Library(imported.target)
    if state.is_infrastructure(state.globals[imported.importer].module) and imported.importer.stem != "__init__":
        return Unknown()
    path, rest = found
    value: Value = Package(path)
    for index, name in enumerate(rest, 1):
        value = (_submodule(state, value, name) if index < len(rest) else None) or state.attribute(value, name)
    return value


def _submodule(state: State, package: Value, name: str) -> Package | None:
    """Returns the module that an import passes through, whatever its package binds to that name."""
    if type(package) is not Package or package.path.suffix == ".py":
        return None
    _globals_of(state, package.path / "__init__.py")
    path = state.workspace.module_in(package.path, name)
    return Package(path) if path else None


def _globals_of(state: State, path: Path) -> Scope | None:
    if path not in state.globals:
        if state.is_library and len(state.globals) > MAX_FILES_WITHOUT_FP16 and not state.halved:
            return None
        state.recording.read.add(path)
        if not state.workspace.is_parsed(path):
            if state.is_draft:
                return None
            state.pause()
        edited = state.audit.edited.get(path) if state.audit else None
        module = edited or state.workspace.last_good_module(path)
        if module is None:
            return None
        scope = state.globals[path] = Scope(module)
        state.cycles.append(scope.names)
        set_up(state, scope)
    return state.globals[path]


def set_up(state: State, scope: Scope) -> None:
    """Runs what importing a file does for others: changing the default dtype, and registering classes."""
    if not state.is_local and _SET_UP in makers(scope.module):
        global_value(state, scope, _SET_UP)


def _execute_at_top(state: State, scope: Scope, statement: ast.stmt) -> None:
    def run() -> None:
        state.frame = Frame(scope, CallContext(None, (), False))
        state.execute([statement])

    state.executed.add(statement)
    state.outside_branches(run)


def _from_star_imports(state: State, scope: Scope, name: str) -> Value | None:
    if "*" not in makers(scope.module) or (scope, name) in state.searched or hasattr(builtins, name):
        return None
    state.searched.add((scope, name))
    targets = _star_targets(scope.module)
    if len(targets) > MAX_STAR_IMPORTS:
        return None
    guess: Value | None = None
    for target in reversed(targets):
        value = _follow(state, Import(scope.module.path, target + name))
        if type(value) is Library and value.name == target + name:
            guess = value if target.startswith("torch") else guess
        elif type(value) is not Unknown:
            guess = value
            break
    if guess is not None:
        scope.names[name] = guess
    return guess


def _star_targets(module: Module) -> list[str]:
    if module not in _stars:
        found = statements(makers(module)["*"], into_definitions=False)
        imports = (node for node in found if isinstance(node, ast.ImportFrom) and node.names[0].name == "*")
        _stars[module] = [target.removesuffix("*") for node in imports for _, target in imported_names(node)]
    return _stars[module]


def makers(module: Module) -> dict[str, list[ast.stmt]]:
    """Returns, for each global name, the top-level statements that bind or change it."""
    if module not in _makers:
        found: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        for top in _top_level(module):
            for name in {name for inner in statements([top], into_definitions=False) for name in _made_by(inner)}:
                found[name].append(top)
        _makers[module] = dict(found)
    return _makers[module]


def _top_level(module: Module) -> Iterator[ast.stmt]:
    """Yields a file's statements. Of `if TYPE_CHECKING` those of both branches come one by one, and its imports last.

    A large library imports all that it exports there, and its other branch builds a lazy module.
    """
    for top in module.tree.body:
        if isinstance(top, ast.If) and last_name(top.test) == "TYPE_CHECKING":
            imports = [each for each in top.body if isinstance(each, ast.Import | ast.ImportFrom)]
            yield from (*(each for each in top.body if each not in imports), *top.orelse, *imports)
        else:
            yield top


def _made_by(statement: ast.AST) -> Iterator[str]:
    if isinstance(statement, FunctionNode | ast.ClassDef):
        yield statement.name
        if any(map(is_registration, statement.decorator_list)):
            yield _SET_UP
    elif isinstance(statement, ast.Import | ast.ImportFrom):
        yield from (name for name, _ in imported_names(statement))
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
            yield from filter(None, map(_root, parts))
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        callee = statement.value.func
        if isinstance(callee, ast.Attribute) and callee.attr.startswith("set_default_"):
            yield _SET_UP
        elif isinstance(callee, ast.Attribute) and (name := _root(callee)) and name != "torch":
            yield name


def is_registration(decorator: ast.expr) -> bool:
    return last_name(decorator).lower().startswith("register")


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None
