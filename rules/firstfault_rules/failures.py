"""Loads the catalogue: one TOML file to a failure, under catalogue/, and one to a framework, under frameworks/."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from firstfault_engine.catalogue.cache import list_cached, read_cached
from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.catalogue.files import read_entries
from firstfault_engine.catalogue.frameworks import read_frameworks
from firstfault_engine.model.framework import Framework

CATALOGUE_FOLDER = Path(__file__).parent / "catalogue"
FRAMEWORKS_FOLDER = Path(__file__).parent / "frameworks"
API_HISTORY_FOLDER = Path(__file__).parent / "api_history"

_may_cache = True


def load_catalogue(extra: Sequence[Path] = ()) -> Catalogue:
    """The built-in entries, and a project's own from the files and folders in `extra`."""
    built_in = _built_in()
    if not extra:
        return built_in
    own = read_entries(extra, taken=(listing.id for listing in built_in.listings))
    return Catalogue([*own, *built_in.listings], built_in.frameworks, built_in.api_history)


@cache
def _built_in() -> Catalogue:
    folder = cache_folder()
    entries = list_cached(CATALOGUE_FOLDER, folder, read_entries)
    frameworks = read_cached(FRAMEWORKS_FOLDER, folder, Framework, read_frameworks)
    return Catalogue(entries, frameworks, API_HISTORY_FOLDER)


def forgo_caches() -> None:
    """From now on, this process has no cache folder."""
    global _may_cache
    _may_cache = False


def cache_folder() -> Path | None:
    if not _may_cache:
        return None
    try:
        folder = user_cache_path("firstfault", appauthor=False)
    except RuntimeError:  # a container's user may have no home
        return None
    return folder if folder.is_absolute() else None
