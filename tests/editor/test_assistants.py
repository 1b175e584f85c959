"""The chat's tools and Ask the assistant, in real VS Code."""

import json
import zipfile

import pytest
from playwright.sync_api import expect

from editor import programs

pytestmark = [pytest.mark.editor, pytest.mark.xdist_group("editor")]

CALLS = {
    "firstfault_last_failure": {},
    "firstfault_diagnose": {"logs": ["job.log"]},
    "firstfault_lint": {"paths": ["gone.py"]},
    "firstfault_explain": {"query": "nan-loss"},
    "firstfault_patches": {"logs": ["job.log"]},
}
# Stands for an assistant: it calls tools as the chat does, and writes down their answers.
CALLER = """
const vscode = require("vscode"), fs = require("fs"), path = require("path");
exports.activate = () => vscode.commands.registerCommand("caller.call", async () => {
  const folder = vscode.workspace.workspaceFolders[0].uri.fsPath, answers = {};
  for (const [name, input] of Object.entries(JSON.parse(fs.readFileSync(path.join(folder, "calls.json"))))) {
    answers[name] = await vscode.lm.invokeTool(name, { input }).then(
      (result) => JSON.parse(result.content[0].value), (error) => error.message);
  }
  answers.listed = vscode.lm.tools.map((tool) => tool.name);
  fs.writeFileSync(path.join(folder, "answers.json"), JSON.stringify(answers));
  vscode.window.showInformationMessage("All were called");
});
"""
CALLER_MANIFEST = {
    "name": "caller",
    "publisher": "tests",
    "version": "1.0.0",
    "engines": {"vscode": "^1.95.0"},
    "main": "main.js",
    "extensionKind": ["workspace"],
    "contributes": {"commands": [{"command": "caller.call", "title": "Call the Tools"}]},
}


@pytest.fixture
def project(tmp_path):
    files = {"net.py": programs.NARROW_HEAD, "use_net.py": programs.USES_NET, "job.log": programs.NARROW_HEAD_ERROR}
    for name, text in {**files, "calls.json": json.dumps(CALLS)}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def ask_about_the_log(window):
    window.wait_for_server()
    window.open("job.log")
    window.run("firstfault: Diagnose File")
    window.report.get_by_role("button", name="Ask the assistant").click()


def test_without_a_chat_the_brief_is_copied(code_server, project):
    code_server.configure()
    with code_server.open(project) as window:
        ask_about_the_log(window)
        window.toast("the brief was copied")
        assert "8: RuntimeError: mat1 and mat2" in window.clipboard()


def test_the_brief_waits_unsent_in_the_chat_and_the_tools_answer(code_server, project, tmp_path_factory):
    caller = tmp_path_factory.mktemp("caller") / "caller.vsix"
    with zipfile.ZipFile(caller, "w") as package:
        package.writestr("extension/package.json", json.dumps(CALLER_MANIFEST))
        package.writestr("extension/main.js", CALLER)
    code_server.install(caller)
    code_server.configure({"chat.disableAIFeatures": False})
    with code_server.open(project) as window:
        ask_about_the_log(window)
        box = window.page.locator(".interactive-input-part .view-lines")
        expect(box).to_contain_text("What went wrong")
        window.run("Call the Tools")
        window.toast("All were called")
        window.clear_toasts()
        box.locator(".view-line").first.click()
        window.page.keyboard.press("Control+End")  # only the lines in view are drawn
        expect(box).to_contain_text("8: RuntimeError: mat1 and mat2")
        expect(window.page.locator(".interactive-request")).to_have_count(0)
    answers = json.loads((project / "answers.json").read_text())
    assert set(CALLS) <= set(answers["listed"])
    assert answers["firstfault_last_failure"]["subject"] == "job.log"
    assert answers["firstfault_diagnose"]["cause"]["origin"].endswith("net.py:8")
    assert "gone.py: no such file" in answers["firstfault_lint"]
    assert answers["firstfault_explain"]["topics"][0]["id"] == "nan-loss"
    assert "+        self.head = nn.Linear(144, 2)" in answers["firstfault_patches"]["patches"][0]["diff"]
