"""Finds the project's files that a script imports, directly or not. It searches their texts, and parses nothing."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from firstfault_engine.analysis.configuration import DATA_SUFFIXES
from firstfault_engine.analysis.mentions import Mentions

_IMPORT = re.compile(r"\n[ \t]*(?:from +([\w.]+) +)?import[ (]((?<=\()[^)]*| *\([^)]*|(?:.*\\\n)*.*)")
_COMMENT = re.compile(r"#.*")
_DOTTED = re.compile(r"""["'\s]([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+)(?=["'\s:]|$)""")
_QUOTED_CLASS = re.compile(r"""["'](\w+(?:\.\w+)*\.[A-Z]\w+)["']""")
_CONFIGURATION_FOLDERS = frozenset({"conf", "config", "configs", "cfg", "cfgs", "exps"})
IMPORTS_BY_NAME = ("import_module", "__import__", "spec_from_file_location", "pkgutil")
_IMPORT_WHAT_IS_CONFIGURED = (*IMPORTS_BY_NAME, "pydoc", "hydra", "mmcv", "mmengine", "detectron2", "LightningCLI")


class Project(Protocol):
    """What this needs of the workspace that holds it."""

    project: Path
    file_set_version: int
    mentions: Mentions

    @property
    def files(self) -> Collection[Path]: ...

    def resolve(self, importer: Path, target: str, script: Path) -> tuple[Path, list[str]] | None: ...

    def module_in(self, folder: Path, name: str) -> Path | None: ...


class _Direct(NamedTuple):
    text: str  # that this was found in
    files: list[Path]
    imports_by_name: bool


class Imports:
    def __init__(self, workspace: Project) -> None:
        self._workspace = workspace
        self._direct: dict[tuple[Path, Path], _Direct] = {}
        self._loaded: dict[Path, frozenset[Path]] = {}
        self._versions = (0, 0)

    def loaded_by(self, script: Path) -> frozenset[Path]:
        """Returns the script, and all that it imports in any branch or function.

        Where that imports by name, the configuration files, what they name and what registers itself count too.
        """
        self._forget_what_changed()
        if script not in self._loaded:
            found = self._closure([script], script)
            if any(self._imports_of(path, script).imports_by_name for path in found):
                configurations = filter(self._is_configuration, self._workspace.files)
                found = self._closure([*found, *configurations, *self._workspace.mentions.registering_files()], script)
            self._loaded[script] = found
        return self._loaded[script]

    def does_import(self, importer: Path, path: Path) -> bool:
        self._forget_what_changed()
        return path in self._imports_of(importer, importer).files

    def unable_to_load(self, packages: Collection[str], files: Collection[Path]) -> list[Path]:
        """Returns those of the files that import none of these packages, directly or through one another.

        There are none if a configuration file names a class of the packages, since any file may build that.
        """
        self._forget_what_changed()
        mentions = self._workspace.mentions
        for package in packages:
            configured = re.compile(rf"""(?:target_?|class_path)["']?: *["']?{re.escape(package)}\.""")
            if any(path.suffix in DATA_SUFFIXES for path in mentions.files_matching(configured, f"{package}.")):
                return []
        naming = {path for package in packages for path in mentions.files_with(package) if path in files}
        importers = {
            path
            for path in naming
            if not names_imported_in(text := mentions.text(path)).isdisjoint(packages)
            or any(f"{word}(" in text for word in IMPORTS_BY_NAME)
        }
        rest = [path for path in files if path not in importers]
        while importers:
            importers = {path for path in rest if not importers.isdisjoint(self._imports_of(path, path).files)}
            rest = [path for path in rest if path not in importers]
        return rest

    def _forget_what_changed(self) -> None:
        versions = self._workspace.file_set_version, self._workspace.mentions.version
        if versions != self._versions:
            self._direct = self._direct if versions[0] == self._versions[0] else {}
            self._loaded, self._versions = {}, versions

    def _closure(self, pending: list[Path], script: Path) -> frozenset[Path]:
        found = set(pending)
        for path in pending:
            new = [each for each in self._imports_of(path, script).files if each not in found]
            pending += new
            found.update(new)
        return frozenset(found)

    def _is_configuration(self, path: Path) -> bool:
        folders = path.parts[len(self._workspace.project.parts) : -1]
        return path.suffix in DATA_SUFFIXES or not _CONFIGURATION_FOLDERS.isdisjoint(folders)

    def _imports_of(self, path: Path, script: Path) -> _Direct:
        text, key = self._workspace.mentions.text(path), (path, script.parent)
        if key not in self._direct or self._direct[key].text is not text:
            is_configuration = self._is_configuration(path)
            targets = {*_targets(text), *(_DOTTED if is_configuration else _QUOTED_CLASS).findall(text)}
            importer = path if path.suffix == ".py" else script
            files = {file for target in targets for file in self._files_on_the_way(importer, target, script)}
            self._direct[key] = _Direct(text, sorted(files), any(word in text for word in _IMPORT_WHAT_IS_CONFIGURED))
        return self._direct[key]

    def _files_on_the_way(self, importer: Path, target: str, script: Path) -> Iterator[Path]:
        workspace = self._workspace
        found: Path | None
        found, names = workspace.resolve(importer, target, script) or (None, [])
        for name in (*names, ""):
            if found is None or found.suffix == ".py":
                yield from [found] if found else []
                return
            yield from filter(None, [workspace.module_in(found, "__init__")])
            found = workspace.module_in(found, name) if name.isidentifier() else None


def module_name(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem


def names_imported_in(text: str) -> set[str]:
    """Returns each part of each dotted name that a text imports."""
    return {name for target in _targets(text) for name in target.split(".")}


def _targets(text: str) -> set[str]:
    """Returns the dotted name of each thing that a text imports."""
    targets: set[str] = set()
    for source, names in _IMPORT.findall("\n" + text):
        prefix = source + "." if source.strip(".") else source
        parts = (part.strip("()\\ \t\r\n").split() for part in _COMMENT.sub("", names).split(","))
        targets.update(prefix + words[0] for words in parts if words)
    return targets
