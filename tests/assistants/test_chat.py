"""The tools and the brief of the editor's chat, through a real LSP client."""

import json
import runpy
from pathlib import Path

import pytest
from pygls.exceptions import JsonRpcException

from editor import programs
from editor.client import extension_in
from firstfault.tools.toolbox import Toolbox
from firstfault_engine.errors import InputError
from lsp.helpers import ATTENTION, HALVED

ROOT = Path(__file__).parents[2]


async def call(editor, name, **given):
    return json.loads((await editor.ask("callTool", name=name, input=json.dumps(given))).text)


def test_the_manifest_has_the_tools_as_they_are():
    generated = runpy.run_path(str(ROOT / "scripts/generate_chat_tools.py"))["chat_tools"]()
    assert json.loads((ROOT / "package.json").read_text())["contributes"]["languageModelTools"] == generated


@pytest.mark.asyncio
async def test_the_chat_gets_every_tool_the_last_failure_and_the_brief(tmp_path):
    files = {"net.py": programs.NARROW_HEAD, "use_net.py": programs.USES_NET, "attention.py": ATTENTION + HALVED}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    async with extension_in(tmp_path) as editor:
        assert (await call(editor, "diagnose", text=programs.NARROW_HEAD_ERROR))["has_patches"]
        with pytest.raises(JsonRpcException, match="no failed run"):  # a tool's diagnosis is not kept
            await call(editor, "last_failure")
        await editor.run("python use_net.py", f"password = Zq81hunter77\n{programs.NARROW_HEAD_ERROR}", 1)
        await editor.ask("diagnose", text="step 1 | loss 1.5\n")

        last = await call(editor, "last_failure")
        assert (last["subject"], last["cause"]["origin"]) == ("python use_net.py", f"{tmp_path / 'net.py'}:8")
        assert "password = ***" in last["brief"]
        assert (await editor.click(*editor.noticed, {"action": "ask"})).chat.endswith(last["brief"])

        assert [each["place"] for each in (await call(editor, "lint"))["findings"]] == ["attention.py:6"]
        assert (await call(editor, "explain", query="nan-loss"))["topics"][0]["id"] == "nan-loss"
        assert (await call(editor, "patches", unsafe=True))["patches"][0]["diff"].startswith("--- a/attention.py\n")
        for name, given, reason in [
            ("lint", {"paths": "net.py"}, "paths"),
            ("lint", {"no-such-option": 1}, "no-such-option"),
            ("diagnose", {"logs": ["/dev/stdin"]}, "pipe or a device"),
            ("weave", {}, "no tool"),
        ]:
            with pytest.raises(JsonRpcException, match=reason):
                await call(editor, name, **given)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


@pytest.mark.asyncio
async def test_an_untrusted_workspace_gets_no_tool(tmp_path):
    async with extension_in(tmp_path, trusted=False) as editor:
        with pytest.raises(JsonRpcException, match="untrusted"):
            await call(editor, "lint")


def test_a_home_folder_is_not_taken_for_the_project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "attention.py").write_text(ATTENTION)
    (tmp_path / "other.py").write_text(f"import torch\nfrom job.attention import attend{HALVED}")
    with pytest.raises(InputError, match="is no project"):
        Toolbox(tmp_path).lint()
    assert Toolbox(tmp_path).lint(["job"]).warnings == 0
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    assert Toolbox(tmp_path).lint(["job"]).warnings == 1
