"""Models the ways to find a class or function by its name: `importlib`, hydra, a module's `__dict__` and registries."""

import ast
import re
from collections.abc import Callable
from itertools import islice, product

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    MAX_OPTIONS,
    NONE,
    Const,
    DictValue,
    Import,
    Library,
    Package,
    Partial,
    Section,
    Unknown,
    Value,
    constants,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.configuration import project_configuration, section_item

MAX_TARGETS = 3  # followed of the files that may fill one part of a hydra configuration

_DOTTED_NAME = re.compile(r"\.*[^\W\d]\w*(?:\.\w+)*")


def named_in(state: State, module: Package, name: Value) -> Value:
    """Returns what a module has under a name that may be computed."""
    return join_all(
        state.attribute(module, option.value) if type(option) is Const and type(option.value) is str else Unknown()
        for option in options(name)
    )


def registered(state: State, name: Value | None) -> Value | None:
    """Returns the project's definitions that a library's registry has under this name. None if it has none."""
    mentions = state.workspace.mentions
    found = [
        state.attribute(Package(path), word)
        for word in constants(name)
        if type(word) is str and word.isidentifier()
        for path in mentions.registering_files()
        if word in mentions.registered_in(path)
    ]
    return join_all(found) if found else None


def named_target(state: State, config: Unknown) -> Value | None:
    """Returns the dotted names that the project's files give as the `target` of a part of a configuration."""
    configuration = project_configuration(state)
    parts = configuration.targets_for(config.name.rpartition(".")[2], "target")
    names = dict.fromkeys(word for part in parts for word in constants(section_item(state, Section(*part), "target")))
    return join_all(map(Const, names)) if 0 < len(names) <= MAX_TARGETS else None


def _by_path(state: State, path: Value | None) -> Value:
    """Returns what a dotted name stands for."""
    importer = state.frame.scope.module.path
    return join_all(
        state.resolve(Import(importer, option.value))
        if type(option) is Const and type(option.value) is str and _DOTTED_NAME.fullmatch(option.value)
        else Unknown()
        for option in options(path or NONE)
    )


def _import_module(state: State, call: Call) -> Value:
    name = call.get(0, "name") or NONE
    if not constants(name) and isinstance(call.node, ast.Call) and call.node.args:
        name = _spelled_out(state, call.node.args[0])
    return _by_path(state, name)


def _spelled_out(state: State, node: ast.expr) -> Value:
    """Returns the texts that an f-string or a sum can give. Elsewhere that is not worth working out."""
    if isinstance(node, ast.JoinedStr):
        parts = [part.value if isinstance(part, ast.FormattedValue) else part for part in node.values]
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        parts = [node.left, node.right]
    else:
        return state.evaluate(node) if isinstance(node, ast.Constant | ast.Name | ast.Attribute) else Unknown()
    rows = islice(product(*(options(_spelled_out(state, part)) for part in parts)), MAX_OPTIONS)
    texts = ([part.value if type(part) is Const else None for part in row] for row in rows)
    return join_all(Unknown() if None in row else Const("".join(map(str, row))) for row in texts)


def _instantiate(state: State, call: Call) -> Value:
    """Models `hydra.utils.instantiate`. A part of a composed configuration is looked for in the project's files."""
    found: list[Value] = []
    for config in options(call.get(0, "config") or Unknown()):
        if type(config) is Unknown and "." in config.name and not state.is_local:
            parts = project_configuration(state).targets_for(config.name.rpartition(".")[2])
            found += [_built(state, Section(*part), call) for part in parts[:MAX_TARGETS]]
            found += [Unknown()] if len(parts) > MAX_TARGETS or not parts else []
        else:
            found.append(_built(state, config, call))
    if any(map(unseen.is_unseen, found)):
        unseen.note_building(state, call.node)
    return join_all(found)


def _built(state: State, config: Value, call: Call) -> Value:
    entries = _entries(state, config) | call.keywords
    target, is_partial = entries.pop("_target_", None), True in constants(entries.pop("_partial_", None))
    is_recursive = False not in constants(entries.pop("_recursive_", None))
    keywords = {
        key: _built(state, value, Call(call.node)) if is_recursive and "_target_" in _entries(state, value) else value
        for key, value in entries.items()
        if key not in ("_convert_", "_args_", "defaults")
    }
    if is_partial:
        return Partial(_by_path(state, target), list(call.args[1:]), keywords)
    maker = _by_path(state, target)
    is_open = "defaults" in entries or (type(maker) is Library and maker.name.endswith(("Trainer", "Fabric")))
    return state.call(maker, Call(call.node, call.args[1:], keywords, is_open))


def _entries(state: State, config: Value) -> dict[str, Value]:
    state.spend()
    if type(config) is Section:
        keys = project_configuration(state).keys_under(config.path, config.keys)
        return {key: section_item(state, config, key) for key in keys}
    return {str(key): value for key, value in config.entries.items()} if type(config) is DictValue else {}


def _evaluate(state: State, call: Call) -> Value:
    """Models `eval` of a name."""
    here = Package(state.frame.scope.module.path)
    found: list[Value] = []
    for text in options(call.get(0) or NONE):
        is_name = type(text) is Const and type(text.value) is str and _DOTTED_NAME.fullmatch(text.value)
        value: Value = here if is_name else Unknown()
        for part in constants(text)[0].split(".") if is_name else ():
            value = state.attribute(value, part)
        found.append(value)
    return join_all(found)


# By package and last name.
FUNCTIONS: dict[tuple[str, str], Callable[[State, Call], Value]] = {
    ("importlib", "import_module"): _import_module,
    **{("hydra", name): _instantiate for name in ("instantiate", "call")},
    **{
        name: lambda state, call: _by_path(state, call.get(0, "path"))
        for name in (("hydra", "get_class"), ("hydra", "get_method"), ("hydra", "get_object"), ("pydoc", "locate"))
    },
    ("builtins", "globals"): lambda state, _: Package(state.frame.scope.module.path),
    ("builtins", "eval"): _evaluate,
}
