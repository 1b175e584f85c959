"""Keeps the warnings of the closed files current, in the time that the open ones leave."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from firstfault.api.session import Session
from firstfault.lsp.activity import Task
from firstfault.lsp.checking import QUIET_SECONDS, Checker, in_slices
from firstfault_engine.model.findings import Finding


class ProjectWarnings:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._is_asked: bool | None = None  # by a command, which counts before the settings
        self._session: Session | None = None
        self._task: asyncio.Task[None] | None = None
        self._files: list[Path] = []
        self._is_stale = self._needs_walk = False
        checker.on_change = self.changed

    async def check(self) -> dict[str, int]:
        """Lists the warnings of all files from now on. Returns their numbers, once they have been published."""
        self.ask(True)
        await self._checker.wait_until_published()
        while self._task and not self._task.done():
            await asyncio.wait([self._task])
        await self._checker.wait_until_published()
        return {"files": len(self._files), "warnings": sum(map(self._checker.warning_count, self._files))}

    def ask(self, is_wanted: bool | None) -> None:
        """Turns the list on or off, or with None leaves that to the settings."""
        self._is_asked, self._session = is_wanted, None
        self.changed(on_disk=True)

    def changed(self, on_disk: bool) -> None:
        self._is_stale = True
        self._needs_walk |= on_disk
        if self._task and self._session is not self._checker.session:
            self._task.cancel()
            self._task = None
        self._session = self._checker.session
        if (self._task is None or self._task.done()) and (self._files or self._folders()):
            self._task = asyncio.create_task(self._keep_current())

    def _folders(self) -> list[Path]:
        session = self._checker.session
        if self._is_asked is not None:
            return session.folders if self._is_asked else []
        return [folder for folder in session.folders if session.settings_for(folder).checks_whole_project]

    async def _keep_current(self) -> None:
        while self._is_stale:
            await asyncio.sleep(QUIET_SECONDS)
            if urgent := self._checker.urgent():
                await asyncio.wait([urgent])
                continue
            self._is_stale = False
            if self._needs_walk:
                self._needs_walk = False
                await in_slices(self._walk(), self._checker.urgent)
            # Without all of the index, a warning could come only to go again.
            for root in {self._checker.session.root_of(folder) for folder in {file.parent for file in self._files}}:
                if root:
                    await asyncio.wait([self._checker.index(root)])
            with self._checker.activity.doing("checking the project") as task:
                await in_slices(self._check_all(task), self._checker.urgent)

    def _walk(self) -> Iterator[None]:
        session, folders = self._checker.session, self._folders()
        found: dict[Path, None] = {}
        for folder in folders:
            inner = [other for other in session.folders if other not in folders and other.is_relative_to(folder)]
            for files in session.walk(folder):
                found |= dict.fromkeys(file for file in files if not any(map(file.is_relative_to, inner)))
                yield
        if found.keys() != set(self._files):
            session.forget_saved_findings()
        for gone in set(self._files) - found.keys():
            self._checker.show_closed(gone, [])
        self._files = list(found)

    def _check_all(self, task: Task) -> Iterator[None]:
        for done, file in enumerate(self._files):
            task.words = f"checking the project, {100 * done // len(self._files)}%"
            findings: list[Finding] | None = None
            with self._checker.telling_of_failure(file):
                if file not in self._checker.documents.files:
                    findings = yield from self._checker.synced().saved_file_steps(file)
                if findings is not None:  # or else the change that came in between brings another round
                    self._checker.show_closed(file, [each for each in findings if each.severity == "warning"])
            yield
