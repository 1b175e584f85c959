"""Opening a file is not naming it, and a fix is made for the text that each of its files holds now."""

import pytest
from lsprotocol import types

from lsp.helpers import ATTENTION, HALVED, editor_in, span, warned

pytestmark = pytest.mark.asyncio

WARNED_LINE = span(5, 0, 5, 40)
RUN = "import torch\nfrom model import attend\n" + HALVED


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    "name", ["third_party/a/model.py", "third_party/own/model.py", "lib/site-packages/model.py", "env/src/model.py"]
)
async def test_an_excluded_or_installed_file_gets_no_warning_and_no_edit(tmp_path, name):
    settings = '[tool.firstfault]\nexclude = ["third_party/"]\n'
    write(tmp_path, {"pyproject.toml": settings, "third_party/own/pyproject.toml": "", "env/pyvenv.cfg": ""})
    write(tmp_path, {name: ATTENTION + HALVED, "model.py": ATTENTION + HALVED})
    async with editor_in(tmp_path) as editor:
        for file, is_ours in [(name, False), ("model.py", True)]:
            uri = (tmp_path / file).as_uri()
            editor.open(uri, ATTENTION + HALVED)
            assert bool(await editor.diagnostics(uri)) == is_ours
            assert bool(await editor.actions(uri, WARNED_LINE)) == is_ours
            assert bool(await editor.actions(uri, WARNED_LINE, only=["source.fixAll"])) == is_ours


async def test_warnings_come_back_when_a_file_is_no_longer_excluded(tmp_path):
    write(tmp_path, {"pyproject.toml": '[tool.firstfault]\nexclude = ["model.py"]\n', "model.py": ATTENTION + HALVED})
    async with editor_in(tmp_path) as editor:
        uri = (tmp_path / "model.py").as_uri()
        editor.open(uri, ATTENTION + HALVED)
        assert await editor.diagnostics(uri) == []
        write(tmp_path, {"pyproject.toml": ""})
        change = types.FileEvent((tmp_path / "pyproject.toml").as_uri(), types.FileChangeType.Changed)
        editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([change]))
        assert warned(await editor.diagnostics(uri, until=bool)) == ["attention-overflow"]


async def test_a_fix_does_not_reach_into_an_excluded_file(tmp_path):
    data = "import torch\n\n\ndef batch():\n    return torch.randn(1, 2, 4, 8).half()\n"
    model = f"{ATTENTION}\n\nfrom vendor.data import batch\nx = batch()\nattend(x, x, x)\n"
    for exclude, reaches in [("[]", True), ('["vendor/"]', False)]:
        write(tmp_path, {"pyproject.toml": f"[tool.firstfault]\nexclude = {exclude}\n"})
        write(tmp_path, {"vendor/data.py": data, "model.py": model})
        async with editor_in(tmp_path) as editor:
            uri = (tmp_path / "model.py").as_uri()
            editor.open(uri, model)
            await editor.diagnostics(uri, until=warned)
            assert any("data.py" in action.title for action in await editor.actions(uri, WARNED_LINE)) == reaches


async def test_a_closed_file_that_changed_unseen_is_edited_as_it_is_now(tmp_path):
    write(tmp_path, {"pyproject.toml": "", "model.py": ATTENTION, "run.py": RUN})
    async with editor_in(tmp_path) as editor:
        uri = (tmp_path / "model.py").as_uri()
        editor.open(uri, ATTENTION)
        await editor.diagnostics(uri, until=warned)
        for text in (RUN, "# pulled\n" + RUN):
            write(tmp_path, {"run.py": text})
            [action] = [action for action in await editor.actions(uri, WARNED_LINE) if "bf16" in action.title]
            [[edit]] = [change.edits for change in action.edit.document_changes]
            line = text.split("\n")[edit.range.start.line]
            fixed = line[: edit.range.start.character] + edit.new_text + line[edit.range.end.character :]
            assert fixed == "x = torch.randn(1, 2, 4, 8).bfloat16()"
