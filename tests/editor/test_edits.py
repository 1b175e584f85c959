"""Edits in real VS Code: each is made once, to the text that it was made for, and the screen says what is on disk."""

import json
import sys

import pytest
from playwright.sync_api import expect

from editor import programs
from lsp.helpers import ATTENTION, HALVED

pytestmark = [pytest.mark.editor, pytest.mark.xdist_group("editor")]

SDPA = "scaled_dot_product_attention"
FIX_ON_SAVE = {"editor.codeActionsOnSave": {"source.fixAll.firstfault": "explicit"}}


@pytest.fixture(scope="module")
def shared_window(code_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    (folder / "pyproject.toml").write_text('[tool.firstfault]\nexclude = ["third_party/"]\n')
    (folder / ".vscode").mkdir()
    (folder / "third_party").mkdir()
    with code_server.open(folder) as window:
        window.wait_for_server()
        yield window


def diagnose_nan(window, remark):
    """The remark makes it a diagnosis of its own."""
    window.copy(f"{remark}\n{programs.NAN}")
    window.run("firstfault: Diagnose Clipboard")
    return window.report.get_by_role("button", name="Apply")


def test_two_clicks_on_apply_make_the_edit_once(window):
    model = window.write("twice.py", ATTENTION + HALVED)
    apply = diagnose_nan(window, "twice")
    # As two separate clicks, which the page cannot tell from two that are meant.
    apply.evaluate(
        """button => {
            const copy = button.cloneNode(true);
            button.click();
            button.click();
            return new Promise(done => setTimeout(() => {
                document.body.append(copy);
                copy.click();
                copy.remove();
                done();
            }, 150));
        }"""
    )
    expect(window.report.locator(".notice.done")).to_contain_text("Applied to twice.py")
    window.report.get_by_role("button", name="Copy as Markdown").click()
    window.toast("Copied as Markdown")  # by now the server has answered every click
    expect(window.toasts).to_have_count(1)
    expect(window.page.locator(".tab.dirty")).to_have_count(0)
    fixed = model.read_text()
    assert (fixed.count(SDPA), fixed.count("    return "), fixed.endswith(HALVED)) == (1, 1, True)
    compile(fixed, "twice.py", "exec")


def test_a_shape_error_in_the_terminal_leads_to_its_origin_and_a_run_that_passes(window):
    net = window.write("net.py", programs.NARROW_HEAD)
    window.write("use_net.py", programs.USES_NET)
    window.new_terminal()
    window.type_command("python use_net.py")
    window.toast("python use_net.py failed").get_by_role("button", name="Show Report").click()

    window.report.get_by_role("button", name="net.py:8").click()
    expect(window.page.locator(".statusbar")).to_contain_text("Ln 8,")
    window.report.get_by_role("button", name="Apply").click()
    expect(window.report.locator(".notice.done")).to_contain_text("Applied to net.py:8")
    expect(window.report.get_by_role("button", name="Apply")).to_have_count(0)
    assert net.read_text() == programs.NARROW_HEAD.replace("256", "144")

    window.type_command("python use_net.py")
    window.terminal_row("trained on 5")


def test_the_report_follows_undo_and_saving(window):
    model = window.write("undone.py", ATTENTION + HALVED)
    apply, notice = diagnose_nan(window, "undo"), window.report.locator("section .notice")
    apply.dblclick(delay=75)
    expect(notice).to_contain_text("Applied to undone.py")
    expect(window.code).to_contain_text(SDPA)

    window.code.click()
    window.page.keyboard.press("Control+z")
    expect(notice).to_contain_text("Undone, not saved")
    assert SDPA in model.read_text()
    window.page.keyboard.press("Control+s")
    expect(notice).to_have_count(0)
    assert model.read_text() == ATTENTION + HALVED

    window.page.keyboard.press("Control+End")
    window.page.keyboard.insert_text("# my own work")
    apply.click()
    expect(notice).to_contain_text("Until you save undone.py, a run uses the old code")
    assert model.read_text() == ATTENTION + HALVED
    notice.get_by_role("button", name="Save").click()
    expect(notice).to_contain_text("Applied to undone.py")
    assert SDPA in model.read_text()


def test_a_quick_fix_that_reaches_another_file_saves_it(window):
    window.write("layers.py", ATTENTION)
    run = window.write("run_layers.py", "import torch\nfrom layers import attend\n" + HALVED)
    window.open("layers.py")
    window.problems().filter(has_text="attention-overflow").filter(has_text="Ln 6").first.dblclick()
    expect(window.page.locator(".squiggly-warning").first).to_be_attached()
    window.apply_quick_fix("bf16")
    window.until(lambda: ".bfloat16()" in run.read_text())
    expect(window.page.locator(".tab.dirty")).to_have_count(0)


def test_fix_on_save_leaves_an_excluded_file_alone(window):
    settings = window.write(".vscode/settings.json", json.dumps(FIX_ON_SAVE))
    ours = window.write("ours.py", ATTENTION + HALVED)
    vendored = window.write("third_party/vendored.py", ATTENTION + HALVED)
    try:
        for file in (ours, vendored):
            window.open(file.name)
            if file is ours:
                expect(window.page.locator(".squiggly-warning").first).to_be_attached()
            window.page.keyboard.press("Control+End")
            window.page.keyboard.insert_text("# saved")
            window.page.keyboard.press("Control+s")
            window.until(lambda file=file: "# saved" in file.read_text())
        assert "float" in ours.read_text()
        assert vendored.read_text() == f"{ATTENTION}{HALVED}# saved"
        expect(window.page.locator(".squiggly-warning")).to_have_count(0)
    finally:
        settings.unlink()


def test_the_same_setting_fixes_a_notebook_on_save_and_its_hover_names_the_cell(window):
    settings = window.write(".vscode/settings.json", json.dumps(FIX_ON_SAVE))
    notebook = window.write("saved.ipynb", json.dumps(programs.notebook((ATTENTION, []), (HALVED.lstrip(), []))))
    try:
        window.open("saved.ipynb")
        window.problems().filter(has_text="attention-overflow").dblclick()
        window.run("Show or Focus Hover")
        expect(window.page.locator(".monaco-hover:visible")).to_contain_text("cell 2: ")
        window.page.keyboard.press("Escape")
        window.page.locator(".notebookOverlay .view-line").first.click()
        window.page.keyboard.press("End")
        window.page.keyboard.insert_text("  # saved")
        window.page.keyboard.press("Control+s")
        window.until(lambda: "# saved" in notebook.read_text())
        assert "float" in notebook.read_text()
        expect(window.page.locator(".tab.dirty")).to_have_count(0)
    finally:
        settings.unlink()


def test_the_projects_warnings_are_listed_explained_and_turned_off(window):
    settings = window.folder / "pyproject.toml"
    before = settings.read_text()
    window.write("pyproject.toml", f"# ours\n{before}")
    window.write("unopened.py", ATTENTION + HALVED)
    window.write("third_party/theirs.py", ATTENTION + HALVED)
    try:
        window.run("firstfault: Check the Whole Project")
        window.toast("found 1 warning in 1 file")
        warning = window.problems().filter(has_text="attention-overflow")
        expect(warning).to_have_count(1)
        expect(window.page.locator(".tab")).to_have_count(0)

        warning.get_by_text("attention-overflow").click()
        expect(window.report.locator("header .chip")).to_have_text("attention-overflow")
        warning.dblclick()
        window.apply_quick_fix("Turn off attention-overflow")
        expect(warning).to_have_count(0)
        assert settings.read_text() == f'# ours\n{before}ignore = ["attention-overflow"]\n'
    finally:
        window.run("firstfault: Check Only Open Files")
        settings.write_text(before)


def test_a_wrong_setting_is_named_and_opened_and_the_server_goes_on(window, tmp_path):
    wrong = {"firstfault.python": 3, "firstfault.asumeFp16": True, "firstfault.ignore": ["layernorm"]}
    settings = window.write(".vscode/settings.json", json.dumps(wrong, indent=2))
    try:
        expect(window.toast("must be a path in quotes, not 3")).to_contain_text(".vscode/settings.json")
        window.toast("did you mean firstfault.assumeFp16?").get_by_role("button", name="Open Setting").click()
        window.toast("did you mean layernorm-half?")  # from the server, once it has started again
        expect(window.code).to_contain_text("asumeFp16")
        expect(window.page.locator(".statusbar")).to_contain_text("Ln 3,")
        window.wait_for_server()
        window.clear_toasts()

        settings.write_text(json.dumps({"firstfault.python": "/bin/true"}))
        window.toast("it is not a Python: /bin/true")
        window.wait_for_server()

        python, ran = tmp_path / "bin" / "python", tmp_path / "ran"
        python.parent.mkdir()
        python.write_text(f'#!/bin/sh\ntouch "{ran}"\nexec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        settings.write_text(json.dumps({"firstfault.python": str(tmp_path)}))  # an environment's folder
        window.until(ran.exists)
        window.wait_for_server()
    finally:
        settings.unlink()


# Last, since VS Code keeps the file open for minutes, and its warning would be counted in later tests.
def test_a_file_that_the_editor_decodes_wrongly_is_not_saved(window):
    data = f"# coding: latin-1\n# caf\xe9\n{ATTENTION}{HALVED}".encode("latin-1")
    (window.folder / "latin.py").write_bytes(data)
    diagnose_nan(window, "latin").click()
    window.toast("latin.py is not UTF-8")
    assert (window.folder / "latin.py").read_bytes() == data
