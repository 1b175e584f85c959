"""Loads the failure catalogue, with a project's own entries."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.errors import InputError
from firstfault_engine.settings import Settings, find_project, load_settings
from firstfault_rules.failures import forgo_caches, load_catalogue


def project_catalogue(source: str | os.PathLike[str] | None = None) -> Catalogue:
    """Returns the catalogue for the project around `source`, or around the working directory."""
    if source is not None and not os.path.isdir(source):
        raise InputError(f"{os.fspath(source)}: no such source folder")
    return catalogue_for([Path(source or ".")])


def keep_no_caches() -> None:
    """For a process that must write no file. It then reads the catalogue's own files, once."""
    forgo_caches()


def catalogue_for(folders: Iterable[Path], settings_of: Callable[[Path], Settings] = load_settings) -> Catalogue:
    """Returns the built-in entries, and those of the projects around these folders."""
    projects = sorted({project for folder in folders if (project := find_project(folder))})
    return load_catalogue([project / name for project in projects for name in settings_of(project).catalogue])
