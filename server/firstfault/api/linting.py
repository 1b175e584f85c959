"""Lints and fixes files and folders, each under its own project's settings."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from firstfault_engine.analysis.documents import read_document
from firstfault_engine.analysis.text_edits import split_lines
from firstfault_engine.errors import InputError
from firstfault_engine.fixes.journal import Journal
from firstfault_engine.model.findings import FixResult, LintResult, Severity, merged
from firstfault_engine.settings import Settings, find_project, load_settings

if TYPE_CHECKING:
    from firstfault_engine.analysis.linter import Linter


def lint(
    paths: Iterable[str | os.PathLike[str]],
    *,
    select: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    assume_fp16: bool = False,
) -> LintResult:
    """Returns the findings in these files and folders, with absolute paths. Raises InputError for unusable input."""
    return Projects(paths, select, ignore, assume_fp16).lint()


class KilledFix(NamedTuple):
    """A `--fix` that was killed between two files."""

    journal: Path
    is_foreign: bool  # it ran in another copy of the project, and is never acted on
    unwritten: list[Path]
    edited_since: list[Path]  # of those, the ones that finishing it has left alone


class _Group(NamedTuple):
    project: Path
    settings: Settings
    paths: list[Path]

    def linter(self, python: Path | None = None) -> "Linter":
        # Imported here: a stored result needs neither the interpreter nor the rules.
        from firstfault_engine.analysis.linter import Linter
        from firstfault_rules.lint_rules import load_rules

        rules = load_rules()
        load_settings(self.project, [rule.name for rule in rules])  # raises for a wrong rule, with its line
        return Linter(self.project, rules, self.settings, python)

    def lint(
        self,
        progress: Callable[[int, int], None] | None,
        fixes_of: Collection[Severity],
        lists_hints: bool,
        may_fork: bool,
    ) -> LintResult:
        from firstfault_engine.analysis.forking import usable_processes
        from firstfault_engine.analysis.rule import WantedFixes

        fixes = WantedFixes(lambda found: found.severity in fixes_of)
        return self.linter().lint_paths(self.paths, progress, fixes, usable_processes() if may_fork else 1, lists_hints)


class Projects:
    """Files and folders, grouped by project. Raises InputError for a path or a setting that cannot be used."""

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        select: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        assume_fp16: bool = False,
    ) -> None:
        self._groups = _groups(paths, select, ignore, assume_fp16, None)

    def lint(
        self,
        progress: Callable[[int, int], None] | None = None,
        fixes_of: tuple[Severity, ...] = ("warning", "hint"),
        use_cache: bool = False,
        may_fork: bool = False,
        lists_hints: bool = True,
    ) -> LintResult:
        """Returns the findings, with fixes for those severities. `progress` gets the files done and their total."""
        from firstfault.api.lint_cache import cached

        wanted = fixes_of, lists_hints
        runs = [((group, wanted), partial(group.lint, progress, *wanted, may_fork)) for group in self._groups]
        return merged(cached(request, run) if use_cache else run() for request, run in runs)

    def fix(self, unsafe: bool, write: bool) -> FixResult:
        """Applies each warning's first safe fix, or with `unsafe` its first. Without `write`, only in the diffs."""
        linters = [(group.linter(), group.paths) for group in self._groups]  # a bad setting stops it before any write
        return fix_groups(linters, unsafe, write)

    def killed_fixes(self, finish: bool) -> Iterator[KilledFix]:
        """Yields the fixes that were left half written. With `finish`, writes the rest of each."""
        for group in self._groups:
            for journal in Journal.left_in(group.project):
                if journal.is_foreign:
                    yield KilledFix(journal.path, True, [], [])
                    continue
                unwritten = list(journal.waiting())
                edited = list(journal.finish()) if finish else []
                if unwritten or edited:
                    yield KilledFix(journal.path, False, unwritten, edited)


def fix_groups(groups: Iterable[tuple["Linter", list[Path]]], unsafe: bool, write: bool) -> FixResult:
    """Fixes each linter's paths, and returns the results as one."""
    from firstfault_engine.fixes.fixing import fix_paths

    results = [fix_paths(linter, paths, unsafe, write) for linter, paths in groups]
    return FixResult(
        changed=[file for result in results for file in result.changed],
        fixed=sum(result.fixed for result in results),
        remaining=merged(result.remaining for result in results),
    )


def source_lines(path: Path, cell: int | None) -> list[str]:
    """Returns the lines of a file or cell on disk, as findings count them. Empty if it has vanished."""
    try:
        return split_lines(read_document(path).texts.get(cell, ""))
    except InputError:
        return []


def may_be_project(folder: Path) -> bool:
    """Whether it is less than a whole home or disk, where a program may have been started that has no project."""
    return not Path(os.path.expanduser("~")).is_relative_to(folder) and folder.parent != folder


def project_for(path: Path, working_folder: Path) -> Path:
    """Returns what stands for the project of a path that has none: the working folder, or else the path's own."""
    if path.is_relative_to(working_folder) and may_be_project(working_folder):
        return working_folder
    return path if path.is_dir() else path.parent


def linters_for(
    paths: Iterable[str | os.PathLike[str]],
    select: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    assume_fp16: bool = False,
    default_project: Path | None = None,
    python: Path | None = None,
) -> list[tuple["Linter", list[Path]]]:
    """Returns a linter and its paths for each project. `select` replaces the project's own; `ignore` adds to it."""
    groups = _groups(paths, select, ignore, assume_fp16, default_project)
    return [(group.linter(python), group.paths) for group in groups]


def _groups(
    paths: Iterable[str | os.PathLike[str]],
    select: Sequence[str] | None,
    ignore: Sequence[str],
    assume_fp16: bool,
    default_project: Path | None,
) -> list[_Group]:
    projects: dict[Path, list[Path]] = {}
    for given in [paths] if isinstance(paths, str) else paths:
        path = Path(os.path.abspath(given))
        if not path.exists():
            raise InputError(f"{os.fspath(given)}: no such file or folder")
        projects.setdefault(find_project(path) or default_project or Path.cwd(), []).append(path)
    groups = []
    for project, group in projects.items():
        settings = load_settings(project)
        if select is not None:
            settings.select = list(select)
            settings.ignore = [name for name in settings.ignore if name not in select]
        settings.ignore = [*settings.ignore, *ignore]
        settings.assume_fp16 |= assume_fp16
        groups.append(_Group(project, settings, group))
    return groups
