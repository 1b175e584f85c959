"""Finds the oldest torch that a file has to run on."""

import os
import stat
from itertools import takewhile
from pathlib import Path

from firstfault_engine.analysis.inputs import lint_input
from firstfault_engine.analysis.versions.installed import (
    active_environments,
    environments_in,
    installed_in,
    installed_with_us,
    prefix_of,
)
from firstfault_engine.analysis.versions.pins import pins_in
from firstfault_engine.analysis.versions.releases import Release


@lint_input
def oldest_torch(file: Path, python: Path | None) -> Release | None:
    """Returns the lower of the installed torch and the one pinned nearest to the file. None if neither is known.

    `python` is the interpreter that trains, where that is known. Each call looks at the disk afresh.
    """
    folders = _folders_around(file)
    pins = next(filter(None, map(pins_in, folders)), [])
    # A subpackage holds no environment, and may have hundreds of folders.
    tops = (folder for folder in folders if not _is_subpackage(folder))
    own_environments: list[Path] = next(filter(None, map(environments_in, tops)), [])
    installed = (
        (installed_in([prefix_of(python)]) if python else None)
        or installed_in([*active_environments(), *own_environments])
        or installed_with_us()
    )
    return min(filter(None, [*pins, installed]), default=None)


def _is_subpackage(folder: Path) -> bool:
    return os.path.exists(folder / "__init__.py") and os.path.exists(folder.parent / "__init__.py")


def _folders_around(file: Path) -> list[Path]:
    """Returns the folders around a file, nearest first, up to the top of the repository, or else of the package."""
    folders = [file.parent, *takewhile(_may_be_project, file.parent.parents)]
    for mark in (".git", "pyproject.toml"):
        for count, folder in enumerate(folders, 1):
            if os.path.exists(folder / mark):
                return folders[:count]
    return folders


def _may_be_project(folder: Path) -> bool:
    """Whether it is neither the home folder nor above it, and is not shared by all users, as /tmp is."""
    try:
        is_shared = bool(folder.stat().st_mode & stat.S_ISVTX)
    except OSError:
        return False
    return not is_shared and not Path(os.path.expanduser("~")).is_relative_to(folder)
