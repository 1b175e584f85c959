"""Tells of wrong settings: once in a message that opens the file, and on their lines for as long as they last."""

import asyncio
from pathlib import Path

from lsprotocol import types

from firstfault.lsp.checking import SOURCE
from firstfault.lsp.client import Client
from firstfault_engine.errors import SettingsError


class WrongSettings:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._shown: dict[Path, list[SettingsError]] = {}  # by project
        self._messages: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()

    @property
    def projects(self) -> list[Path]:
        """Those that have a wrong setting."""
        return list(self._shown)

    def report(self, project: Path, errors: list[SettingsError]) -> None:
        """Takes all of a project's errors, each time that its settings are read. Any thread may call it."""
        self._loop.call_soon_threadsafe(self._show, project, errors)

    def _show(self, project: Path, errors: list[SettingsError]) -> None:
        before = self._shown.pop(project, [])
        if errors:
            self._shown[project] = errors
        if errors or before:
            uri = (errors or before)[0].path.as_uri()
            self._client.publish(types.PublishDiagnosticsParams(uri, list(map(_diagnostic, errors))))
        if new := next((error for error in errors if all(error.cause != old.cause for old in before)), None):
            message = f"{sentence(new.cause)} firstfault passes over it, in {project.name}/{new.path.name}:{new.line}."
            task = asyncio.create_task(self._client.warn_of_line(message, new.path, new.line))
            self._messages.add(task)
            task.add_done_callback(self._messages.discard)


def sentence(cause: str) -> str:
    return f"{cause[0].upper()}{cause[1:]}{'' if cause.endswith('?') else '.'}"


def _diagnostic(error: SettingsError) -> types.Diagnostic:
    line = types.Range(types.Position(error.line - 1, 0), types.Position(error.line, 0))
    return types.Diagnostic(line, sentence(error.cause), types.DiagnosticSeverity.Error, source=SOURCE)
