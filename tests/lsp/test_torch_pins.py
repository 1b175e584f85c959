import pytest
from lsprotocol import types

from lsp.helpers import ATTENTION, HALVED, editor_in, warned

pytestmark = pytest.mark.asyncio


async def offers(editor, uri):
    """Whether SDPA is among the quick fixes, and the text of the hover."""
    [warning] = await editor.diagnostics(uri, until=warned)
    at = types.HoverParams(types.TextDocumentIdentifier(uri), warning.range.start)
    hover = (await editor.client.text_document_hover_async(at)).contents.value
    return any("scaled_dot" in action.title for action in await editor.actions(uri, warning.range)), hover


async def test_a_changed_pin_changes_the_fixes_and_the_hover_says_why(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path) as editor:
        editor.open(uri, ATTENTION + HALVED)
        is_offered, hover = await offers(editor, uri)
        assert is_offered
        assert "not offered" not in hover
        (tmp_path / "requirements.txt").write_text("torch==1.11.0\n")
        is_offered, hover = await offers(editor, uri)
        assert not is_offered
        assert "not offered, because it needs torch 2.0, and the project pins or has installed 1.11" in hover


async def test_the_fixes_are_for_the_torch_of_the_selected_interpreter(tmp_path):
    (tmp_path / "envs/old/lib/python3.8/site-packages/torch-1.12.1+cu116.dist-info").mkdir(parents=True)
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path, trainingPython=str(tmp_path / "envs/old/bin/python")) as editor:
        editor.open(uri, ATTENTION + HALVED)
        is_offered, hover = await offers(editor, uri)
        assert not is_offered
        assert "pins or has installed 1.12" in hover
