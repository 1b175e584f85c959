"""From a failure to its rerun, in one window of real VS Code."""

import json
import re

import pytest
from playwright.sync_api import expect

from editor import programs

pytestmark = [pytest.mark.editor, pytest.mark.xdist_group("editor")]

MARKED = "[class*=TextEditorDecorationType]"
OWN_PAGE = "iframe.webview.ready[src*='extensionId=firstfault']"  # a notebook has a page too


@pytest.fixture(scope="module")
def shared_window(code_server, tmp_path_factory):
    with code_server.open(tmp_path_factory.mktemp("story"), size=(1280, 800)) as window:
        window.wait_for_server()
        yield window


def marked_with(window):
    """The texts after the marked lines, which are in the style sheet."""
    spans = window.page.locator(f".editor-instance .view-line {MARKED}")
    return " ".join(spans.evaluate_all("spans => spans.map(span => getComputedStyle(span, '::after').content)"))


def test_a_redirected_job_is_read_fixed_and_turns_green_when_it_is_rerun(window):
    net = window.write("net.py", programs.NARROW_HEAD)
    window.write("use_net.py", programs.USES_NET)
    window.open("net.py")
    window.new_terminal()
    window.type_command("python use_net.py > out.log 2>&1")
    window.toast("2>&1 failed").get_by_role("button", name="Show Report").click()
    expect(window.report.get_by_role("button", name="out.log:").first).to_be_attached()
    apply = window.report.get_by_role("button", name="Apply")
    expect(apply).to_be_in_viewport(ratio=1)
    apply.click()
    window.until(lambda: "144" in net.read_text())

    window.report.get_by_role("button", name="Rerun with checks").click()
    expect(window.terminal).to_contain_text("firstfault run -- python use_net.py")
    window.type_command("")
    window.toast("Fixed: ")
    expect(window.report.locator("header.fixed")).to_contain_text("got past this")
    window.until(lambda: "Fixed: " in marked_with(window))
    window.run("firstfault: Focus on Diagnoses View")
    rows = window.sidebar.locator(".monaco-list-row").filter(has_text="use_net.py")
    expect(rows).to_contain_text(["use_net.py", re.compile("Passed.*firstfault run"), re.compile("Fixed: .*out.log")])


def test_diagnose_selection_takes_the_one_with_the_focus_and_run_hands_its_report_over(window):
    window.write("notes.txt", programs.TRACEBACK)
    window.write("pick.py", "import torch\n\nrows, at = torch.ones(2), 41 + 1\nrows[at]\n")
    window.open("notes.txt")
    window.page.locator(".editor-instance .view-line").first.click()
    window.page.keyboard.press("Control+a")
    window.new_terminal()
    window.type_command("firstfault run -- python pick.py")
    window.toast("pick.py").get_by_role("button", name="Show Report").click()
    expect(window.report.locator("main")).to_contain_text("Observed")

    window.open("notes.txt")  # the report has brought pick.py to the front
    window.page.locator(".editor-instance .view-line").first.click()
    window.page.keyboard.press("Control+a")
    row = window.terminal_row(re.compile(r"end\sof\sfirstfault"))
    window.page.mouse.click(row["x"] + 40, row["y"] + row["height"] / 2, click_count=3)
    window.run("firstfault: Diagnose Selection")
    expect(window.report.locator("nav")).to_contain_text("terminal")

    window.page.locator(".editor-instance .view-line").first.click()
    window.page.keyboard.press("Control+a")
    window.run("firstfault: Diagnose Selection")
    expect(window.report.locator("nav")).to_contain_text("selection in notes.txt")


def test_a_link_opens_its_cell(window):
    traceback = [line.replace("line 1", "line 2").replace("> 1", "> 2") for line in programs.IPYTHON_TRACEBACK]
    error = {"output_type": "error", "ename": "RuntimeError", "evalue": "", "traceback": traceback}
    cells = [("import torch", []), ("x = 1", []), ("y = 2\ntorch.ones(2, 3) @ torch.ones(4, 4)", [error]), ("z", [])]
    window.write("study.ipynb", json.dumps(programs.notebook(*cells)))
    window.open("study.ipynb")
    window.page.locator(".notebookOverlay .cell-status-item").filter(has_text="Diagnose").click()
    report = window.page.frame_locator(OWN_PAGE).frame_locator("#active-frame")
    expect(report.locator("h1")).to_be_visible()
    window.page.locator(".notebookOverlay .code-cell-row .view-line").first.click()
    focused = window.page.locator(".notebookOverlay .code-cell-row.focused")
    expect(focused).to_have_attribute("data-index", "0")
    report.get_by_role("button", name="Cell In[2]:2").click()
    expect(focused).to_have_attribute("data-index", "2")
    marked = window.page.locator(".notebookOverlay .view-line").filter(has=window.page.locator(MARKED))
    expect(marked).to_contain_text("torch.ones")
