"""Builds the language server's handlers, and routes each message to one."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.capabilities import get_capability
from pygls.exceptions import FeatureNotificationError
from pygls.lsp.server import LanguageServer

from firstfault import __version__
from firstfault.api.session import WATCHED_SUFFIXES, EditorSettings, Session
from firstfault.lsp.actions import KINDS, Actions
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.applying import Applying
from firstfault.lsp.diagnosis.requests import register_diagnosis
from firstfault.lsp.documents import NOTEBOOKS, Documents, path_of
from firstfault.lsp.hover import hover
from firstfault.lsp.lint_failures import LintFailures
from firstfault.lsp.options import editor_settings
from firstfault.lsp.positions import patch_pygls_changes
from firstfault.lsp.project_warnings import ProjectWarnings
from firstfault.lsp.protocol import Protocol
from firstfault.lsp.wrong_settings import WrongSettings, sentence

_WATCHED = [f"**/*.{{{','.join(suffix[1:] for suffix in WATCHED_SUFFIXES)}}}", "**/.gitignore"]
_CAME_OR_WENT = types.WatchKind.Create | types.WatchKind.Delete

logger = logging.getLogger(__name__)


def serve() -> None:
    logging.basicConfig(level=logging.WARNING)  # to standard error, which clients show as the server's log
    logging.getLogger("pygls").setLevel(logging.ERROR)  # it warns of every cancellation that comes too late
    patch_pygls_changes()
    server = Server()
    _register_lifecycle(server)
    _register_documents(server)
    _register_features(server)
    server.start_io()
    sys.exit(server.protocol.exit_status)


class Server(LanguageServer):
    protocol: Protocol
    client: Client
    checker: Checker
    actions: Actions
    applying: Applying
    project_warnings: ProjectWarnings
    _wrong_settings: WrongSettings
    _failures: LintFailures

    def __init__(self) -> None:
        super().__init__("firstfault", __version__, notebook_document_sync=NOTEBOOKS, protocol_cls=Protocol)
        self._settings: dict[Path | None, EditorSettings] = {}
        self._unsaid: list[tuple[str, Path | None]] = []

    def set_up(self, params: types.InitializeParams) -> None:
        """Builds the handlers. pygls works out the server's capabilities only afterwards."""
        options = params.initialization_options if isinstance(params.initialization_options, dict) else {}
        self.client = Client(self, options.get("trusted", True) is True, options.get("clientCommands") is True)
        self._settings = editor_settings(options, lambda cause, folder: self._unsaid.append((cause, folder)))
        self._wrong_settings = WrongSettings(self.client)
        self._failures = LintFailures(self.client)
        if self.workspace.root_uri and not self.workspace.folders:
            self.workspace.add_folder(types.WorkspaceFolder(self.workspace.root_uri, "root"))
        session = self._new_session()
        documents = Documents(self.workspace, next(iter(session.folders), Path.cwd()))
        self.checker = Checker(self.client, documents, session, self._failures.report)
        self.project_warnings = ProjectWarnings(self.checker)
        edits = params.capabilities.workspace and params.capabilities.workspace.workspace_edit
        run_commands = self.client.trusted and self.client.is_own_extension
        self.actions = Actions(self.client, self.checker, bool(edits and edits.document_changes), run_commands)
        self.applying = register_diagnosis(self, self.client, self.checker, self.actions)

    def begin(self) -> None:
        """Does what has to wait for `initialized`: until then, a client drops notifications that are not LSP's own."""
        while self._unsaid:
            self._complain(*self._unsaid.pop(0))
        self.project_warnings.ask(None)

    def configure(self, options: dict[str, object]) -> None:
        before, self._settings = self._settings, editor_settings(options, self._complain)
        if self._settings == before:
            return
        self.start_over()
        if _checked_whole(self._settings) != _checked_whole(before):
            self.project_warnings.ask(None)

    def start_over(self, edited: Sequence[Path] = ()) -> None:
        """Reads all settings anew, and at once those that were wrong or have been `edited`."""
        session = self._new_session()
        self.checker.start_over(session)
        edited_projects = [
            file.parent for file in edited if file.name == "pyproject.toml" and not session.is_excluded(file)
        ]
        for project in self._wrong_settings.projects:
            if session.root_of(project) == project:
                edited_projects.append(project)
            else:
                self._wrong_settings.report(project, [])
        for project in edited_projects:
            session.linter_for(project)

    def report_server_error(self, error: Exception, source: object) -> None:
        """Logs the error with no pop-up, which would also appear when VS Code's close overtakes its last change."""
        if source is FeatureNotificationError:  # the only kind that pygls does not log itself
            logger.warning("A notification could not be handled: %s", error)

    def _new_session(self) -> Session:
        folders = [path for folder in self.workspace.folders.values() if (path := path_of(folder.uri))]
        return Session(folders, self.client.trusted, self._settings, self._wrong_settings.report, self._failures.report)

    def _complain(self, cause: str, folder: Path | None) -> None:
        """Tells of a wrong rule in the editor's settings. Only the extension knows which file that is in."""
        if self.client.is_own_extension:
            self.client.tell_extension("wrongRule", {"cause": sentence(cause), "folder": folder and folder.as_uri()})
        else:
            self.client.warn(f"{sentence(cause)} It is under `ignore` in the editor's settings for firstfault.")


def _checked_whole(settings: dict[Path | None, EditorSettings]) -> set[Path | None]:
    return {folder for folder, each in settings.items() if each.checks_whole_project}


def _register_lifecycle(server: Server) -> None:
    @server.feature(types.INITIALIZE)
    def initialize(params: types.InitializeParams) -> None:
        server.set_up(params)

    @server.feature(types.INITIALIZED)
    def initialized(_: types.InitializedParams) -> None:
        server.begin()
        workspace = server.client_capabilities.workspace
        if workspace and workspace.did_change_watched_files and workspace.did_change_watched_files.dynamic_registration:
            watchers = [types.FileSystemWatcher(pattern) for pattern in _WATCHED]
            # A folder that is moved or deleted is reported alone, without its files.
            watchers.append(types.FileSystemWatcher("**/*", _CAME_OR_WENT))
            options = types.DidChangeWatchedFilesRegistrationOptions(watchers)
            watch = types.Registration("firstfault-files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
            server.client_register_capability(types.RegistrationParams([watch]))

    @server.feature(types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS)
    def folders_changed(_: types.DidChangeWorkspaceFoldersParams) -> None:
        server.start_over()

    @server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
    def settings_changed(params: types.DidChangeConfigurationParams) -> None:
        if isinstance(params.settings, dict) and isinstance(options := params.settings.get("firstfault"), dict):
            server.configure(options)

    @server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
    def files_changed(params: types.DidChangeWatchedFilesParams) -> None:
        paths = [path for change in params.changes if (path := path_of(change.uri)) and _bears_on_lint(path)]
        for path in paths:
            server.applying.file_changed(path)
        if any(path.suffix == ".toml" for path in paths):  # settings, or the project's own catalogue
            server.start_over(paths)
        elif paths:
            server.checker.changed_on_disk(paths)


def _bears_on_lint(path: Path) -> bool:
    """Whether a change there could change a finding. A name without a suffix may be a folder that has gone."""
    if path.name == "__pycache__" or ".git" in path.parts:
        return False
    return path.suffix in ("", *WATCHED_SUFFIXES) or os.path.isdir(path)


def _register_documents(server: Server) -> None:
    def changed(uri: str) -> None:
        if file := server.checker.documents.find(uri)[0]:
            server.checker.changed(file)
            server.applying.file_changed(file.path)

    def saved(uri: str) -> None:
        if path := path_of(uri):
            server.applying.file_changed(path)

    def closed(uri: str) -> None:
        if file := server.checker.documents.find(uri)[0]:
            server.checker.closed(file)
            server.applying.file_changed(file.path)

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def did_open(params: types.DidOpenTextDocumentParams) -> None:
        server.checker.changed(server.checker.documents.open(params.text_document.uri, is_notebook=False))

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def did_change(params: types.DidChangeTextDocumentParams) -> None:
        changed(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def did_save(params: types.DidSaveTextDocumentParams) -> None:
        saved(params.text_document.uri)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def did_close(params: types.DidCloseTextDocumentParams) -> None:
        closed(params.text_document.uri)

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_OPEN)
    def did_open_notebook(params: types.DidOpenNotebookDocumentParams) -> None:
        server.checker.changed(server.checker.documents.open(params.notebook_document.uri, is_notebook=True))

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_CHANGE)
    def did_change_notebook(params: types.DidChangeNotebookDocumentParams) -> None:
        changed(params.notebook_document.uri)

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_SAVE)
    def did_save_notebook(params: types.DidSaveNotebookDocumentParams) -> None:
        saved(params.notebook_document.uri)

    @server.feature(types.NOTEBOOK_DOCUMENT_DID_CLOSE)
    def did_close_notebook(params: types.DidCloseNotebookDocumentParams) -> None:
        closed(params.notebook_document.uri)


def _register_features(server: Server) -> None:
    @server.command("firstfault.listProjectWarnings")
    async def list_project_warnings(_: LanguageServer, *__: object) -> dict[str, int]:
        return await server.project_warnings.check()

    @server.feature("firstfault/checkProject")
    async def check_project(_: Any) -> dict[str, int]:
        return await server.project_warnings.check()

    @server.feature("firstfault/checkOpenFiles")
    def check_open_files(_: Any) -> None:
        server.project_warnings.ask(False)

    @server.feature("firstfault/fixesOnSave")
    def fixes_on_save(params: types.TextDocumentIdentifier) -> list[dict[str, object]]:
        return [document.model_dump() for document in server.actions.notebook_fixes(params.uri)]

    @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions(code_action_kinds=KINDS))
    def code_action(params: types.CodeActionParams) -> list[types.CodeAction]:
        return server.actions.offer(params)

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hover_text(params: types.HoverParams) -> types.Hover | None:
        formats = get_capability(server.client_capabilities, "text_document.hover.content_format")
        as_markdown = not formats or types.MarkupKind.Markdown in formats
        # VS Code's hover already links a diagnostic's related places.
        return hover(server.checker, params, with_trail=not server.client.is_own_extension, as_markdown=as_markdown)
