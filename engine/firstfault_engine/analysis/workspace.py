"""A project's files as they are now: on disk, or unsaved in an editor."""

import os
import sys
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.attribute_writes import AttributeWrites
from firstfault_engine.analysis.configuration import Configuration
from firstfault_engine.analysis.discovery import SOURCE_SUFFIXES, is_excluded, walk
from firstfault_engine.analysis.documents import Texts, read_document
from firstfault_engine.analysis.features import Features
from firstfault_engine.analysis.imports import Imports
from firstfault_engine.analysis.inputs import lint_input
from firstfault_engine.analysis.mentions import Mentions
from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.notebook import notebook_module
from firstfault_engine.analysis.reparsing import reparsed
from firstfault_engine.analysis.versions.lookup import oldest_torch
from firstfault_engine.analysis.versions.releases import Release
from firstfault_engine.errors import InputError

MAX_SOURCE_CHARACTERS = 5_000_000  # in one file; the largest in transformers has 300,000
MAX_NOTEBOOK_BYTES = 200_000_000  # most of a notebook is its outputs
_CACHED_CHARACTERS = 6_000_000  # a tree takes about 40 times the memory of its text
_NEVER_LOCAL = frozenset({"torch", "numpy", "einops"}) | sys.stdlib_module_names - {"code", "types", "test", "parser"}


class Parsed(NamedTuple):
    module: Module | None
    problems: list[str]


class Workspace:
    def __init__(self, project: Path, exclude: Sequence[str], python: Path | None = None) -> None:
        self.project = project
        self.file_set_version = 0  # of files; each may change what an import or a setting stands for
        self._python = python
        self.features = Features(self)
        self.attribute_writes = AttributeWrites(self)
        self.mentions = Mentions(self)
        self.imports = Imports(self)
        self._exclude = tuple(exclude)
        self._unsaved: dict[Path, Texts] = {}
        self._parsed: OrderedDict[Path, Parsed] = OrderedDict()
        self._cached_characters = 0
        self._last_good: dict[Path, Module] = {}
        self._known: dict[Path, None] = {}
        self._by_name: dict[str, list[Path]] = {}
        self._configuration: Configuration | None = None
        self._found: dict[tuple[Path, str], Path | None] = {}
        self._on_roots: dict[tuple[Path, Path, str], list[Path]] = {}

    def texts(self, path: Path) -> Texts:
        """Returns the text of a file, or of each cell.

        Raises InputError, with a reason that does not repeat the path.
        """
        return self._unsaved[path] if path in self._unsaved else _saved_texts(path)

    def parsed(self, path: Path) -> Parsed:
        if path not in self._parsed:
            parsed = self._parsed[path] = self._parse(path)
            self._cached_characters += len(parsed.module.text) if parsed.module else 0
            while self._cached_characters > _CACHED_CHARACTERS and len(self._parsed) > 1:
                self.drop_tree(next(iter(self._parsed)))
        self._parsed.move_to_end(path)
        return self._parsed[path]

    def is_parsed(self, path: Path) -> bool:
        return path in self._parsed

    def drop_tree(self, path: Path) -> None:
        old = self._parsed.pop(path, None)
        self._cached_characters -= len(old.module.text) if old and old.module else 0

    def last_good_module(self, path: Path) -> Module | None:
        """Returns the last version that parsed, which stands in for a half-typed file so that no warning flickers."""
        parsed = self.parsed(path)
        return parsed.module or self._last_good.get(path)

    def set_texts(self, path: Path, texts: Texts) -> bool:
        """Sets a file's unsaved texts, and returns whether that changed anything."""
        if self._unsaved.get(path) == texts:
            return False
        if (old := self._parsed.get(path)) and old.module:
            self._last_good[path] = old.module
        if path not in self._known:
            self._forget_modules()
        self._unsaved[path] = texts
        self.mentions.changed(path)
        self.drop_tree(path)
        return True

    def is_unsaved(self, path: Path) -> bool:
        return path in self._unsaved

    def forget(self, path: Path) -> None:
        self._unsaved.pop(path, None)
        self._last_good.pop(path, None)
        self.mentions.changed(path)
        self._forget_modules()
        if path.suffix in SOURCE_SUFFIXES:
            self.file_set_version += 1  # it may be back before a walk has seen it go
        else:
            self._configuration = None
        self.drop_tree(path)

    def walk(self, folder: Path, unreadable: dict[Path, str] | None = None) -> Iterator[list[Path]]:
        return walk(folder, self.project, self._exclude, {} if unreadable is None else unreadable)

    def is_excluded(self, path: Path) -> bool:
        return is_excluded(path, self.project, self._exclude)

    @property
    def files(self) -> Collection[Path]:
        return self._known

    def add(self, path: Path) -> None:
        self._known[path] = None
        self.mentions.changed(path)
        self.file_set_version += 1
        if path.suffix == ".py":
            module = path.parent if path.stem == "__init__" else path
            self._by_name.setdefault(module.stem, []).append(module)
        elif path.suffix not in SOURCE_SUFFIXES:
            self._configuration = None

    def remove(self, path: Path) -> None:
        del self._known[path]
        self.file_set_version += 1
        module = path.parent if path.stem == "__init__" else path
        if path.suffix == ".py":
            self._by_name[module.stem].remove(module)
        self.forget(path)

    @property
    def configuration(self) -> Configuration:
        if self._configuration is None:
            self._configuration = Configuration([path for path in self._known if path.suffix not in SOURCE_SUFFIXES])
        return self._configuration

    def torch_version(self, path: Path) -> Release | None:
        return oldest_torch(path, self._python)

    def resolve(self, importer: Path, target: str, script: Path) -> tuple[Path, list[str]] | None:
        """Returns the project's module that an import starts at, and the names to take from it in turn."""
        names = target.lstrip(".").split(".")
        if level := len(target) - len(target.lstrip(".")):
            return (importer.parents[level - 1], names) if level <= len(importer.parents) else None
        if names[0] in _NEVER_LOCAL:
            return None
        if (found := self._on_roots.get((importer, script, names[0]))) is None:
            found = [path for root in self._roots(importer, script) if (path := self.module_in(root, names[0]))]
            self._on_roots[importer, script, names[0]] = found
        # A folder with no __init__.py counts only if it holds the next name: it may be data, called `datasets`.
        for path in found:
            if (
                path.suffix == ".py"
                or self.module_in(path, "__init__")
                or (names[1:] and self.module_in(path, names[1]))
            ):
                return path, names[1:]
        # A plug-in has an __init__.py at its top, and its host puts that folder on sys.path all the same.
        own = self.module_in(self.project, names[0]) if importer.is_relative_to(self.project) else None
        if own and own.suffix != ".py" and names[1:] and self.module_in(own, names[1]):
            return own, names[1:]
        # Scripts often put another of the project's folders on sys.path.
        others = [path for path in self._by_name.get(names[0], ()) if not self.module_in(path.parent, "__init__")]
        return (others[0], names[1:]) if len(others) == 1 else None

    def module_in(self, folder: Path, name: str) -> Path | None:
        """Returns a module's file, or a package's folder."""
        if (folder, name) not in self._found:
            file, package = folder / f"{name}.py", folder / name
            has_file = file in self._unsaved or _kind_of(file) == "file"
            is_package = _kind_of(package) == "folder" and (not has_file or _kind_of(package / "__init__.py") == "file")
            self._found[folder, name] = package if is_package else file if has_file else None
        return self._found[folder, name]

    def _forget_modules(self) -> None:
        self._found.clear()
        self._on_roots.clear()

    def _roots(self, importer: Path, script: Path) -> list[Path]:
        roots = []
        for file in (importer, script):
            for folder in file.parents:
                is_package = self.module_in(folder, "__init__") is not None
                if not is_package or folder == script.parent == self.project:
                    roots.append(folder)
                if not is_package and (folder == self.project or not folder.is_relative_to(self.project)):
                    break
        return [*roots, self.project / "src", script.parent]

    def _parse(self, path: Path) -> Parsed:
        try:
            texts = self.texts(path)
            if sum(map(len, texts.values())) > MAX_SOURCE_CHARACTERS:
                raise InputError(f"has more than {MAX_SOURCE_CHARACTERS:,} characters of code")
            if None in texts:
                return Parsed(self._module(path, texts[None]), [])
            return Parsed(*notebook_module(path, list(texts.values())))
        except InputError as error:
            return Parsed(None, [str(error)])

    def _module(self, path: Path, text: str) -> Module:
        old = self._last_good.get(path)
        if old is None or old.cell_starts:
            return Module(path, text)
        module = self._last_good[path] = reparsed(old, text)
        return module


@lint_input
def _saved_texts(path: Path) -> Texts:
    try:
        if path.exists() and not path.is_file():
            raise InputError("is not a regular file")
        limit = MAX_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MAX_SOURCE_CHARACTERS
        if path.stat().st_size > limit:
            raise InputError(f"is larger than {limit:,} bytes")
    except OSError as error:
        raise InputError(error.strerror or "cannot be read") from error
    return read_document(path).texts


@lint_input
def _kind_of(path: Path) -> str | None:
    return "file" if os.path.isfile(path) else "folder" if os.path.isdir(path) else None
