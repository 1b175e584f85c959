"""Finds where a report's lines of code and of evidence are now, in files that may have changed since."""

import os
from contextlib import suppress
from pathlib import Path

from firstfault.api.history.cells import is_cell
from firstfault.api.history.moved_lines import MAX_LOG_BYTES, Found, find_code, find_logged
from firstfault.api.history.store import History, Record
from firstfault.api.session import Session
from firstfault.lsp.diagnosis.messages import Place
from firstfault.render.words import leading_cause
from firstfault_engine.errors import InputError
from firstfault_engine.model.report import Evidence, Location


def local_file(frame: Location, record: Record) -> Path | None:
    """Returns the frame's file in the workspace, or else where the log says, if that is on this machine."""
    path = (record.folder or Path()) / record.unmasked(frame.local_path or frame.path)
    # On Windows, merely looking at `\\host\share` from a log would contact that host.
    is_remote = frame.local_path is None and frame.path.replace("\\", "/").startswith("//")
    return path if not is_remote and path.is_absolute() and os.path.isfile(path) else None


def code_now(session: Session, record: Record, frame: Location) -> tuple[Place, bool]:
    """Returns the frame's place in the editor's text, and whether its line was edited. Raises InputError if gone."""
    path = local_file(frame, record)
    if path is None and is_cell(frame):
        raise InputError(f"No one notebook of the workspace has the code of {frame.path}.")
    if path is None:
        raise InputError(f"{frame.path} is not on this machine, and no file in the workspace matches it.")
    code = frame.code and record.unmasked(frame.code)
    try:
        found = find_code(session.linter_for(path.parent).texts_of(path), frame.model_copy(update={"code": code}))
    except InputError:  # too large to search, and the editor may still open it
        found = Found(frame.cell, max(1, frame.line))
    if found is None:
        was = f" It was: {frame.code.strip()}" if frame.code else ""
        raise InputError(f"That line is no longer in {path.name}.{was}")
    return Place(path=path, line=found.line, cell=found.cell), found.is_edited


def first_place(session: Session, record: Record) -> Place | None:
    """Returns where the line is now with which the report starts: the one to change, a suspect, or the failing one."""
    cause = leading_cause(record.report)
    findings = (suspect.finding for suspect in record.report.suspects)
    suspects = [Location(path=each.path, local_path=each.path, line=each.line, cell=each.cell) for each in findings]
    for frame in filter(None, [cause.origin, *suspects, cause.location] if cause else suspects):
        with suppress(InputError):
            return code_now(session, record, frame)[0]
    return None


def evidence_now(history: History, record: Record, evidence: Evidence) -> Place:
    """Returns its line in the log, or in the copy that was kept. Raises InputError if it is in neither."""
    source, text = record.unmasked(evidence.source), evidence.text
    path, line = Path(source), max(1, evidence.line)
    if record.first_line is not None:
        written = record.folder and not path.is_absolute() and record.folder / path
        if written and os.path.isfile(written) and _line_showing(written, line, text) == line:
            return Place(path=written, line=line)
        path, line = history.file(record.id, ".log"), line - record.first_line + 1
        if line < 1:
            raise InputError(f"Only the output from line {record.first_line:,} on was kept.")
    if not (path.is_absolute() and os.path.isfile(path)):
        raise InputError(f"{evidence.source} is not a file that can be opened.")
    found = _line_showing(path, line, text)
    # What is quoted of an export or a table is not the text of its line, so only a change makes it gone.
    is_changed = record.first_line is None and path.stat().st_mtime > record.time
    if found is None and is_changed and path.stat().st_size < MAX_LOG_BYTES:
        raise InputError(f"That line is no longer in {path.name}, which has been written to since.")
    return Place(path=path, line=found or line)


def _line_showing(file: Path, line: int, text: str) -> int | None:
    try:
        return find_logged(file, line, text) if file.stat().st_size < MAX_LOG_BYTES else None
    except OSError:
        return None
