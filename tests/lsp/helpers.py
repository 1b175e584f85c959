"""An editor in miniature: pygls's own client, talking to the real server over stdio."""

import asyncio
import contextlib
import re
import sys

from lsprotocol import types
from pygls.lsp.client import LanguageClient

ATTENTION = """\
import torch
import torch.nn.functional as F


def attend(q, k, v):
    scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
    return F.softmax(scores, dim=-1) @ v
"""
HALVED = "\n\nx = torch.randn(1, 2, 4, 8).half()\nattend(x, x, x)\n"

CAPABILITIES = types.ClientCapabilities(
    workspace=types.WorkspaceClientCapabilities(
        apply_edit=True,
        workspace_edit=types.WorkspaceEditClientCapabilities(document_changes=True),
        did_change_watched_files=types.DidChangeWatchedFilesClientCapabilities(dynamic_registration=True),
    ),
    notebook_document=types.NotebookDocumentClientCapabilities(types.NotebookDocumentSyncClientCapabilities()),
)


class Editor:
    def __init__(self):
        self.client = LanguageClient("tests", "1")
        # lsprotocol takes any action that has a command for a bare Command.
        converter = self.client.protocol._converter
        converter.register_structure_hook(
            types.Command | types.CodeAction, lambda raw, _: converter.structure(raw, types.CodeAction)
        )
        self.published = {}
        self.messages = []
        self.registrations = []
        self.versions = {}
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda p: self.published.update({p.uri: p}))
        self.client.feature(types.WINDOW_SHOW_MESSAGE)(lambda p: self.messages.append(p.message))
        self.activities = []
        self.client.feature("firstfault/activity")(lambda params: self.activities.append(params.words))
        self.client.feature(types.CLIENT_REGISTER_CAPABILITY)(lambda p: self.registrations.extend(p.registrations))

    def open(self, uri, text):
        self.versions[uri] = 1
        item = types.TextDocumentItem(uri, "python", 1, text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def edit(self, uri, text, at=None):
        self.versions[uri] += 1
        change = (
            types.TextDocumentContentChangePartial(at, text)
            if at
            else types.TextDocumentContentChangeWholeDocument(text)
        )
        document = types.VersionedTextDocumentIdentifier(version=self.versions[uri], uri=uri)
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    async def diagnostics(self, uri, until=lambda found: True):
        """The diagnostics of the document's current version, once they satisfy `until`."""
        for _ in range(3000):
            message = self.published.get(uri)
            if message and message.version == self.versions.get(uri) and until(message.diagnostics):
                return list(message.diagnostics)
            await asyncio.sleep(0.02)
        raise AssertionError(f"the last diagnostics were {self.published.get(uri)}")

    def write(self, file, text):
        """Writes the file, or with None deletes it, and tells the server as a watcher would."""
        file.unlink() if text is None else file.write_text(text)
        change = types.FileEvent(file.as_uri(), types.FileChangeType.Changed)
        self.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([change]))

    async def actions(self, uri, at, only=None):
        context = types.CodeActionContext([], only=only)
        params = types.CodeActionParams(types.TextDocumentIdentifier(uri), at, context)
        return list(await self.client.text_document_code_action_async(params))


@contextlib.asynccontextmanager
async def editor_in(
    folder, command=(sys.executable, "-m", "firstfault", "server"), capabilities=CAPABILITIES, roots=(), **options
):
    editor = Editor()
    await editor.client.start_io(*command)
    folders = [types.WorkspaceFolder(root.as_uri(), root.name) for root in roots or [folder]]
    await editor.client.initialize_async(
        types.InitializeParams(capabilities, workspace_folders=folders, initialization_options=options)
    )
    editor.client.initialized(types.InitializedParams())
    try:
        yield editor
    finally:
        await editor.client.shutdown_async(None)
        editor.client.exit(None)
        await editor.client.stop()


def span(line, start, end_line=None, end=None):
    last = types.Position(line if end_line is None else end_line, start if end is None else end)
    return types.Range(types.Position(line, start), last)


def applied(text, action):
    """The text after the action's edits, with columns counted in UTF-16 units as the protocol says."""
    lines = [line.encode("utf-16-le") for line in re.split(r"(?<=\n)", text)]

    def offset(position):
        return sum(map(len, lines[: position.line])) + 2 * position.character

    data = b"".join(lines)
    [change] = action.edit.document_changes
    for edit in reversed(change.edits):
        data = data[: offset(edit.range.start)] + edit.new_text.encode("utf-16-le") + data[offset(edit.range.end) :]
    return data.decode("utf-16-le")


def warned(diagnostics):
    return [item.code for item in diagnostics if item.severity == types.DiagnosticSeverity.Warning]
