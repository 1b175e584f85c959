"""Chooses fixes whose edits can be made together, and makes them in a string."""

import difflib
import io
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from firstfault_engine.analysis.inputs import lint_input
from firstfault_engine.model.findings import Finding, Fix, TextEdit

_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


def apply_edits(text: str, edits: Iterable[TextEdit]) -> str:
    """Returns `text` with the edits made. Insertions at one place keep their order."""
    pieces = []
    position = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if not position <= edit.start <= edit.end <= len(text):
            raise ValueError(f"{edit.path}: the edit at {edit.start}:{edit.end} overlaps another or is out of range")
        pieces += [text[position : edit.start], edit.new_text]
        position = edit.end
    return "".join([*pieces, text[position:]])


def safe_edits(findings: Iterable[Finding]) -> list[TextEdit]:
    """Returns the edits of each warning's first safe fix, without the fixes that overlap an earlier one."""
    fixes = (first_fix(finding, unsafe=False) for finding in findings)
    edits, _ = combine(fix for fix in fixes if fix and not any(is_installed(Path(edit.path)) for edit in fix.edits))
    return edits


def first_fix(finding: Finding, unsafe: bool) -> Fix | None:
    """Returns the fix to apply without asking. Hints get none: nothing says that their code runs in fp16."""
    if finding.severity != "warning":
        return None
    return next((fix for fix in finding.fixes if fix.edits and (unsafe or fix.safety == "safe")), None)


def combine(fixes: Iterable[Fix]) -> tuple[list[TextEdit], list[Fix]]:
    """Returns the edits of as many whole fixes as fit together, and those fixes.

    Equal edits, like an import, count once.
    """
    taken: defaultdict[tuple[str, int | None], list[TextEdit]] = defaultdict(list)
    chosen = []
    for fix in fixes:
        new = [edit for edit in fix.edits if edit not in taken[edit.path, edit.cell]]
        if any(_collide(edit, other) for edit in new for other in taken[edit.path, edit.cell]):
            continue
        chosen.append(fix)
        for edit in new:
            taken[edit.path, edit.cell].append(edit)
    return [edit for edits in taken.values() for edit in edits], chosen


def by_text(edits: Iterable[TextEdit]) -> dict[tuple[str, int | None], list[TextEdit]]:
    """Returns the edits of each file or notebook cell."""
    groups = defaultdict(list)
    for edit in edits:
        groups[edit.path, edit.cell].append(edit)
    return groups


def _collide(one: TextEdit, other: TextEdit) -> bool:
    # Edits that start together have no right order, even when one only inserts.
    return one.start == other.start or (one.start < other.end and other.start < one.end)


@lint_input
def is_installed(path: Path) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint((*path.parts, *path.resolve().parts))


def split_lines(text: str) -> list[str]:
    """Returns lines with their ends, broken only as Python does: `str.splitlines` also breaks at a form feed."""
    return io.StringIO(text, newline="").readlines()


def unified_diff(name: str, before: str, after: str) -> str:
    lines = difflib.unified_diff(split_lines(before), split_lines(after), name, name)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
