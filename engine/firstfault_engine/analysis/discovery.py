"""Finds a project's files, without those that git ignores, that the settings exclude or that are installed."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault_engine.analysis.configuration import DATA_SUFFIXES, SCRIPT_SUFFIXES
from firstfault_engine.analysis.inputs import lint_input, note
from firstfault_engine.errors import InputError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

SOURCE_SUFFIXES = (".py", ".ipynb")
SUFFIXES = (*SOURCE_SUFFIXES, *DATA_SUFFIXES, *SCRIPT_SUFFIXES)  # of all that lint reads

_NEVER_SOURCE = frozenset({"__pycache__", "node_modules", "site-packages", "dist-packages", "__pypackages__"})
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})

Filters = tuple[tuple[Path, "GitIgnoreSpec"], ...]  # each with the folder that it is relative to, outermost first


def walk(folder: Path, project: Path, exclude: tuple[str, ...], unreadable: dict[Path, str]) -> Iterator[list[Path]]:
    """Yields the source and configuration files under a folder, a few at a time. The folder itself is never left out.

    Each folder that cannot be listed is put into `unreadable`, with the reason.
    """
    found: list[Path] = []
    problems: dict[Path, str] = {}
    try:
        for files in _walk(folder, project, exclude, problems):
            found += files
            yield files
    finally:  # if it was cut short, a whole walk will not give the same
        unreadable |= problems
        note(_whole_walk, (folder, project, exclude), (found, problems))


@lint_input
def _whole_walk(folder: Path, project: Path, exclude: tuple[str, ...]) -> tuple[list[Path], dict[Path, str]]:
    problems: dict[Path, str] = {}
    return [file for files in _walk(folder, project, exclude, problems) for file in files], problems


@lint_input
def holds_training_script(folder: Path) -> bool:
    return any(folder.glob("train*.py"))


def _walk(folder: Path, project: Path, exclude: Sequence[str], unreadable: dict[Path, str]) -> Iterator[list[Path]]:
    filters: Filters = ()
    if folder.is_relative_to(project):
        for parent in reversed(folder.parents):
            filters += _gitignore(parent) if parent.is_relative_to(project) else ()
    excluded: Filters = ((project, patterns(exclude)),) if exclude and folder.is_relative_to(project) else ()
    # A pattern that covers the named folder would cover all that is in it.
    filters, excluded = (
        tuple(f for f in group if not _is_ignored(folder, True, (f,))) for group in (filters, excluded)
    )
    pending = [(folder, filters)]
    while pending:
        current, filters = pending.pop()
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError as error:
            unreadable[current] = error.strerror or "cannot be read"
            continue
        names = {entry.name for entry in entries}
        if current != folder and not names.isdisjoint(_ENVIRONMENT_MARKS):
            continue
        filters += _gitignore(current) if ".gitignore" in names else ()
        files = []
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            is_wanted = _may_hold_source(entry.name) if is_folder else entry.name.endswith(SUFFIXES) and _is_file(entry)
            path = current / entry.name if is_wanted else None
            if path and not _is_ignored(path, is_folder, filters) and not _is_ignored(path, is_folder, excluded):
                if is_folder:
                    pending.append((path, filters))
                else:
                    files.append(path)
        yield files


@lint_input
def is_excluded(file: Path, project: Path, exclude: tuple[str, ...]) -> bool:
    """Whether the settings exclude it, or it lies in a virtual environment within the project."""
    if not file.is_relative_to(project):
        return False
    folders = [folder for folder in file.parents if folder != project and folder.is_relative_to(project)]
    excluded: Filters = ((project, patterns(exclude)),) if exclude else ()
    return _is_ignored(file, False, excluded) or any(
        _is_ignored(folder, True, excluded) or any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)
        for folder in folders
    )


def patterns(lines: Sequence[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise InputError(f"not a valid file pattern: {error}") from error


def _may_hold_source(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_SOURCE


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # a loop of links
        return False


def _gitignore(folder: Path) -> Filters:
    path = folder / ".gitignore"
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines() if path.is_file() else []
    except OSError:
        return ()
    return ((folder, _valid_patterns(tuple(lines))),) if lines else ()


@lru_cache(maxsize=64)  # each walk meets the same files
def _valid_patterns(lines: tuple[str, ...]) -> "GitIgnoreSpec":
    return patterns([line for line in lines if line and not line.startswith("#") and _is_valid(line)])


def _is_valid(line: str) -> bool:
    """Whether the pattern can be read. Git passes over one that cannot."""
    try:
        patterns([line])
    except InputError:
        return False
    return True


def _is_ignored(path: Path, is_folder: bool, filters: Filters) -> bool:
    for base, spec in reversed(filters):
        relative = path.as_posix()[len(base.as_posix()) :].lstrip("/")
        verdict = spec.check_file(relative + "/" * is_folder).include if relative else None
        if verdict is not None:
            return verdict
    return False
