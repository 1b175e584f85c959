"""A notebook's warnings while it is typed, and its fixes when it is saved."""

import pytest
from lsprotocol import types

from lsp.helpers import ATTENTION, HALVED, editor_in, warned

pytestmark = pytest.mark.asyncio
IMPORTS, FUNCTION = ATTENTION.split("\n\n\n")


class Notebook:
    def __init__(self, editor, path, *cells):
        self.editor, self.uri = editor, path.as_uri()
        self.cells = [f"vscode-notebook-cell:{path}#{number}" for number in range(len(cells))]
        editor.versions |= dict.fromkeys(self.cells, 1)
        items = [types.TextDocumentItem(uri, "python", 1, text) for uri, text in zip(self.cells, cells, strict=True)]
        listed = [types.NotebookCell(types.NotebookCellKind.Code, uri) for uri in self.cells]
        document = types.NotebookDocument(self.uri, "jupyter-notebook", 1, listed)
        editor.client.notebook_document_did_open(types.DidOpenNotebookDocumentParams(document, items))

    async def type(self, index, text):
        """Returns the lines of each cell's warnings after the edit."""
        uri = self.cells[index]
        self.editor.versions[uri] += 1
        cell = types.VersionedTextDocumentIdentifier(version=self.editor.versions[uri], uri=uri)
        content = types.NotebookDocumentCellContentChanges(cell, [types.TextDocumentContentChangeWholeDocument(text)])
        change = types.NotebookDocumentChangeEvent(cells=types.NotebookDocumentCellChanges(text_content=[content]))
        notebook = types.VersionedNotebookDocumentIdentifier(2, self.uri)
        self.editor.client.notebook_document_did_change(types.DidChangeNotebookDocumentParams(notebook, change))
        await self.editor.diagnostics(uri)
        await self.fixes()  # by its answer, the other cells' diagnostics have come too
        shown = [await self.editor.diagnostics(uri) for uri in self.cells]
        return [[item.range.start.line for item in found if warned([item])] for found in shown]

    async def fixes(self):
        return await self.editor.client.protocol.send_request_async("firstfault/fixesOnSave", {"uri": self.uri})


async def test_a_half_typed_cell_keeps_the_warnings_and_a_save_fixes_them(tmp_path):
    async with editor_in(tmp_path) as editor:
        notebook = Notebook(editor, tmp_path / "run.ipynb", IMPORTS, FUNCTION, HALVED, "def left_broken(")
        [warning] = await editor.diagnostics(notebook.cells[1], until=warned)
        assert warning.related_information[0].message.startswith("cell 3: ")
        [fix] = await notebook.fixes()
        assert (fix["uri"], "float" in str(fix["replacements"])) == (notebook.cells[1], True)

        assert await notebook.type(1, "y = (\n" + FUNCTION) == [[], [2], [], []]
        assert await notebook.fixes() == []
        assert await notebook.type(0, IMPORTS + "\nimport os") == [[], [2], [], []]
        assert await notebook.type(1, FUNCTION) == [[], [1], [], []]
        assert await notebook.type(2, HALVED + "print(") == [[], [1], [], []]  # it holds the cast
        assert await notebook.type(2, HALVED.replace("half", "bfloat16")) == [[], [], [], []]
