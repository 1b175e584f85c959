"""Matches the frames of a cause to the source files on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from firstfault_engine.errors import InputError

if TYPE_CHECKING:  # the renderers import this, and must not load the linter
    from firstfault_engine.analysis.linter import Linter
    from firstfault_engine.model.report import Cause, Location, Report


def frames(cause: Cause | None) -> list[Location]:
    """Returns the cause's frame in the user's code and its frame in a library, where it has them."""
    return [location for location in (cause.location, cause.library_location) if location] if cause else []


def places(report: Report) -> list[Location]:
    """Returns every line of code that the report points at."""
    return [
        each
        for cause in report.causes
        for each in (*frames(cause), cause.origin, *cause.chain, *cause.outdated)
        if each
    ]


def words_of_command(report: Report) -> list[str]:
    """Returns the words of the job's command, without their quotes."""
    command = report.cause.command if report.cause else report.excerpt and report.excerpt.command
    return [word.strip("'\"") for word in (command or "").split()]


def files_in_command(report: Report) -> set[str]:
    """Returns each of those as the name of a file without its folders."""
    return {PureWindowsPath(word).name for word in words_of_command(report)}


def match_frames(cause: Cause | None, linters: dict[Path, Linter]) -> None:
    """Sets each frame's `local_path` to its file among the keys of `linters`."""
    for frame in frames(cause):
        if frame.local_path and frame.local_path.endswith(".ipynb"):
            continue  # a cell, which no path names
        local = _local_file(frame, linters)
        frame.local_path = str(local) if local else None


def _local_file(frame: Location, linters: dict[Path, Linter]) -> Path | None:
    """Returns the file that shares the longest path suffix with the frame. Of equals, the one with its code."""
    parts = [part for part in frame.path.replace("\\", "/").split("/") if part not in ("", ".")]
    shared = {file: _shared_suffix(parts, file.parts) for file in linters if parts and file.name == parts[-1]}
    longest = max(shared.values(), default=0)
    if frame.package and longest < 2:  # a library's linear.py is not the project's
        return None
    best = [file for file, length in shared.items() if length == longest]
    if len(best) > 1 and frame.code:
        best = [file for file in best if _holds(file, frame.code.strip(), linters[file])]
    elif longest == 1 < len(parts) and frame.code:  # every project has a utils.py
        signs = (frame.code.strip(), f"def {frame.function}(")
        best = [file for file in best if any(_holds(file, sign, linters[file]) for sign in signs)]
    return best[0] if len(best) == 1 else None


def _shared_suffix(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = list(zip(reversed(one), reversed(other), strict=False))
    return next((length for length, (left, right) in enumerate(pairs) if left != right), len(pairs))


def _holds(file: Path, code: str, linter: Linter) -> bool:
    try:
        return code in linter.text_of(file)
    except InputError:
        return False
