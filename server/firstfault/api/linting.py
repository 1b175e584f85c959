"""Lints and fixes files and folders, each under its own project's settings."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.documents import read_document
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.analysis.text_edits import split_lines
from firstfault_engine.errors import InputError
from firstfault_engine.fixes.journal import Journal
from firstfault_engine.model.findings import FixResult, LintResult, merged
from firstfault_engine.settings import find_project, load_settings
from firstfault_rules.lint_rules import load_rules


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


class Projects:
    """Files and folders, grouped by project. Raises InputError for a path or a setting that cannot be used."""

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        select: Sequence[str] | None = None,
        ignore: Sequence[str] = (),
        assume_fp16: bool = False,
    ) -> None:
        self._linters = linters_for(paths, select, ignore, assume_fp16)

    def lint(self, progress: Callable[[int, int], None] | None = None) -> LintResult:
        """Returns the findings. `progress` gets the number of files done and their total."""
        return merged(linter.lint_paths(paths, progress) for linter, paths in self._linters)

    def fix(self, unsafe: bool, write: bool) -> FixResult:
        """Applies each warning's first safe fix, or with `unsafe` its first. Without `write`, only in the diffs."""
        from firstfault_engine.fixes.fixing import fix_paths

        results = [fix_paths(linter, paths, unsafe, write) for linter, paths in self._linters]
        return FixResult(
            changed=[file for result in results for file in result.changed],
            fixed=sum(result.fixed for result in results),
            remaining=merged(result.remaining for result in results),
        )

    def killed_fixes(self, finish: bool) -> Iterator[KilledFix]:
        """Yields the fixes that were left half written. With `finish`, writes the rest of each."""
        for linter, _ in self._linters:
            for journal in Journal.left_in(linter.project):
                if journal.is_foreign:
                    yield KilledFix(journal.path, True, [], [])
                    continue
                unwritten = list(journal.waiting())
                edited = list(journal.finish()) if finish else []
                if unwritten or edited:
                    yield KilledFix(journal.path, False, unwritten, edited)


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
) -> list[tuple[Linter, list[Path]]]:
    """Returns a linter and its paths for each project. `select` replaces the project's own; `ignore` adds to it."""
    projects: dict[Path, list[Path]] = {}
    for given in [paths] if isinstance(paths, str) else paths:
        path = Path(os.path.abspath(given))
        if not path.exists():
            raise InputError(f"{os.fspath(given)}: no such file or folder")
        projects.setdefault(find_project(path) or default_project or Path.cwd(), []).append(path)
    linters = []
    for project, group in projects.items():
        settings = load_settings(project)
        if select is not None:
            settings.select = list(select)
            settings.ignore = [name for name in settings.ignore if name not in select]
        settings.ignore = [*settings.ignore, *ignore]
        settings.assume_fp16 |= assume_fp16
        linters.append((Linter(project, load_rules(), settings, python), group))
    return linters
