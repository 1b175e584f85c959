"""Finds the suspects of a stored diagnosis in an editor's session, in steps that leave the editor responsive."""

from collections.abc import Iterator
from pathlib import Path

from firstfault.api.frames import match_frames
from firstfault.api.history.applied_fixes import AppliedFix
from firstfault.api.history.cells import find_notebooks
from firstfault.api.history.store import Record
from firstfault.api.mistakes import with_mistake
from firstfault.api.session import Session
from firstfault.api.source_advice import heed_source
from firstfault.api.suspects import add_suspects, add_suspects_of_job
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.model.findings import Finding
from firstfault_engine.model.report import Cause


class SuspectSearch:
    """A search of the record's source folder, or else of all the session's folders."""

    def __init__(self, session: Session, record: Record) -> None:
        folders = [record.unmasked_path(record.source)] if record.source else session.folders
        self._folders = [(session.linter_for(folder), folder) for folder in folders]
        self._record = record
        self._catalogue = session.catalogue
        self._files: dict[Path, Linter] = {}

    def list_files(self) -> None:
        """Walks the folders. It comes before `steps`, and may run in another thread."""
        self._files = {file: linter for linter, folder in self._folders for file in linter.files([folder])}

    def with_mistakes(self) -> list[Cause]:
        """Returns the report's cause and warnings, each with its origin and patch. It may run in a thread."""
        return [self._with_mistake(cause) for cause in self._record.report.causes]

    def _with_mistake(self, cause: Cause) -> Cause:
        """It has them where exactly one folder gives them."""
        folders = [folder for _, folder in self._folders]
        cwd = self._record.folder
        around = [folder for folder in folders if cwd and cwd.is_relative_to(folder)]
        # The job's own folder comes first, since its relative paths start there.
        own = [cwd] if cwd and around else []
        for tried in own, [folder for folder in around or folders if folder not in own]:
            copies = (with_mistake(cause, folder, self._catalogue()) for folder in tried)
            if len(found := [copy for copy in copies if _is_placed(copy)]) == 1:
                return found[0]
        return cause

    def steps(self) -> Iterator[None]:
        """Matches the report's frames, narrows its advice and sets its suspects, in small pieces of work."""
        match_frames(self._record.report.cause, self._files)
        find_notebooks(self._record.report, self._files)
        yield from heed_source(self._record.report, self._files)
        yield from add_suspects_of_job(self._record.report, self._files, self._record.folder)


def _is_placed(cause: Cause) -> bool:
    named = cause.trace.places.values() if cause.trace else ()
    return bool(cause.chain or cause.repair) or any(place.local_path for place in named)


def suspected_files(record: Record) -> set[Path]:
    """Returns the files of the record's suspects, fixed ones included."""
    return {Path(path) for path, _ in _suspected(record)}


def relocate_suspects(session: Session, record: Record) -> Iterator[None]:
    """Finds the suspects again, in steps: one fix moves the lines of the others, and Undo brings its own back."""
    wanted = _suspected(record)
    files = {Path(path): session.linter_for(Path(path).parent) for path, _ in sorted(wanted)}
    report = record.report.model_copy()
    yield from add_suspects(report, files)
    record.report.suspects = [each for each in report.suspects if (each.finding.path, each.finding.rule) in wanted]
    record.mask()


def _suspected(record: Record) -> set[tuple[str, str]]:
    findings: list[Finding | AppliedFix] = [*(each.finding for each in record.report.suspects), *record.fixes]
    return {(record.unmasked(finding.path), finding.rule) for finding in findings}
