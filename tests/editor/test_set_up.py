"""Interpreters, trust and settings, each in a window of its own."""

import json
import re
import sys
import zipfile

import pytest
from playwright.sync_api import expect

from editor import programs

pytestmark = [pytest.mark.editor, pytest.mark.xdist_group("editor")]

STAND_IN = """
const vscode = require("vscode");
exports.activate = () => {
  const changed = new vscode.EventEmitter();
  let chosen;
  vscode.commands.registerCommand("choose", () => changed.fire((chosen = python)));
  const environments = {
    getActiveEnvironmentPath: () => ({ path: chosen }),
    resolveEnvironment: async ({ path }) => path && { executable: { uri: vscode.Uri.file(path) } },
    onDidChangeActiveEnvironmentPath: changed.event,
  };
  return { environments };
};
"""


@pytest.fixture(autouse=True)
def usual_settings(code_server):
    yield
    code_server.configure()


def test_an_untrusted_workspace_lends_no_interpreter_or_setting_until_it_is_trusted(code_server, tmp_path):
    ran = tmp_path / "ran"
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ntouch "{ran}"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".vscode" / "settings.json").write_text(json.dumps({"firstfault.python": "${workspaceFolder}/python"}))
    (tmp_path / "pyproject.toml").write_text('[tool.firstfault]\nignore = ["attention-overflow"]\n')
    (tmp_path / "block.py").write_text(programs.BOTH_WARNINGS)
    code_server.configure({"security.workspace.trust.enabled": True})

    with code_server.open(tmp_path) as window:
        window.wait_for_server()
        window.open("block.py")
        warning = window.problems().filter(has_text="attention-overflow")
        warning.dblclick()
        expect(window.quick_fixes().filter(has_text="probe")).to_have_count(0)
        window.page.keyboard.press("Escape")
        assert not ran.exists()

        window.run("Workspaces: Manage Workspace Trust")
        window.page.locator(".workspace-trust-editor .monaco-button").get_by_text("Trust", exact=True).click()
        window.until(ran.exists)
        window.wait_for_server()
        window.open("block.py")
        expect(window.problems().filter(has_text="layernorm-half")).to_have_count(1)
        expect(warning).to_have_count(0)


def test_with_no_usable_python_a_button_leads_to_the_setting_and_no_change_needs_a_reload(code_server, tmp_path):
    (tmp_path / "model.py").touch()
    code_server.install(stand_in_for_the_python_extension(tmp_path / "python.vsix"))
    with code_server.without_python(), code_server.open(tmp_path) as window:
        window.wait_for_server("found no usable Python")
        window.toast("needs CPython 3.10 or later").get_by_role("button", name="Choose Python").click()
        setting = window.page.locator('.settings-editor [data-key="firstfault.python"] input')
        expect(setting).to_be_visible()

        window.run("Choose the Tests' Python")
        window.wait_for_server()

        setting.fill("/no/such/python")
        setting.press("Enter")
        expect(window.toast("no such file: /no/such/python")).to_contain_text(f"using {sys.executable} instead")
        window.wait_for_server()


def stand_in_for_the_python_extension(file):
    """Has the part of its API that firstfault calls, and no interpreter until its one command is run."""
    manifest = {
        "publisher": "ms-python",
        "name": "python",
        "version": "1.0.0",
        "engines": {"vscode": "^1.93.0"},
        "main": "main.js",
        "activationEvents": [],
        "contributes": {"commands": [{"command": "choose", "title": "Choose the Tests' Python"}]},
    }
    with zipfile.ZipFile(file, "w") as package:
        package.writestr("extension/package.json", json.dumps(manifest))
        package.writestr("extension/main.js", f"const python = {json.dumps(sys.executable)};\n{STAND_IN}")
    return file


def test_several_folders_and_terminals_that_are_not_watched(code_server, tmp_path):
    for name, ignored in (("one", "attention-overflow"), ("two", "layernorm-half")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "pyproject.toml").write_text(f'[tool.firstfault]\nignore = ["{ignored}"]\n')
        (tmp_path / name / f"{name}.py").write_text(programs.BOTH_WARNINGS)
    (tmp_path / "two" / "shapes.py").write_text(programs.SHAPES)
    workspace = tmp_path / "both.code-workspace"
    workspace.write_text(json.dumps({"folders": [{"path": "one"}, {"path": "two"}]}))
    code_server.configure(
        {
            "firstfault.watchTerminals": False,
            "terminal.integrated.cwd": str(tmp_path / "two"),
            "terminal.integrated.profiles.linux": {"plain": {"path": "/bin/bash", "args": ["--norc", "--posix"]}},
        }
    )

    with code_server.open(workspace) as window:
        window.wait_for_server()
        window.open("one.py")
        expect(window.problems().filter(has_text="layernorm-half")).to_have_count(1)
        window.page.locator(".tab.active").dblclick()  # keeps it open
        window.open("two.py")
        expect(window.problems().filter(has_text="attention-overflow")).to_have_count(1)
        expect(window.problems().filter(has_text="layernorm-half")).to_have_count(1)

        window.new_terminal()
        window.type_command("python shapes.py")
        expect(window.terminal).to_contain_text(re.compile(r"4x4\)\s*\$"))
        window.run("firstfault: Diagnose Last Failed Command")
        window.report.get_by_role("button", name="shapes.py:5").click()
        expect(window.code).to_contain_text("torch.nn.Linear(4, 4)")
        expect(window.toasts).to_have_count(0)

        window.run("Create New Terminal (With Profile)")
        plain, folder = window.picks.filter(has_text="plain"), window.picks.filter(has_text="two")
        expect(plain.or_(folder).first).to_be_visible()
        if not plain.count():  # with several folders, VS Code may first ask where to start
            folder.first.click()
        plain.first.click()
        expect(window.terminal).to_contain_text("bash-")
        window.run("firstfault: Diagnose Last Failed Command")
        window.toast("no shell integration")
