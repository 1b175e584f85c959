"""Finds where a project's files name a class or function. It searches their texts, and parses nothing."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from keyword import iskeyword
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.configuration import read_settings
from firstfault_engine.analysis.discovery import SOURCE_SUFFIXES
from firstfault_engine.analysis.pausing import pause_if_in_turns
from firstfault_engine.analysis.project_files import ProjectFiles
from firstfault_engine.errors import InputError

_TOP_LEVEL = re.compile(r"\n(?:(class|def|async def) +(\w+)|[^\s#)\]}@])")
_MAX_KEPT_SEARCHES = 1000
_FILES_BETWEEN_PAUSES = 50
_REGISTRATION = re.compile(r"\n@[\w.]*register")
_REGISTERED = re.compile(r"\n@[\w.]*(?i:register).*\n(?:[@\s)].*\n)*?(?:class|def) (\w+)")
_FROM_IMPORT = re.compile(r"\nfrom [\w.]*?(\w+) import (.*)")
_DOCSTRING = re.compile(r'''(?s)(?:\A|\n)[ \t]*r?""".*?"""|(""".*?""")''')  # the group is any other long string
_QUALIFIER = re.compile(r"(?<![\w.\"'])(\w+)(?:\.\w+)*\.$")
_NEXT_WORD = re.compile(r" ([A-Za-z]+)")
_IMPORT = re.compile(r"\s*(?:from|import) ")


class Mention(NamedTuple):
    path: Path
    within: str  # the top-level class or function that it is in, or ""
    is_import: bool


@dataclass
class _Search:
    untested: set[Path]  # since they last changed
    found: set[Path] = field(default_factory=set)
    in_order: list[Path] | None = None


class _Outline(NamedTuple):
    """A file's top-level statements."""

    starts: list[int]
    names: list[str]  # that each defines, or ""
    defined: frozenset[str]
    docstrings: list[int]  # the start and the end of each
    registered: frozenset[str]  # by a decorator
    imports: list[tuple[str, str]]  # each module's last name, with the rest of the line that imports from it


class Mentions:
    """Reads each file when it is first searched, and again once it has changed."""

    def __init__(self, workspace: ProjectFiles) -> None:
        self.version = 0  # of the texts
        self._workspace = workspace
        self._texts: dict[Path, str] = {}
        self._outlines: dict[Path, _Outline] = {}
        self._searches: dict[str | re.Pattern[str], _Search] = {}
        self._found: dict[tuple[str, Path], list[Mention]] = {}
        self._watched: dict[str, set[Path]] = {}

    def changed(self, path: Path) -> None:
        self.version += 1
        self._texts.pop(path, None)
        self._outlines.pop(path, None)
        self._found.clear()
        if len(self._searches) > _MAX_KEPT_SEARCHES:
            self._searches.clear()
        for search in self._searches.values():
            search.untested.add(path)

    def text(self, path: Path) -> str:
        if path not in self._texts:
            try:
                is_source = path.suffix in SOURCE_SUFFIXES
                self._texts[path] = (
                    "\n".join(self._workspace.texts(path).values()) if is_source else read_settings(path)
                )
            except InputError:
                self._texts[path] = ""
        return self._texts[path]

    def files_with(self, part: str) -> list[Path]:
        """Returns the source and configuration files that hold this text."""
        return self._files_where(part, lambda text: part in text)

    def watched_files_with(self, part: str) -> list[Path]:
        """Returns `files_with`, for a rare text whose coming or going `alters_a_search` is to report."""
        self._watched[part] = set(found := self.files_with(part))
        return found

    def alters_a_search(self, path: Path) -> bool:
        """Whether a changed file has gained or lost a watched text. It says so once."""
        altered = [files for part, files in self._watched.items() if (part in self.text(path)) != (path in files)]
        for files in altered:
            files.symmetric_difference_update([path])
        return bool(altered)

    def files_matching(self, pattern: re.Pattern[str], part: str) -> list[Path]:
        """Returns the files in which a pattern is found, of those that hold this text."""
        return self._files_where(pattern, lambda text: part in text and pattern.search(text))

    def registering_files(self) -> list[Path]:
        """Returns the files in which a decorator registers a class or function."""
        return self.files_matching(_REGISTRATION, "register")

    def registered_in(self, path: Path) -> frozenset[str]:
        return self._outline(path).registered

    def of(self, name: str, home: Path) -> list[Mention]:
        """Returns the mentions of what `home` defines under this name, those in `home` first.

        A file that has a top-level definition of that name, or imports another file's, means that one.
        """
        if (name, home) not in self._found:
            self._found[name, home] = self._search(name, home)
        return self._found[name, home]

    def _files_where(self, key: str | re.Pattern[str], holds: Callable[[str], object]) -> list[Path]:
        """Returns the files whose text passes a test. Asked again, it tests only those that have changed."""
        files = self._workspace.files
        while (search := self._searches.get(key) or self._searches.setdefault(key, _Search(set(files)))).untested:
            path = search.untested.pop()
            if bool(path in files and holds(self.text(path))) != (path in search.found):
                search.found ^= {path}
                search.in_order = None
            if len(search.untested) % _FILES_BETWEEN_PAUSES == _FILES_BETWEEN_PAUSES - 1:
                pause_if_in_turns()  # in which the search may be dropped
        if search.in_order is None:
            search.in_order = sorted(search.found)
        return search.in_order

    def _search(self, name: str, home: Path) -> list[Mention]:
        word = re.compile(rf"{re.escape(name)}\b(?<!\w{re.escape(name)})")
        found: list[Mention] = []
        for path in sorted(self.files_with(name), key=lambda path: path != home):
            text = self.text(path)
            if path == home or not self._means_another(path, name, home):
                matches = (match for match in word.finditer(text) if not _is_prose(path, text, match.end()))
                found += filter(None, (self._mention(path, match.start()) for match in matches))
        return [each for each in dict.fromkeys(found) if (each.path, each.within) != (home, name)]

    def _means_another(self, path: Path, name: str, home: Path) -> bool:
        if name in self._outline(path).defined:
            return True
        imports = self._outline(path).imports
        sources = {source for source, rest in imports if name in rest and name in re.findall(r"\w+", rest)}
        if not sources or not sources.isdisjoint((home.stem, *home.parent.parts)):
            return False
        return any(other.stem in sources and name in self._outline(other).defined for other in self.files_with(name))

    def _mention(self, path: Path, position: int) -> Mention | None:
        """Returns what a word at this position is a part of. None in a comment or docstring, and for torch's."""
        text, outline = self.text(path), self._outline(path)
        line = text[text.rfind("\n", 0, position) + 1 : position]
        if "#" in line or bisect_right(outline.docstrings, position) % 2 or _is_of_torch(text, line):
            return None
        top = bisect_right(outline.starts, position) - 1
        return Mention(path, outline.names[top], bool(_IMPORT.match(line) or _IMPORT.match(text, outline.starts[top])))

    def _outline(self, path: Path) -> _Outline:
        if path not in self._outlines:
            text = self.text(path)
            tops = list(_TOP_LEVEL.finditer("\n" + text))
            self._outlines[path] = _Outline(
                starts=[0, *(top.start() for top in tops)],
                names=["", *(top[2] or "" for top in tops)],
                defined=frozenset(top[2] for top in tops if top[1] in ("class", "def")),
                docstrings=[end for found in _DOCSTRING.finditer(text) if not found[1] for end in found.span()],
                registered=frozenset(_REGISTERED.findall("\n" + text)),
                imports=_FROM_IMPORT.findall("\n" + text),
            )
        return self._outlines[path]


def _is_prose(path: Path, text: str, end: int) -> bool:
    """Whether a plain word follows this position, as it can only in a sentence or a shell command."""
    found = _NEXT_WORD.match(text, end)
    return found is not None and not iskeyword(found[1]) and path.suffix in (".py", ".json")


def _is_of_torch(text: str, line_so_far: str) -> bool:
    """Whether the word that comes next is taken from torch, as in `nn.LayerNorm`."""
    found = _QUALIFIER.search(line_so_far[-80:])
    return bool(found and re.search(rf"(?m)^(?=(?:from|import) torch\b).*[ ,]{found[1]} *(?:,|$)", text))
