"""Drafts the findings after an edit, to show while a file that is slow to check is checked again.

Findings whose text the edit left alone are moved along. Only the functions that it touched are judged anew, each in
the state in which the last full check entered it.
"""

import ast
from bisect import bisect_right
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.flow.core.recording import FunctionName, Recording
from firstfault_engine.analysis.flow.core.snapshots import CallSnapshot, rerun
from firstfault_engine.analysis.flow.core.state import OutOfSteps
from firstfault_engine.analysis.flow.index import Index
from firstfault_engine.analysis.flow.results import FlowResults
from firstfault_engine.analysis.module import FunctionNode, Module, line_starts_of
from firstfault_engine.analysis.precision import LayerUse
from firstfault_engine.analysis.reparsing import common_ends
from firstfault_engine.analysis.workspace import Workspace
from firstfault_engine.model.findings import Finding, Related

# Below both, the full answer comes about as soon as a draft would.
_STEPS_OF_A_SLOW_CHECK = 2_000
_CHARACTERS_OF_A_LARGE_FILE = 30_000
_MAX_PAUSES = 10  # of the interpreter in one draft: about 5,000 steps

Snapshots = dict[FunctionName, list[CallSnapshot]]


class LastCheck(NamedTuple):
    """What is kept of the last check of a file, for the next draft."""

    text: str
    findings: list[Finding]
    snapshots: Snapshots
    is_slow: bool


def last_check_of(module: Module, findings: list[Finding], flow: FlowResults, assume_fp16: bool) -> LastCheck:
    recordings = [*flow.recordings, *flow.local_recordings]
    if (
        sum(recording.steps for recording in recordings) < _STEPS_OF_A_SLOW_CHECK
        and len(module.text) < _CHARACTERS_OF_A_LARGE_FILE
    ):
        return LastCheck(module.text, findings, {}, is_slow=False)
    # As in a full check, what the project does with a function counts before what is supposed of it.
    snapshots = (
        _snapshots(recordings) if assume_fp16 else _snapshots(flow.local_recordings) | _snapshots(flow.recordings)
    )
    return LastCheck(module.text, findings, snapshots, is_slow=True)


def is_same_code(old: str, new: str) -> bool:
    """Whether the texts differ only in blank lines and in spaces at the ends of lines."""
    old_lines, new_lines = (list(filter(None, map(str.rstrip, text.splitlines()))) for text in (old, new))
    return old_lines == new_lines


def moved_findings(last_check: LastCheck, path: Path, text: str) -> list[Finding]:
    """Returns the findings whose own text is still there, at their new places."""
    head, tail = common_ends(last_check.text, text)
    old_starts, starts = line_starts_of(last_check.text), line_starts_of(text)
    first_moved = bisect_right(old_starts, head)
    if last_check.text[old_starts[first_moved - 1] : head].strip():  # its code starts before the edit
        first_moved += 1

    def position(offset: int) -> tuple[int, int]:
        line = bisect_right(starts, offset)
        return line, offset - starts[line - 1] + 1

    def moved_step(step: Related) -> Related:
        is_below = step.path == str(path) and step.line >= first_moved
        line = max(1, step.line + len(starts) - len(old_starts))
        return step.model_copy(update={"line": line}) if is_below else step

    moved = []
    for finding in last_check.findings:
        start = old_starts[finding.line - 1] + finding.column - 1
        end = old_starts[finding.end_line - 1] + finding.end_column - 1
        if end <= head or start >= len(last_check.text) - tail:
            by = 0 if end <= head else len(text) - len(last_check.text)
            numbers = (*position(start + by), *position(end + by))
            where = dict(zip(("line", "column", "end_line", "end_column"), numbers, strict=True))
            related = [moved_step(step) for step in finding.related]
            moved.append(finding.model_copy(update={**where, "related": related, "fixes": [], "withheld": []}))
    return moved


class DraftResults(FlowResults):
    """The results for the edited functions and what they call. To it, nothing else in the file is a tensor."""

    _is_draft = True

    def __init__(
        self, workspace: Workspace, index: Index, module: Module, assume_fp16: bool, last_check: LastCheck
    ) -> None:
        super().__init__(workspace, index, module, assume_fp16, self._spend)
        self._pauses = 0
        self.edited = dict(_edited_functions(last_check.text, module))
        self._without_snapshot = {node for node, name in self.edited.items() if name not in last_check.snapshots}
        self.recordings = [
            rerun(snapshot, module, node, self._spend)
            for node, name in self.edited.items()
            for snapshot in last_check.snapshots.get(name, ())
            if self._pauses <= _MAX_PAUSES
        ]

    def surroundings(self) -> Module:
        """Returns the module for the rules, less the definitions that do not name an edited one, nor it them."""
        module = self._module
        sources = {top: module.source(top) for top in module.tree.body if isinstance(top, FunctionNode | ast.ClassDef)}
        edited = {name.owner or name.name for name in self.edited.values()}
        own_text = "".join(source for top, source in sources.items() if top.name in edited)
        apart = {
            top
            for top, source in sources.items()
            if top.name not in own_text and not any(name in source for name in edited)
        }
        return module.narrowed(top for top in module.tree.body if top not in apart)

    def covers(self, finding: Finding) -> bool:
        return self._is_edited(finding.line)

    def uses(self, made_by: list[ast.Call]) -> list[LayerUse]:
        return []  # rules judge these over a whole run

    def _written_as(self, names: Collection[str]) -> Iterator[ast.expr]:
        return (node for node in super()._written_as(names) if self._is_edited(node.lineno))

    def _is_edited(self, line: int) -> bool:
        return any(node.lineno <= line <= (node.end_lineno or 0) for node in self.edited)

    def _recordings_at(self, node: ast.expr) -> Iterator[Recording]:
        if self._pauses > _MAX_PAUSES or self._without_snapshot.isdisjoint(self._module.ancestors(node)):
            return iter((*self.recordings, *self.local_recordings))
        return super()._recordings_at(node)

    def _spend(self) -> None:
        self._pauses += 1
        if self._pauses > _MAX_PAUSES:
            raise OutOfSteps


def _snapshots(recordings: list[Recording]) -> Snapshots:
    snapshots: Snapshots = {}
    for recording in recordings:
        for name, more in recording.snapshots.items():
            snapshots.setdefault(name, []).extend(more)
    return snapshots


def _edited_functions(old_text: str, module: Module) -> Iterator[tuple[FunctionNode, FunctionName]]:
    head, tail = common_ends(old_text, module.text)
    first, last = module.position(head).line, module.position(len(module.text) - tail).line
    for top in module.tree.body:
        owner, members = (top.name, top.body) if isinstance(top, ast.ClassDef) else ("", [top])
        for node in members:
            if isinstance(node, FunctionNode) and node.lineno <= last and first <= (node.end_lineno or 0):
                yield node, FunctionName(module.path, owner, node.name)
