"""Tells the definitions that a project uses from those that it only carries along."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from firstfault_engine.analysis.flow.core.recording import EntryPoint, Recording
from firstfault_engine.analysis.flow.switches import Switches, is_in_isinstance, is_installable
from firstfault_engine.analysis.imports import IMPORTS_BY_NAME, module_name
from firstfault_engine.analysis.layout import is_demonstration, is_test
from firstfault_engine.analysis.mentions import Mention
from firstfault_engine.analysis.module import FunctionNode, Module, last_name
from firstfault_engine.analysis.workspace import Workspace

_MAX_DEPTH = 3  # of the users whose switches are looked at
_MAX_USERS = 8  # a definition that has more is in use
_CLASS = re.compile(r"(?m)^class (\w+)")
_FUNCTION = re.compile(r"(?m)^def (\w+)")
_LOOKS_UP = re.compile(r"globals\(|getattr\(|(?<!\.)eval\(|__dict__")
_OF_SCRIPTS = ("__main__", "argparse", "gradio")
_SPLITS = re.compile(r"""\.r(?:split|partition)\(["']\.["']""")

Definition = FunctionNode | ast.ClassDef


class Usage:
    def __init__(self, workspace: Workspace, runs: dict[EntryPoint, Recording]) -> None:
        self.files_read: set[Path] = set()
        self._workspace = workspace
        self.switches = Switches(workspace, self.files_read, runs)
        self._is_off: dict[tuple[ast.AST, int], bool] = {}
        self._users: dict[tuple[Path, str], list[Mention]] = {}

    def users_of(self, path: Path, name: str) -> list[Mention]:
        """Returns the mentions of a definition. An import counts only where a package exports it."""
        if (path, name) not in self._users:
            found = self._workspace.mentions.of(name, path)
            self.files_read.update(mention.path for mention in found)
            self._users[path, name] = [each for each in found if not each.is_import or each.path.stem == "__init__"]
        return self._users[path, name]

    def is_live(self, path: Path, name: str, tried: set[tuple[Path, str]] | None = None) -> bool:
        """Whether a definition is registered, exported, configured, or used by one that is."""
        tried = set() if tried is None else tried
        if (path, name) in tried:
            return False
        tried.add((path, name))
        if name in self._workspace.mentions.registered_in(path):
            return True
        users = self.users_of(path, name)
        if not users:
            return self._may_be_looked_up(path, name)
        return any(
            self.is_live(user.path, user.within, tried) if user.within else self._is_run(user.path) for user in users
        )

    def is_unused(self, path: Path, name: str) -> bool:
        """Whether nothing uses a class, though the project takes others from its file by name."""
        self._workspace.mentions.watched_files_with(name)
        if self.is_live(path, name) or not self._serves_others(path, name):
            return False
        exporters = self._workspace.mentions.watched_files_with(f"{module_name(path)} import *")
        return not any(each.stem == "__init__" for each in exporters)

    def is_switched_off(self, module: Module, node: ast.AST, depth: int = _MAX_DEPTH) -> bool:
        """Whether every way to a node passes a branch that none of the project's settings selects."""
        if (node, depth) not in self._is_off:
            self._is_off[node, depth] = self._are_ways_off(module, node, depth)
        return self._is_off[node, depth]

    def _are_ways_off(self, module: Module, node: ast.AST, depth: int) -> bool:
        if self.switches.is_off(module, node):
            return not self._is_library()
        top = top_definition(module, node)
        if top is None or depth == 0:
            return False
        method = next((each for each in module.ancestors(node) if module.parent(each) is top), None)
        is_method = isinstance(top, ast.ClassDef) and isinstance(method, FunctionNode)
        if is_method and self._is_method_off(module, getattr(method, "name", ""), depth - 1):
            return True
        if top.name in self._workspace.mentions.registered_in(module.path):
            return False
        users = [
            user for user in self.users_of(module.path, top.name) if not is_test(user.path, self._workspace.project)
        ]
        if len(users) > _MAX_USERS or any(not user.within and user.path != module.path for user in users):
            return False
        live = [user for user in users if not user.within or self.is_live(user.path, user.within)]
        return bool(live) and all(self._are_uses_off(user, top.name, depth - 1) for user in live)

    def _is_library(self) -> bool:
        """Whether the project is a package with no script beside it, which leaves each setting to its users."""
        workspace = self._workspace
        scripts = (path for mark in _OF_SCRIPTS for path in workspace.mentions.files_with(mark) if path.suffix == ".py")
        outside = (path for path in scripts if not workspace.module_in(path.parent, "__init__"))
        return is_installable(workspace) and all(is_demonstration(path, workspace.project) for path in outside)

    def importers_by_name(self, path: Path) -> Iterator[Path]:
        """Yields the files that import by a computed name, and lie above this one or name a folder on the way to it.

        One that splits whole dotted names loads only what the configuration files name, if they name any.
        """
        mentions = self._workspace.mentions
        for importer in (importer for call in IMPORTS_BY_NAME for importer in mentions.files_with(call)):
            self.files_read.add(importer)
            text = mentions.text(importer)
            folders = (re.escape(folder.name) for folder in path.parents if folder not in importer.parents)
            is_above = importer.parent in path.parents and not (_SPLITS.search(text) and mentions.files_with("target:"))
            if is_above or any(re.search(rf"""["'][\w./]*\b{folder}["'./]""", text) for folder in folders):
                yield importer

    def _is_method_off(self, module: Module, name: str, depth: int) -> bool:
        """Whether only its own file names a method, and only where that is switched off."""
        uses = [node for node in module.nodes(ast.Attribute) if node.attr == name]
        if not uses or name in ("forward", "__init__", "__call__"):
            return False
        if not all(self.is_switched_off(module, use, depth) for use in uses):
            return False
        return self._workspace.mentions.watched_files_with(f".{name}") == [module.path]

    def _are_uses_off(self, user: Mention, name: str, depth: int) -> bool:
        module = self._workspace.last_good_module(user.path)
        if module is None:
            return False
        tops = (top for top in module.tree.body if getattr(top, "name", "") == user.within)
        uses = [use for top in tops for use in _uses(module, top, name)]
        return bool(uses) and all(self.is_switched_off(module, use, depth) for use in uses)

    def _may_be_looked_up(self, path: Path, name: str) -> bool:
        """Whether a definition that nothing names may be found by a computed name.

        It is not if its file is never loaded, or serves the rest of the project with other classes by name while
        neither a decorator nor a look-up in that module can get hold of it.
        """
        mentions, stem = self._workspace.mentions, module_name(path)
        text = mentions.text(path)
        if name in _CLASS.findall(text) and self._serves_others(path, name):
            is_decorated = re.search(rf"\n@(?!.*(?:dataclass|doc|torch\.)).*\nclass {name}\b", text)
            if not is_decorated and not self.switches.may_look_up(stem, name):
                return False
        return self.is_loaded(path)

    def _is_run(self, path: Path) -> bool:
        """Whether a file's top level takes effect. A module in a package has to be loaded for that."""
        is_module = path.suffix == ".py" and self._workspace.module_in(path.parent, "__init__") not in (None, path)
        return not is_module or "__main__" in self._workspace.mentions.text(path) or self.is_loaded(path)

    def is_loaded(self, path: Path) -> bool:
        """Whether any other file imports this one, or may."""
        mentions, stem = self._workspace.mentions, module_name(path)
        naming = (each for each in mentions.of(stem, path) if each.path != path)
        quoted = re.compile(rf"""["'][\w./]*(?:[./]{re.escape(stem)}["'.:]|\b{re.escape(stem)}\.\w)""")  # in a path
        is_loaded = any(
            each.is_import
            or each.path.suffix != ".py"
            or quoted.search(mentions.text(each.path))
            or self._workspace.imports.does_import(each.path, path)
            for each in naming
        )
        return is_loaded or any(self.importers_by_name(path))

    def _serves_others(self, path: Path, name: str) -> bool:
        """Whether other files use a class of this one apart from the named one, or a function that looks none up."""
        text = self._workspace.mentions.text(path)
        functions = [] if _LOOKS_UP.search(text) else _FUNCTION.findall(text)
        others = (each for each in (*_CLASS.findall(text), *functions) if each != name)
        return any(user.path != path for other in others for user in self.users_of(path, other))


def top_definition(module: Module, node: ast.AST) -> Definition | None:
    """Returns the class or function at the top level that a node is, or is in."""
    top = next((each for each in (node, *module.ancestors(node)) if module.parent(each) is module.tree), None)
    return top if isinstance(top, Definition) else None


def _uses(module: Module, top: ast.stmt, name: str) -> Iterator[ast.AST]:
    """Yields where a statement names a definition, but for `isinstance`, which builds nothing."""
    for node in ast.walk(top):
        if (
            isinstance(node, ast.Name | ast.Attribute)
            and last_name(node) == name
            and not is_in_isinstance(module, node)
        ):
            yield node
