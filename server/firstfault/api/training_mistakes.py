"""Matches the lines that a training check names to the job's source, and offers the patch that fits them."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from firstfault_engine.analysis.documents import read_document
from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.text_edits import split_lines
from firstfault_engine.catalogue.conditions import holds
from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.catalogue.templates import fill
from firstfault_engine.errors import InputError
from firstfault_engine.fixes.pattern_edits import pattern_edit
from firstfault_engine.fixes.repairs import offer_repair
from firstfault_engine.model.findings import TextEdit
from firstfault_engine.model.patch import Patch
from firstfault_engine.model.report import Cause, Location, Trace


def add_finding_patch(cause: Cause, trace: Trace, source: Path, catalogue: Catalogue) -> None:
    """Sets the local path of each line that is still in `source` as the job ran it, and then the cause's patch."""
    read = functools.cache(lambda path: read_document(path).texts[None])
    for place in filter(None, (cause.origin, cause.location, *trace.places.values())):
        path = source / place.path
        if path.resolve().is_relative_to(source.resolve()) and _holds(path, place, read):
            place.path, place.local_path = path.resolve().relative_to(source.resolve()).as_posix(), str(path)
    entry = catalogue.get(cause.id)
    for patch in entry.patch if entry and not cause.repair else ():
        if holds(patch.when, trace.facts) and len(edits := list(_edits(patch, trace, read))) == len(patch.edits):
            offer_repair(cause, patch.title, edits, source)
            return


def _holds(path: Path, place: Location, read: Callable[[Path], str]) -> bool:
    try:
        line = split_lines(read(path))[place.line - 1]
    except (InputError, LookupError):
        return False
    return place.code is not None and place.code.split() == line.split()


def _edits(patch: Patch, trace: Trace, read: Callable[[Path], str]) -> Iterator[TextEdit]:
    # A log may hold anything, so only a plain name goes from it into the code.
    facts = {name: text for name, text in trace.facts.items() if text.isidentifier()}
    for edit in patch.edits:
        place, text = trace.places.get(edit.at), fill(edit.text, facts)
        if place and place.local_path and text is not None:
            path = Path(place.local_path)
            if made := pattern_edit(Module(path, read(path)), place.line, edit, text):
                yield made
