"""Matches the frames that IPython prints, such as `Cell In[3]`, to the cells of a notebook."""

import re
from collections.abc import Sequence
from pathlib import Path

from firstfault.api.frames import frames
from firstfault.api.history.moved_lines import find_code
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.errors import InputError
from firstfault_engine.model.report import Location, Report

_CELL = re.compile(r"^(?:Cell |Input )?In ?\[(\d{1,9})\]|ipython-input-(\d{1,9})|ipykernel_\d+")


def is_cell(frame: Location) -> bool:
    return bool(_CELL.search(frame.path))


def place_in_notebook(report: Report, notebook: Path, execution_counts: Sequence[int | None]) -> None:
    """Puts the frames into the notebook that ran them. The number in a frame counts runs, and not cells."""
    for frame in (frame for cause in report.causes for frame in frames(cause)):
        if found := _CELL.search(frame.path):
            count = int(found[1] or found[2] or 0)
            frame.local_path = str(notebook)
            frame.cell = execution_counts.index(count) + 1 if count in execution_counts else None


def find_notebooks(report: Report, linters: dict[Path, Linter]) -> None:
    """Puts each frame whose notebook is not known into the only one that has its line."""
    for frame in (frame for cause in report.causes for frame in frames(cause)):
        if is_cell(frame) and frame.code and not frame.local_path:
            holding = [file for file in linters if file.suffix == ".ipynb" and _holds(linters[file], file, frame)]
            frame.local_path = str(holding[0]) if len(holding) == 1 else None


def _holds(linter: Linter, file: Path, frame: Location) -> bool:
    try:
        found = find_code(linter.texts_of(file), frame)
    except InputError:
        return False
    return found is not None and not found.is_edited
