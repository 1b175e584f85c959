"""Incremental linting for an editor: one linter for each project, holding the texts that are not saved yet."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault.api.catalogue import catalogue_for
from firstfault_engine.analysis.discovery import SUFFIXES
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.analysis.rule import WantedFixes
from firstfault_engine.analysis.text_edits import is_installed
from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.errors import OnFailure, SettingsError
from firstfault_engine.fixes.fixing import with_import_removals
from firstfault_engine.model.findings import Finding, LintResult, TextEdit
from firstfault_engine.model.run import Setup
from firstfault_engine.settings import Settings, find_project, no_such, read_settings
from firstfault_rules.lint_rules import load_rules

WATCHED_SUFFIXES = SUFFIXES  # of the files whose changes a session must be told of


class EditorSettings(NamedTuple):
    """What the editor's own settings add to a project's."""

    assume_fp16: bool = False
    ignore: tuple[str, ...] = ()
    checks_whole_project: bool = False
    python: Path | None = None  # the one that trains


class Session:
    """The projects in an editor's folders. Settings are read once: make a new session when they change.

    Unless it is `trusted`, a project's catalogue entries are not read, nor any of its settings but `exclude`.
    `settings` are by folder, and under None for all other files. `report` gets each project's wrong settings.
    """

    def __init__(
        self,
        folders: list[Path],
        trusted: bool,
        settings: Mapping[Path | None, EditorSettings] | None = None,
        report: Callable[[Path, list[SettingsError]], None] = lambda project, errors: None,
        on_failure: OnFailure | None = None,
    ) -> None:
        self.folders = folders
        self._trusted = trusted
        self._settings = {None: EditorSettings(), **(settings or {})}
        self._report = report
        self._on_failure = on_failure
        self._roots: dict[Path, Path | None] = {}
        # Several folders of a workspace may lie in one project, each with settings of its own.
        self._linters: dict[Path, dict[EditorSettings, Linter]] = {}
        self._excluded: dict[Path, bool] = {}
        self._catalogue: Catalogue | None = None

    def setup(self, place: Path | None = None) -> Setup:
        """Returns what a diagnosis may know of a job that ran or logged there. It only reads, so it needs no trust."""
        source = (place and self._folder_around(place)) or (self.folders[0] if len(self.folders) == 1 else None)
        settings = self.settings_for(place) if place else self._settings[None]
        return Setup(source=source, selected_python=settings.python)

    def settings_for(self, path: Path) -> EditorSettings:
        """Returns the editor's settings for a file or folder."""
        return self._settings[next((each for each in (path, *path.parents) if each in self._settings), None)]

    def root_of(self, folder: Path) -> Path | None:
        """Returns the folder's project. None for a stray one, such as the home folder, which is not to be indexed."""
        if folder not in self._roots:
            self._roots[folder] = find_project(folder) or self._folder_around(folder)
        return self._roots[folder]

    def is_excluded(self, file: Path) -> bool:
        """Whether it is installed, or excluded by a project around it. Vendored code often is a project of its own."""
        if file not in self._excluded:
            roots = sorted({root for folder in file.parents if (root := self.root_of(folder))})  # outermost first
            self._excluded[file] = is_installed(file) or any(self.linter_for(root).is_excluded(file) for root in roots)
        return self._excluded[file]

    def catalogue(self) -> Catalogue:
        """Returns the catalogue, with the projects' own entries. It may be called from any thread."""
        if self._catalogue is None:
            self._catalogue = catalogue_for(self.folders if self._trusted else [], lambda root: read_settings(root)[0])
        return self._catalogue

    def set_text(self, file: Path, text: str) -> None:
        for linter in self._linters_of(file.parent).values():
            linter.set_text(file, text)

    def set_notebook(self, file: Path, cells: Sequence[str]) -> None:
        for linter in self._linters_of(file.parent).values():
            linter.set_notebook(file, cells)

    def forget(self, path: Path) -> None:
        """Goes back to what is on disk, for a file that was closed, or was changed, made or deleted there."""
        for root, linters in self._linters.items():
            for linter in linters.values() if path.is_relative_to(root) else ():
                linter.forget(path)

    def walk(self, folder: Path) -> Iterator[list[Path]]:
        """Yields the files under a folder that get warnings, a few at a time."""
        for files in self.linter_for(folder).walk(folder):
            yield from ([file] for file in files if not self.is_excluded(file))
            yield []

    def saved_file_steps(self, file: Path) -> Generator[None, None, list[Finding] | None]:
        """Returns a closed file's findings, without fixes, in short steps. None if a change has come in between."""
        return self.linter_for(file.parent).saved_file_steps(file)

    def forget_saved_findings(self) -> None:
        for linters in self._linters.values():
            for linter in linters.values():
                linter.forget_saved_findings()

    def text_of(self, file: Path, cell: int | None) -> str:
        """Returns the editor's text of a file or cell, or else the one on disk. Raises InputError if there is none."""
        return self.linter_for(file.parent).text_of(file, cell)

    def draft(self, file: Path) -> list[Finding] | None:
        """Returns findings to show for an edited file until `lint` has a result. None if that comes as soon."""
        return self.linter_for(file.parent).draft(file)

    def steps_before(self, file: Path) -> Iterator[None]:
        """Does the work of `lint` without fixes in short steps, yielding after each."""
        return self.linter_for(file.parent).steps_before(file)

    def lint(self, file: Path, with_fixes: bool = True) -> LintResult:
        """Returns one file's findings, from as much of its project as has been indexed."""
        return self.linter_for(file.parent).lint_file(file, with_fixes)

    def with_fixes(self, file: Path, is_wanted: Callable[[Finding], bool], only_safe: bool) -> list[Finding]:
        """Returns some of a file's findings, with their fixes. With `only_safe`, the slow unsafe ones are left out."""
        return self.linter_for(file.parent).findings_with(file, WantedFixes(is_wanted, only_safe))

    def likely_findings(self, file: Path) -> list[Finding] | None:
        """Returns at once what is known of a file that is slow to check, without fixes. None for any other."""
        return self.linter_for(file.parent).likely_findings(file)

    def index_steps(self, root: Path) -> Iterator[None]:
        """Indexes a project in short steps, and yields for as long as work is left."""
        for linter in self._linters_of(root).values():
            yield from linter.index_steps()

    def with_import_removals(self, edits: Sequence[TextEdit]) -> Sequence[TextEdit]:
        """Returns the edits, and those that drop the imports which they leave unused. It may read the whole project."""
        root = self.root_of(Path(edits[0].path).parent) if edits else None
        return with_import_removals(self.linter_for(Path(edits[0].path).parent), edits) if root else edits

    def linter_for(self, folder: Path) -> Linter:
        """Returns the linter of the files in this folder, for the rest of the API."""
        return self._linters_of(folder)[self.settings_for(folder)]

    def _folder_around(self, path: Path) -> Path | None:
        return next((each for each in (path, *path.parents) if each in self.folders), None)

    def _linters_of(self, folder: Path) -> dict[EditorSettings, Linter]:
        root = self.root_of(folder) or folder
        if root not in self._linters:
            settings, errors = read_settings(root, _rule_names())
            if self._trusted:
                self._report(root, errors)
            else:
                settings = Settings(exclude=settings.exclude)  # it only keeps our edits out of others' code
            within = [each for each in self._settings if each and each.is_relative_to(root)]
            variants = dict.fromkeys(map(self.settings_for, [*within, root]))
            self._linters[root] = {editor: _new_linter(root, settings, editor, self._on_failure) for editor in variants}
        return self._linters[root]


def unknown_rules(names: Iterable[str]) -> dict[str, str]:
    """Returns the names that are no rule's, each with the words for that."""
    return {name: no_such("rule", name, _rule_names()) for name in names if name not in _rule_names()}


def _rule_names() -> list[str]:
    return [rule.name for rule in load_rules()]


def _new_linter(root: Path, settings: Settings, editor: EditorSettings, on_failure: OnFailure | None) -> Linter:
    ignore = [*settings.ignore, *editor.ignore]
    both = settings.model_copy(update={"ignore": ignore, "assume_fp16": settings.assume_fp16 or editor.assume_fp16})
    return Linter(root, load_rules(), both, editor.python, on_failure)
