"""Chooses and groups the text edits that an editor makes."""

from collections.abc import Iterable

from firstfault_engine.analysis.notebook import is_python
from firstfault_engine.analysis.reparsing import common_ends
from firstfault_engine.analysis.text_edits import by_text, safe_edits, split_lines
from firstfault_engine.fixes.suppression import silence_edit
from firstfault_engine.model.findings import Finding, Fix, TextEdit

__all__ = ["by_text", "common_ends", "has_safe_fix", "is_python", "local_safe_edits", "silence_edit", "split_lines"]


def has_safe_fix(finding: Finding) -> bool:
    return bool(safe_edits([finding]))


def local_safe_edits(findings: Iterable[Finding], across_cells: bool = False) -> list[TextEdit]:
    """Returns the edits of each warning's first safe fix that stays in its own file or cell, as a fix on save must."""
    return safe_edits(
        finding.model_copy(update={"fixes": [fix for fix in finding.fixes if _stays_in(finding, fix, across_cells)]})
        for finding in findings
    )


def _stays_in(finding: Finding, fix: Fix, across_cells: bool) -> bool:
    return all(edit.path == finding.path and (across_cells or edit.cell == finding.cell) for edit in fix.edits)
