"""Matches the lines that a training check names to the job's source."""

from pathlib import Path

from firstfault_engine.analysis.documents import read_document
from firstfault_engine.errors import InputError
from firstfault_engine.model.report import Cause, Location


def place_finding(cause: Cause, source: Path) -> None:
    """Sets the local path of each line that is still in `source` as the job ran it."""
    named = cause.trace.places.values() if cause.trace else ()
    for place in filter(None, (cause.origin, cause.location, *named)):
        path = source / place.path
        if path.resolve().is_relative_to(source.resolve()) and _holds(path, place):
            place.path, place.local_path = path.resolve().relative_to(source.resolve()).as_posix(), str(path)


def _holds(path: Path, place: Location) -> bool:
    try:
        lines = read_document(path).texts[None].splitlines()
        return place.code is None or place.code.split() == lines[place.line - 1].split()
    except (InputError, LookupError):
        return False
