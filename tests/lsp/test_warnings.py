import contextlib

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcRequestCancelled

from lsp.helpers import ATTENTION, HALVED, applied, editor_in, span, warned

pytestmark = pytest.mark.asyncio
TRAIN = "import torch\nfrom model import attend\n" + HALVED


async def test_unsaved_text_is_checked_as_it_is_typed(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path) as editor:
        editor.open(uri, ATTENTION)
        [hint] = await editor.diagnostics(uri)
        assert (hint.code, hint.severity) == ("attention-overflow", types.DiagnosticSeverity.Hint)

        editor.edit(uri, HALVED, at=span(7, 0))
        [warning] = await editor.diagnostics(uri)
        assert warned([warning]) == ["attention-overflow"]
        assert warning.related_information[0].location == types.Location(uri, span(9, 0))

        editor.client.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri)))
        del editor.versions[uri]
        assert await editor.diagnostics(uri) == []


async def test_half_typed_safe_code_never_warns(tmp_path):
    text = ATTENTION + HALVED.replace("half", "bfloat16")
    async with editor_in(tmp_path) as editor:
        editor.open("untitled:Untitled-1", "")
        for length in range(0, len(text) + 1, 3):
            editor.edit("untitled:Untitled-1", text[:length])
            assert warned(await editor.diagnostics("untitled:Untitled-1")) == []
        editor.edit("untitled:Untitled-1", ATTENTION + HALVED)
        assert warned(await editor.diagnostics("untitled:Untitled-1")) == ["attention-overflow"]


async def test_editing_the_cast_updates_another_file(tmp_path):
    model, train = tmp_path / "model.py", tmp_path / "train.py"
    model.write_text(ATTENTION)
    train.write_text(TRAIN)
    async with editor_in(tmp_path) as editor:
        editor.open(model.as_uri(), ATTENTION)
        [warning] = await editor.diagnostics(model.as_uri(), until=warned)

        at = types.HoverParams(types.TextDocumentIdentifier(model.as_uri()), warning.range.start)
        hover = await editor.client.text_document_hover_async(at)
        assert f"[train.py:5](<{train.as_uri()}#L5>)" in hover.contents.value

        editor.open(train.as_uri(), TRAIN)
        editor.edit(train.as_uri(), TRAIN.replace("half", "bfloat16"))
        assert await editor.diagnostics(model.as_uri(), until=lambda found: not found) == []


async def test_changes_on_disk_and_in_settings_are_picked_up(tmp_path):
    model = tmp_path / "model.py"
    model.write_text(ATTENTION)

    def write(name, text):
        (tmp_path / name).write_text(text)
        change = types.FileEvent((tmp_path / name).as_uri(), types.FileChangeType.Created)
        editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([change]))

    async with editor_in(tmp_path) as editor:
        editor.open(model.as_uri(), ATTENTION)
        assert warned(await editor.diagnostics(model.as_uri())) == []
        assert [item.method for item in editor.registrations] == [types.WORKSPACE_DID_CHANGE_WATCHED_FILES]
        write("train.py", TRAIN)
        await editor.diagnostics(model.as_uri(), until=warned)
        write("pyproject.toml", '[tool.firstfault]\nignore = ["attention-overflow"]\n')
        await editor.diagnostics(model.as_uri(), until=lambda found: not found)
        write("pyproject.toml", "[tool.firstfault]\nignore = 3\n")
        await editor.diagnostics(model.as_uri(), until=warned)
        [message] = editor.messages
        assert message.startswith("The setting ignore must be a list of rules")


async def test_an_untrusted_workspace_gives_no_settings_and_runs_nothing(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.firstfault]\nignore = ["attention-overflow"]\n')
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path, trusted=False, clientCommands=True) as editor:
        editor.open(uri, ATTENTION + HALVED)
        [warning] = await editor.diagnostics(uri)
        actions = await editor.actions(uri, warning.range)
        assert actions
        assert [action for action in actions if action.command] == []


async def test_a_notebook_is_checked_and_fixed_cell_by_cell(tmp_path):
    notebook = (tmp_path / "run.ipynb").as_uri()
    cells = {"markdown": "# Notes", "python": ATTENTION}
    items = [
        types.TextDocumentItem(f"vscode-notebook-cell:{tmp_path}/run.ipynb#{number}", language, 1, text)
        for number, (language, text) in enumerate([*cells.items(), ("python", "%time pass\n" + HALVED)])
    ]
    kinds = {"markdown": types.NotebookCellKind.Markup, "python": types.NotebookCellKind.Code}
    document = types.NotebookDocument(
        notebook, "jupyter-notebook", 1, [types.NotebookCell(kinds[item.language_id], item.uri) for item in items]
    )
    async with editor_in(tmp_path) as editor:
        editor.versions = {item.uri: 1 for item in items}
        editor.client.notebook_document_did_open(types.DidOpenNotebookDocumentParams(document, items))
        [warning] = await editor.diagnostics(items[1].uri, until=warned)
        assert warning.range.start.line == 5
        assert warning.related_information[0].location.uri == items[2].uri

        sdpa, *_ = await editor.actions(items[1].uri, warning.range)
        assert sdpa.edit.document_changes[0].text_document.uri == items[1].uri
        assert "F.scaled_dot_product_attention(" in applied(ATTENTION, sdpa)

        removal = types.NotebookDocumentCellChangeStructure(
            types.NotebookCellArrayChange(start=2, delete_count=1),
            did_close=[types.TextDocumentIdentifier(items[2].uri)],
        )
        change = types.NotebookDocumentChangeEvent(cells=types.NotebookDocumentCellChanges(structure=removal))
        editor.client.notebook_document_did_change(
            types.DidChangeNotebookDocumentParams(types.VersionedNotebookDocumentIdentifier(2, notebook), change)
        )
        await editor.diagnostics(items[1].uri, until=lambda found: not warned(found))


async def test_ten_thousand_edits_with_cancellations_leave_the_server_right(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path) as editor:
        editor.open(uri, "# \n" + ATTENTION + HALVED)
        request = types.CodeActionParams(types.TextDocumentIdentifier(uri), span(6, 4), types.CodeActionContext([]))
        for number in range(10_000):
            editor.edit(uri, f"# {number}\n", at=span(0, 0, 1, 0))
            if number % 50 == 0:
                answer = editor.client.protocol.send_request_async(
                    types.TEXT_DOCUMENT_CODE_ACTION, request, str(number)
                )
                editor.client.cancel_request(types.CancelParams(str(number)))
                with contextlib.suppress(JsonRpcRequestCancelled):
                    await answer
        assert warned(await editor.diagnostics(uri)) == ["attention-overflow"]


async def test_a_change_that_arrives_after_the_close_shows_no_error(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path) as editor:
        editor.open(uri, ATTENTION)
        editor.client.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri)))
        editor.edit(uri, "")
        editor.open(uri, ATTENTION + HALVED)
        await editor.diagnostics(uri, until=warned)
        assert editor.messages == []
