"""The extension in miniature: the `firstfault/*` requests, over stdio, to the real server."""

import asyncio
import contextlib
import itertools
import json
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

from lsprotocol import types

from lsp.helpers import Editor

CAPABILITIES = types.ClientCapabilities(
    workspace=types.WorkspaceClientCapabilities(
        workspace_edit=types.WorkspaceEditClientCapabilities(document_changes=True)
    ),
    window=types.WindowClientCapabilities(
        work_done_progress=True, show_document=types.ShowDocumentClientCapabilities(support=True)
    ),
)


class Extension(Editor):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.noticed, self.progress, self.shown = [], [], []
        self._history_changed = asyncio.Event()
        self._ids = itertools.count(1)
        feature = self.client.feature
        feature("firstfault/noticed")(lambda params: self.noticed.append(params))
        feature("firstfault/historyChanged")(lambda params: self._history_changed.set())
        feature(types.WINDOW_WORK_DONE_PROGRESS_CREATE)(lambda params: None)
        feature(types.PROGRESS)(lambda params: self.progress.append(params))
        feature(types.WINDOW_SHOW_DOCUMENT)(lambda p: self.shown.append(p.uri) or types.ShowDocumentResult(True))

    async def ask(self, request, /, **params):
        plain = json.loads(json.dumps(params, default=str))
        answer = await self.client.protocol.send_request_async(f"firstfault/{request}", plain)
        return [SimpleNamespace(**item) for item in answer] if isinstance(answer, list) else answer

    async def execute(self, command, *arguments):
        return await self.client.workspace_execute_command_async(types.ExecuteCommandParams(command, list(arguments)))

    async def page(self, diagnosis):
        return await self.ask("page", kind="report", id=diagnosis.id, nonce="n")

    async def finished_page(self, diagnosis):
        """The page once it no longer says that it is looking for suspects."""
        while True:
            self._history_changed.clear()
            if "Still looking" not in (page := await self.page(diagnosis)).html:
                return page
            await asyncio.wait_for(self._history_changed.wait(), 60)

    async def news_after(self, change):
        """Waits until the server says, unasked, that this change has altered a report."""
        self._history_changed.clear()
        change()
        await asyncio.wait_for(self._history_changed.wait(), 60)

    async def buttons(self, diagnosis, action):
        """What the page's script would post for each of the buttons with this action."""
        parser = _Buttons()
        parser.feed((await self.page(diagnosis)).html)
        return [click for click in parser.clicks if click["action"] == action]

    async def click(self, diagnosis, click, shell="/bin/bash"):
        return await self.ask("act", id=diagnosis.id, click=click, shell=shell)

    def start(self, command_line, terminal=1):
        """A function that sends the command's next output."""
        command = {"id": next(self._ids), "terminal": terminal, "commandLine": command_line, "cwd": self.folder}
        return lambda text, **more: self.ask("commandOutput", **command, text=text.replace("\n", "\r\n"), **more)

    async def run(self, command_line, output, exit_code, terminal=1):
        await self.start(command_line, terminal)("\x1b]633;C\x07" + output, ended=True, exitCode=exit_code)


class _Buttons(HTMLParser):
    def __init__(self):
        super().__init__()
        self.clicks = []

    def handle_starttag(self, tag, attrs):
        data = {name.removeprefix("data-"): value for name, value in attrs if name.startswith("data-")}
        if "action" in data:
            self.clicks.append({**data, "line": int(data.get("line", 0)) or None})


@contextlib.asynccontextmanager
async def extension_in(
    folder, storage=None, command=(sys.executable, "-m", "firstfault", "server"), roots=(), **options
):
    extension = Extension(folder)
    client = extension.client
    await client.start_io(*command, cwd=folder)
    folders = [types.WorkspaceFolder(root.as_uri(), root.name) for root in roots or [folder]]
    await client.initialize_async(
        types.InitializeParams(CAPABILITIES, workspace_folders=folders, initialization_options=options)
    )
    client.initialized(types.InitializedParams())
    try:
        if storage:
            await extension.ask("openStorage", path=storage)
        yield extension
    finally:
        await client.shutdown_async(None)
        client.exit(None)
        await client.stop()


async def until(holds):
    for _ in range(3000):
        if found := holds():
            return found
        await asyncio.sleep(0.02)
    raise AssertionError("it never happened")
