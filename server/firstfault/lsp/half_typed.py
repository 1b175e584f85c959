"""Keeps a notebook's warnings while one of its cells does not parse."""

import copy

from lsprotocol import types

from firstfault.api.edits import common_ends, is_python
from firstfault.lsp.client import Client

Cells = dict[str, str]  # each cell's code by its URI, which stays the same when cells are added or moved
Diagnostics = dict[str, list[types.Diagnostic]]


class HalfTypedCells:
    """Lint leaves such a cell out. With it would go its own warnings, and all that rest on its imports and casts."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._cells: Cells = {}
        self._shown: Diagnostics = {}
        self._is_being_typed = False

    def to_show(self, cells: Cells, found: Diagnostics, all_parse: bool) -> Diagnostics:
        """Returns what to show in place of what lint has found."""
        broken = set() if all_parse else {uri for uri, code in cells.items() if not is_python(code)}
        if cells != self._cells:
            edited = {uri for uri in {*cells, *self._cells} if cells.get(uri, "") != self._cells.get(uri, "")}
            self._is_being_typed = bool(self._cells) and edited <= broken
        # Once the user has gone on to another cell, only the broken one keeps its old warnings.
        kept = cells.keys() if self._is_being_typed and broken else broken
        self._shown = found | {uri: self._moved(uri, cells[uri]) for uri in kept if uri in self._shown}
        self._cells = cells
        return self._shown

    def _moved(self, uri: str, code: str) -> list[types.Diagnostic]:
        """The cell's diagnostics whose own text is still there, at their new places."""
        old_code = self._cells[uri]
        head, tail = common_ends(old_code, code)
        old, new = self._client.positions(old_code), self._client.positions(code)
        moved = []
        for item in self._shown[uri]:
            start, end = old.offset(item.range.start), old.offset(item.range.end)
            if end <= head or start >= len(old_code) - tail:
                by = 0 if end <= head else len(code) - len(old_code)
                item = copy.copy(item)
                item.range = new.of_offsets(start + by, end + by)
                moved.append(item)
        return moved
