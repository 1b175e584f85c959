"""The oldest torch that a file has to run on."""

import os
from pathlib import Path

from firstfault_engine.source.versions.installed import (
    active_environments,
    environments_in,
    installed_in,
    installed_with_us,
    prefix_of,
)
from firstfault_engine.source.versions.pins import pins_in
from firstfault_engine.source.versions.releases import Release


def oldest_torch(file: Path, python: Path | None) -> Release | None:
    """The lower of the installed torch and the one pinned nearest to the file. None if neither is known.

    `python` is the interpreter that trains, where that is known. Each call looks at the disk afresh.
    """
    folders = _folders_around(file)
    pins = next(filter(None, map(pins_in, folders)), [])
    own_environments: list[Path] = next(filter(None, map(environments_in, folders)), [])
    installed = (
        (installed_in([prefix_of(python)]) if python else None)
        or installed_in([*active_environments(), *own_environments])
        or installed_with_us()
    )
    return min(filter(None, [*pins, installed]), default=None)


def _folders_around(file: Path) -> list[Path]:
    """Nearest first, up to the top of the repository, or else of the package. The home folder is no project."""
    home = Path(os.path.expanduser("~"))
    folders = [file.parent, *(folder for folder in file.parent.parents if not home.is_relative_to(folder))]
    for mark in (".git", "pyproject.toml"):
        for count, folder in enumerate(folders, 1):
            if os.path.exists(folder / mark):
                return folders[:count]
    return folders
