"""The warnings of files that are not open."""

import json
import sys

import pytest
from lsprotocol import types

from editor.client import until
from editor.programs import notebook
from lsp.helpers import ATTENTION, HALVED, editor_in, warned

pytestmark = pytest.mark.asyncio
TRAIN = "import torch\nfrom model import attend\n" + HALVED


def has_none(found):
    return not found


async def test_the_status_bar_is_told_of_indexing_and_of_its_end(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    (tmp_path / "train.py").write_text(TRAIN)
    at_once = "from firstfault.lsp import activity, checking; activity._SECONDS = checking._SLICE_SECONDS = 0.0001"
    command = (sys.executable, "-c", f"{at_once}; from firstfault.__main__ import main; main()", "server")
    async with editor_in(tmp_path, command, clientCommands=True) as editor:
        editor.open(uri, ATTENTION)
        await editor.diagnostics(uri, until=warned)
        await until(lambda: editor.activities[1:])
        assert editor.activities[:2] == ["indexing", None]


async def test_the_command_lists_every_warning_writes_nothing_and_keeps_them_current(tmp_path):
    model, train, study = tmp_path / "model.py", tmp_path / "train.py", tmp_path / "study.ipynb"
    model.write_text(ATTENTION)
    train.write_text(TRAIN)
    study.write_text(json.dumps(notebook(("x = 1", []), (ATTENTION + HALVED, []))))
    for name, text in {"hint.py": ATTENTION, "vendored.py": ATTENTION + HALVED, "broken.py": "def ("}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "pyproject.toml").write_text('[tool.firstfault]\nexclude = ["vendored.py"]\n')
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    async with editor_in(tmp_path) as editor:
        command = types.ExecuteCommandParams("firstfault.listProjectWarnings")
        assert await editor.client.workspace_execute_command_async(command) == {"files": 5, "warnings": 2}
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
        assert set(editor.published) == {model.as_uri(), study.as_uri()}
        [warning] = await editor.diagnostics(model.as_uri())
        assert (warning.code, warning.range.start.line) == ("attention-overflow", 5)
        [warning] = await editor.diagnostics(study.as_uri())
        assert warning.message.startswith("Cell 2, line 6: ")

        # What is typed in one file decides the warning of a closed one, until it is closed unsaved.
        editor.open(train.as_uri(), TRAIN.replace("half", "bfloat16"))
        await editor.diagnostics(model.as_uri(), until=has_none)
        closing = types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(train.as_uri()))
        editor.client.text_document_did_close(closing)
        await editor.diagnostics(model.as_uri(), until=warned)

        editor.write(model, "\n" + ATTENTION)
        editor.write(study, None)
        editor.write(tmp_path / "new.py", ATTENTION + HALVED)
        await editor.diagnostics(model.as_uri(), until=lambda found: found[0].range.start.line == 6)
        await editor.diagnostics(study.as_uri(), until=has_none)
        await editor.diagnostics((tmp_path / "new.py").as_uri(), until=warned)

        await editor.client.protocol.send_request_async("firstfault/checkOpenFiles", {})
        await editor.diagnostics(model.as_uri(), until=has_none)


async def test_each_folder_of_one_repository_keeps_its_own_settings(tmp_path):
    (tmp_path / ".git").mkdir()
    roots = [tmp_path / name for name in ("assumes", "plain", "ignores", "unlisted")]
    for root in roots:
        root.mkdir()
        (root / "unknown.py").write_text(ATTENTION)
        (root / "halved.py").write_text(ATTENTION + HALVED)
    own = [{"assumeFp16": True}, {}, {"ignore": ["attention-overflow", "layernorm"]}, {"checkWholeProject": False}]
    folders = [{"uri": root.as_uri(), "checkWholeProject": True} | more for root, more in zip(roots, own, strict=True)]
    async with editor_in(tmp_path, roots=roots, folders=folders) as editor:
        listed = [roots[0] / "halved.py", roots[0] / "unknown.py", roots[1] / "halved.py"]
        for file in listed:
            await editor.diagnostics(file.as_uri(), until=warned)
        editor.open((ignored := roots[2] / "halved.py").as_uri(), ATTENTION + HALVED)
        assert await editor.diagnostics(ignored.as_uri()) == []
        assert set(editor.published) == {file.as_uri() for file in [*listed, ignored]}
        assert editor.messages[0].startswith("There is no rule 'layernorm'; did you mean layernorm-half?")

        editor.client.workspace_did_change_configuration(types.DidChangeConfigurationParams({"firstfault": {}}))
        await editor.diagnostics(ignored.as_uri(), until=warned)
        await editor.diagnostics(listed[0].as_uri(), until=has_none)
