"""Reads the version of torch in a Python environment from its metadata. Nothing is imported or started."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from firstfault_engine.analysis.versions.releases import Release, release_of

_PACKAGE_FOLDERS = ("lib*/python*/*-packages", "local/lib/python*/*-packages", "Lib/site-packages")
_SEES_SYSTEM = re.compile(r"(?im)^include-system-site-packages\s*=\s*true")
_HOME = re.compile(r"(?m)^home\s*=\s*(.*\S)")


def installed_in(prefixes: Iterable[Path]) -> Release | None:
    """Returns the oldest among the torches of these environments."""
    return min(filter(None, (_first_in(package_folders(prefix)) for prefix in prefixes)), default=None)


def installed_with_us() -> Release | None:
    # The editor starts us with -S, which leaves the environment's own packages off sys.path.
    return _first_in(map(Path, sys.path)) or installed_in([prefix_of(Path(sys.executable))])


def prefix_of(python: Path) -> Path:
    """Returns the environment of an interpreter. Its link is not followed, since that leads out of a virtual one."""
    return _prefix_of_folder(python.parent)


def active_environments() -> list[Path]:
    return [Path(prefix)] if (prefix := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")) else []


def environments_in(folder: Path) -> list[Path]:
    """Returns the virtual and conda environments that lie directly in a folder, under any name."""
    try:
        inner = [entry.path for entry in os.scandir(folder) if entry.is_dir()]
    except OSError:
        return []
    marks = ("pyvenv.cfg", "conda-meta")
    return [Path(each) for each in inner if any(os.path.exists(os.path.join(each, mark)) for mark in marks)]


def _prefix_of_folder(programs: Path) -> Path:
    return programs.parent if programs.name in ("bin", "Scripts") else programs


def package_folders(prefix: Path) -> Iterator[Path]:
    """Yields an environment's package folders, in the order in which Python searches them."""
    try:
        settings = (prefix / "pyvenv.cfg").read_text("utf-8", "replace") if (prefix / "pyvenv.cfg").is_file() else ""
    except OSError:
        return
    home = _HOME.search(settings) if _SEES_SYSTEM.search(settings) else None
    for each in [prefix, *([_prefix_of_folder(Path(home[1]))] if home else [])]:
        for pattern in _PACKAGE_FOLDERS:
            yield from each.glob(pattern)


def _first_in(folders: Iterable[Path]) -> Release | None:
    for folder in folders:
        records = (record.name.rpartition(".")[0].split("-")[1] for record in folder.glob("torch-*.*-info"))
        if releases := [*filter(None, map(release_of, records))]:
            return min(releases)
    return None
