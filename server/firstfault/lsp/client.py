"""What the handlers may ask of the editor."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from firstfault.lsp.background import Work, with_progress
from firstfault.lsp.positions import Positions

_Result = TypeVar("_Result")


class Client:
    def __init__(self, connection: LanguageServer, trusted: bool, is_own_extension: bool) -> None:
        self.trusted = trusted  # whether the user trusts the workspace
        self.is_own_extension = is_own_extension
        self._connection = connection

    def positions(self, text: str) -> Positions:
        """Returns a converter between places in the text and the client's positions."""
        return Positions(text, self._connection.workspace.position_codec)

    def publish(self, diagnostics: types.PublishDiagnosticsParams) -> None:
        self._connection.text_document_publish_diagnostics(diagnostics)

    def history_changed(self, record_id: str | None, is_deleted: bool = False) -> None:
        """Tells the extension to show a record anew, or with None all of them."""
        self._connection.protocol.notify("firstfault/historyChanged", {"id": record_id, "isDeleted": is_deleted})

    def notice(self, message: str, is_bad: bool, record_id: str | None = None) -> None:
        """Has the extension show a notification, which leads to the record's report."""
        notice = {"message": message, "level": "warning" if is_bad else "info"}
        self._connection.protocol.notify("firstfault/noticed", {"id": record_id, **notice} if record_id else notice)

    def tell_extension(self, name: str, params: dict[str, object]) -> None:
        """Sends a notification that only our own extension knows."""
        if self.is_own_extension:
            self._connection.protocol.notify(f"firstfault/{name}", params)

    def warn(self, message: str) -> None:
        self._connection.window_show_message(types.ShowMessageParams(types.MessageType.Warning, _unlinked(message)))

    def warn_with_log(self, message: str) -> None:
        """Shows a warning, in our own extension with a button that opens the server's log."""
        if self.is_own_extension:
            self.tell_extension("seeLog", {"message": message})
        else:
            self.warn(message)

    async def warn_of_line(self, message: str, file: Path, line: int) -> None:
        """Shows a warning, with a button that opens the line if the client can do so."""
        window = self._connection.client_capabilities.window
        if not (window and window.show_message and window.show_document and window.show_document.support):
            self.warn(message)
            return
        button = types.MessageActionItem(f"Open {file.name}")
        question = types.ShowMessageRequestParams(types.MessageType.Warning, _unlinked(message), [button])
        if await self._connection.window_show_message_request_async(question):
            at = types.Position(line - 1, 0)
            place = types.ShowDocumentParams(file.as_uri(), take_focus=True, selection=types.Range(at, at))
            await self._connection.window_show_document_async(place)

    async def show_file(self, file: Path, otherwise: str) -> None:
        """Opens the file. A client that cannot do so shows the message `otherwise`."""
        window = self._connection.client_capabilities.window
        if window and window.show_document and window.show_document.support:
            await self._connection.window_show_document_async(types.ShowDocumentParams(file.as_uri(), take_focus=True))
        else:
            self._connection.window_show_message(types.ShowMessageParams(types.MessageType.Info, otherwise))

    async def with_progress(self, title: str, run: Callable[[Work], _Result]) -> _Result:
        """Returns the result of `run`, which runs in a thread. Raises Cancelled if the user cancels the progress."""
        return await with_progress(self._connection, title, run)


def _unlinked(message: str) -> str:
    """VS Code turns `[label](command:…)` in a message into a link, and the text may come from a file."""
    return message.replace("](", "] (")
