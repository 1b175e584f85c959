"""Keeps the warnings of the open files current. All of it runs on the event loop, in short slices."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from lsprotocol import types

from firstfault.api.gc_scheduling import Collector
from firstfault.api.session import Session
from firstfault.lsp.activity import Activity
from firstfault.lsp.client import Client
from firstfault.lsp.documents import Documents, OpenFile
from firstfault.lsp.half_typed import HalfTypedCells
from firstfault.lsp.positions import Positions, touch
from firstfault_engine.errors import InputError, OnFailure
from firstfault_engine.model.findings import Finding

SOURCE = "firstfault"
QUIET_SECONDS = 0.5  # since the last keystroke, before work on the rest of the project goes on
_SETTLE_SECONDS = 0.005  # lets a burst of keystrokes arrive as one change
_MAX_SETTLINGS = 20
_SLICE_SECONDS = 0.005
_SECONDS_TO_FIRST_NEWS = 0.2  # from the start of indexing until the open files are checked with what it has found
_SEVERITIES = {"warning": types.DiagnosticSeverity.Warning, "hint": types.DiagnosticSeverity.Hint}

logger = logging.getLogger(__name__)


async def in_slices(steps: Iterator[None], after: Callable[[], asyncio.Task[None] | None] = lambda: None) -> None:
    """Runs long work on the event loop. Between its steps it lets messages in, and waits for the task of `after`."""
    deadline = time.monotonic() + _SLICE_SECONDS
    for _ in steps:
        if time.monotonic() > deadline:
            await asyncio.sleep(0.001)  # not 0: the thread that reads messages needs its turn too
            while (urgent := after()) and not urgent.done():
                await asyncio.wait([urgent])
            deadline = time.monotonic() + _SLICE_SECONDS


class Checker:
    """Hands the editor's changes to the session, and publishes the findings as diagnostics."""

    def __init__(self, client: Client, documents: Documents, session: Session, on_failure: OnFailure) -> None:
        self.documents = documents
        self.session = session
        self.activity = Activity(client)
        self.on_change: Callable[[bool], None] = lambda on_disk: None  # the project's warnings set it
        self.publishing: asyncio.Task[None] | None = None
        self._typed_at = 0.0
        self._client = client
        self._on_failure = on_failure
        self._notebooks: dict[Path, HalfTypedCells] = {}
        self._unsent: set[Path] = set()  # files whose newest text the linter has yet to be given
        self._queue: list[Path] = []
        self._published: dict[Path, dict[str, types.PublishDiagnosticsParams]] = {}
        self._indexing: dict[Path, asyncio.Task[None]] = {}  # by project
        self._collector = Collector()
        self._stamps: dict[Path, tuple[int, ...]] = {}  # of the closed files that fixes have reached

    def changed(self, file: OpenFile) -> None:
        if file.path in self._published:  # not just opened
            self._typed_at = time.monotonic()
        self._unsent.add(file.path)
        self._recheck(first=file.path)
        self.on_change(False)

    def closed(self, file: OpenFile) -> None:
        del self.documents.files[file.path]
        self._unsent.discard(file.path)
        self._publish(file.path, {})
        del self._published[file.path]
        self._notebooks.pop(file.path, None)
        self.changed_on_disk([file.path])

    def changed_on_disk(self, paths: list[Path]) -> None:
        for path in paths:
            if path not in self.documents.files or self.session.is_excluded(path):
                self.session.forget(path)
        self._recheck()
        self.on_change(True)

    def start_over(self, session: Session) -> None:
        for task in self._indexing.values():
            task.cancel()
        self._indexing.clear()
        self.session = session
        self._unsent.update(self.documents.files)
        self._notebooks.clear()
        self._recheck()
        self.on_change(True)

    def index(self, root: Path) -> asyncio.Task[None]:
        """Returns the task that brings a project's index up to date, and starts it if need be."""
        if root not in self._indexing:
            self._indexing[root] = asyncio.create_task(self._index(root))
        return self._indexing[root]

    @contextlib.contextmanager
    def telling_of_failure(self, path: Path) -> Iterator[None]:
        """Keeps a fault of ours from costing more than the check of this file or project."""
        try:
            yield
        except Exception as error:
            self._on_failure(path, f"could not be checked: {error!r}", error)

    def urgent(self) -> asyncio.Task[None] | None:
        """Returns what goes before work on the project: the open files' check, and then a pause in the typing.

        Not all of that work can be cut short. Parsing a large file takes as long as a keystroke may wait.
        """
        if self.publishing and not self.publishing.done():
            return self.publishing
        left = self._typed_at + QUIET_SECONDS - time.monotonic()
        return asyncio.create_task(asyncio.sleep(left)) if left > 0 else None

    async def wait_until_published(self) -> None:
        while self.publishing and not self.publishing.done():
            await asyncio.wait([self.publishing])

    def warning_count(self, path: Path) -> int:
        """Returns how many warnings are published for a file."""
        shown = (item for message in self._published.get(path, {}).values() for item in message.diagnostics)
        return sum(item.severity == types.DiagnosticSeverity.Warning for item in shown)

    def show_closed(self, path: Path, findings: list[Finding]) -> None:
        """Publishes the findings of a file, unless it is open."""
        if path in self.documents.files or not (findings or self._published.get(path)):
            return
        try:
            texts = {cell: self.session.text_of(path, cell) for cell in {finding.cell for finding in findings}}
        except InputError:  # it has just gone
            texts = {}
        diagnostics = []
        for finding in findings if texts else ():
            item = self._diagnostic(finding, self._client.positions(texts[finding.cell]))
            if finding.cell is not None:  # no URI names a cell of a closed notebook
                item.range = types.Range(types.Position(0, 0), types.Position(0, 0))
                item.message = f"Cell {finding.cell}, line {finding.line}: {item.message}"
            diagnostics.append(item)
        uri = path.as_uri()
        self._publish(path, {uri: types.PublishDiagnosticsParams(uri, diagnostics)} if diagnostics else {})

    def synced(self) -> Session:
        """Returns the session, after giving it every text that the editor has sent."""
        while self._unsent:
            file = self.documents.files[self._unsent.pop()]
            if self.session.is_excluded(file.path):
                continue  # given its text, the linter would take it for an entry point
            if file.is_notebook:
                self.session.set_notebook(file.path, self.documents.cells(file))
            else:
                self.session.set_text(file.path, self.documents.text(file.uri))
        return self.session

    def findings_to_fix(
        self, path: Path, is_wanted: Callable[[Finding], bool] = lambda _: True, only_safe: bool = False
    ) -> list[Finding]:
        """Returns the wanted findings, with fixes for what the files hold now: one may have changed unwatched."""
        if self.session.is_excluded(path):
            return []
        self.notice_changes({path})
        findings = self.synced().with_fixes(path, is_wanted, only_safe)
        edited = {Path(edit.path) for finding in findings for fix in finding.fixes for edit in fix.edits}
        return self.synced().with_fixes(path, is_wanted, only_safe) if self.notice_changes(edited) else findings

    def shows_warning_at(self, uri: str, place: types.Range) -> bool:
        """Whether a published diagnostic is there. It lints nothing, since it runs at each move of the cursor."""
        file, _ = self.documents.find(uri)
        shown = self._published.get(file.path, {}).get(uri) if file else None
        return shown is not None and any(touch(item.range, place) for item in shown.diagnostics)

    def located(self, uri: str, place: types.Range) -> list[tuple[Finding, types.Diagnostic]]:
        """Returns the findings at one place of an open document or cell, as of its current text, with their fixes."""
        positions = self._client.positions(self.documents.text(uri)) if self.documents.find(uri)[0] else None
        if positions is None:
            return []
        return self._located(uri, self._wanted(uri, lambda item: touch(positions.of_finding(item), place), False))

    def warnings_to_fix_safely(self, uri: str) -> list[Finding]:
        """Returns the warnings of an open document or cell, with their safe fixes."""
        return self._wanted(uri, lambda finding: finding.severity == "warning", only_safe=True)

    def notice_changes(self, paths: set[Path]) -> bool:
        """Rereads those closed files that have changed since the last call. Returns whether any had."""
        stamps = {path: _stamp(path) for path in paths if path not in self.documents.files}
        changed = [path for path, stamp in stamps.items() if self._stamps.get(path) != stamp]
        self._stamps |= stamps
        if changed:
            self.changed_on_disk(changed)
        return bool(changed)

    def _wanted(self, uri: str, is_wanted: Callable[[Finding], bool], only_safe: bool) -> list[Finding]:
        """Where a draft shows none, nobody waits for the full check: a save must not be held up for nothing."""
        file, cell = self.documents.find(uri)
        if file is None or self.session.is_excluded(file.path):
            return []
        likely = _draft(self.synced().likely_findings, file.path)
        if likely is not None and not any(map(is_wanted, likely)):
            return []
        return self.findings_to_fix(file.path, lambda item: item.cell == cell and is_wanted(item), only_safe)

    def _located(self, uri: str, findings: list[Finding]) -> list[tuple[Finding, types.Diagnostic]]:
        if not findings:
            return []
        positions = self._client.positions(self.documents.text(uri))
        return [(finding, self._diagnostic(finding, positions)) for finding in findings]

    def _diagnostic(self, finding: Finding, positions: Positions) -> types.Diagnostic:
        related = []
        for item in finding.related:
            start = types.Position(item.line - 1, 0)
            location = types.Location(self.documents.uri_of(item.path, item.cell), types.Range(start, start))
            # An editor names a cell by its notebook alone.
            message = item.message if item.cell is None else f"cell {item.cell}: {item.message}"
            related.append(types.DiagnosticRelatedInformation(location, message))
        explain = f"command:firstfault.explainRule?{quote(json.dumps(finding.rule))}"
        return types.Diagnostic(
            range=positions.of_finding(finding),
            message=finding.message,
            severity=_SEVERITIES[finding.severity],
            code=finding.rule,
            code_description=types.CodeDescription(explain) if self._client.is_own_extension else None,
            source=SOURCE,
            related_information=related,
        )

    def _recheck(self, first: Path | None = None) -> None:
        self._collector.work_begins()
        # A cast in one file decides the warnings in the others.
        self._queue = sorted(self.documents.files, key=lambda path: (path != first, path not in self._unsent))
        if self.publishing is None or self.publishing.done():
            self.publishing = asyncio.create_task(self._work_off_queue())

    async def _work_off_queue(self) -> None:
        for _ in range(_MAX_SETTLINGS):
            queue = self._queue
            await asyncio.sleep(_SETTLE_SECONDS)
            if self._queue is queue:  # no further change has come
                break
        await in_slices(self._check_queued())
        self._collector.work_ends()

    def _check_queued(self) -> Iterator[None]:
        while self._queue:
            queue = self._queue
            path = queue.pop(0)
            with self.telling_of_failure(path):
                for _ in self._check(path):
                    yield
                    if self._queue is not queue:  # a newer change has come, and its file goes first
                        break
            yield

    def _check(self, path: Path) -> Iterator[None]:
        """Lints a file in steps, and publishes its findings. It must not be resumed after a change."""
        if (file := self.documents.files.get(path)) is None:
            return
        if self.session.is_excluded(path):
            self._show(file, [])
            return
        session = self.synced()
        if (draft := _draft(session.draft, path)) is not None:
            self._show(file, draft)
            yield
        for _ in session.steps_before(path):
            if path not in self._published:  # its first check reads all that it imports
                self._collector.work_goes_on()
            yield
        result = session.lint(path, with_fixes=False)
        if result.files or draft is None:  # a half-typed file keeps its warnings
            self._show(file, result.findings, all_parse=not result.skipped)
        if root := session.root_of(path.parent):
            self.index(root)

    def _show(self, file: OpenFile, findings: list[Finding], all_parse: bool = True) -> None:
        found = {
            uri: [item for _, item in self._located(uri, [item for item in findings if item.cell == cell])]
            for cell, uri in self.documents.parts(file).items()
        }
        if file.is_notebook:
            cells = dict(zip(found, self.documents.cells(file), strict=True))
            found = self._notebooks.setdefault(file.path, HalfTypedCells(self._client)).to_show(cells, found, all_parse)
        version = self.documents.version
        self._publish(file.path, {uri: types.PublishDiagnosticsParams(uri, found[uri], version(uri)) for uri in found})

    def _publish(self, path: Path, messages: dict[str, types.PublishDiagnosticsParams]) -> None:
        before = self._published.get(path, {})
        cleared = [types.PublishDiagnosticsParams(uri, []) for uri in before if uri not in messages]
        for message in [*cleared, *(new for uri, new in messages.items() if new != before.get(uri))]:
            self._client.publish(message)
        self._published[path] = messages

    async def _index(self, root: Path) -> None:
        learned = False

        def steps() -> Iterator[None]:
            nonlocal learned
            start, wait = time.monotonic(), _SECONDS_TO_FIRST_NEWS
            for _ in self.session.index_steps(root):
                learned = True
                if time.monotonic() > start + wait:  # ever more rarely, so that indexing gets most of the time
                    wait = 2 * (time.monotonic() - start)
                    self._recheck()
                yield

        with self.activity.doing("indexing"), self.telling_of_failure(root):
            await in_slices(steps(), after=self.urgent)
        del self._indexing[root]
        if learned:
            self._recheck()


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


def _draft(make: Callable[[Path], list[Finding] | None], path: Path) -> list[Finding] | None:
    try:
        return make(path)
    except Exception:  # it is only a stop-gap, and must not cost the full check
        logger.exception("could not draft the warnings of %s", path)
        return None
