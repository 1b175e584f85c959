"""The built .vsix in one window of real VS Code."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from editor import programs
from firstfault.samples import SAMPLES
from lsp.helpers import ATTENTION, HALVED

pytestmark = [pytest.mark.editor, pytest.mark.xdist_group("editor")]

SHAPE_ERROR = re.compile("shape|size|features", re.I)
OWN_PAGE = "iframe.webview.ready[src*='extensionId=firstfault']"  # a notebook and a walkthrough have pages too


@pytest.fixture(scope="module")
def shared_window(code_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("everyday") / "my project"
    folder.mkdir()
    # The server imports modules of these names. Importing the workspace's would stop it.
    for name in ("pygls", "lsprotocol", "firstfault"):
        (folder / f"{name}.py").write_text("raise SystemExit(9)")
    # Nothing shows when VS Code has noticed a new tasks.json, so it is there from the start.
    task = {"label": "train", "type": "shell", "command": "python shapes.py"}
    task["group"] = {"kind": "build", "isDefault": True}
    (folder / ".vscode").mkdir()
    (folder / ".vscode" / "tasks.json").write_text(json.dumps({"version": "2.0.0", "tasks": [task]}))
    with code_server.open(folder) as window:
        window.wait_for_server()
        yield window


def test_a_selected_traceback_leads_to_its_line_in_the_workspace(window):
    window.write("shapes.py", programs.SHAPES)
    window.write("notes.txt", "It broke like this:\n\n" + programs.TRACEBACK)
    window.open("notes.txt")
    window.go_to_line(3)
    window.page.keyboard.press("Control+Shift+End")
    window.run("firstfault: Diagnose Selection")

    expect(window.report.locator("h1")).to_contain_text(SHAPE_ERROR)
    window.report.get_by_role("button", name="shapes.py:5").press("Enter")
    expect(window.code).to_contain_text("torch.nn.Linear(4, 4)")
    expect(window.page.locator(".statusbar")).to_contain_text("Ln 5,")
    expect(window.code.locator("[class*=TextEditorDecorationType]").first).to_be_attached()

    window.report.get_by_role("button", name="notes.txt:8").first.click()
    expect(window.code).to_contain_text("It broke like this")
    expect(window.page.locator(".statusbar")).to_contain_text("Ln 8,")

    window.report.get_by_role("button", name="Copy as Markdown").click()
    window.toast("Copied as Markdown")
    assert "mat1 and mat2" in window.clipboard()
    assert "/home/trainer" not in window.clipboard()


def test_a_failed_command_is_diagnosed_from_the_palette_its_link_and_its_selection(window):
    window.write("shapes.py", programs.SHAPES)
    window.new_terminal()
    window.type_command("python -c 'import time; time.sleep(0.5); raise KeyError(\"ordinary\")'")
    window.terminal_row("KeyError: 'ordinary'")
    window.type_command("python shapes.py")
    window.toast("python shapes.py failed")
    expect(window.toasts).to_have_count(1)  # the ordinary failure said nothing
    window.clear_toasts()

    window.run("firstfault: Diagnose Last Failed Command")
    expect(window.report.locator("h1")).to_contain_text(SHAPE_ERROR)
    window.run("View: Close All Editors")

    row = window.terminal_row("RuntimeError: mat1")
    x, y = row["x"] + 40, row["y"] + row["height"] / 2
    window.page.mouse.move(x, y, steps=5)
    expect(window.page.locator(".monaco-hover:visible")).to_contain_text("Diagnose with firstfault")
    window.page.keyboard.down("Control")
    window.page.mouse.click(x, y)
    window.page.keyboard.up("Control")
    expect(window.report.locator("main")).to_contain_text("shapes.py:5")  # the whole traceback, not the one line
    window.run("View: Close All Editors")

    window.page.mouse.click(x, y, click_count=3)
    window.run("firstfault: Diagnose Selection")
    expect(window.report.locator("main")).to_contain_text("mat1 and mat2")
    expect(window.report.locator("main")).not_to_contain_text("shapes.py:5")


def test_a_report_from_the_notification_or_the_sidebar_shows_its_line_and_takes_no_keys(window):
    window.write("shapes.py", programs.SHAPES)
    window.new_terminal()
    window.type_command("python shapes.py")
    window.toast("python shapes.py failed").get_by_role("button", name="Show Report").click()
    expect(window.report.locator("h1")).to_contain_text(SHAPE_ERROR)
    expect(window.code.locator("[class*=TextEditorDecorationType]").first).to_be_attached()
    assert window.code.bounding_box()["x"] < window.report.locator("h1").bounding_box()["x"]
    expect(window.page.locator(".terminal-wrapper:focus-within")).to_have_count(1)

    window.run("View: Close All Editors")
    window.run("firstfault: Focus on Diagnoses View")
    window.sidebar.locator(".monaco-list-row[aria-level='2']").first.click()
    expect(window.report.locator("h1")).to_contain_text(SHAPE_ERROR)
    expect(window.code).to_contain_text("torch.nn.Linear(4, 4)")
    expect(window.page.locator(".part.sidebar:focus-within")).to_have_count(1)


def test_both_warnings_show_and_both_kinds_of_fix_apply(window):
    window.write("block.py", programs.BOTH_WARNINGS)
    window.open("block.py")
    problems = window.problems()
    expect(problems.filter(has_text="attention-overflow")).to_have_count(1)
    expect(problems.filter(has_text="layernorm-half")).to_have_count(1)

    problems.filter(has_text="attention-overflow").dblclick()
    window.run("Show or Focus Hover")
    expect(window.page.locator(".monaco-hover:visible")).to_contain_text(re.compile(r"block\.py\(1[89], "))
    window.page.keyboard.press("Escape")
    window.apply_quick_fix("scaled_dot_product_attention|SDPA")
    expect(window.code).to_contain_text("F.scaled_dot_product_attention(")
    expect(problems.filter(has_text="attention-overflow")).to_have_count(0)

    problems.filter(has_text="layernorm-half").dblclick()
    window.apply_quick_fix("autocast")
    expect(window.code).to_contain_text("torch.autocast(")
    expect(window.code).not_to_contain_text(".half()")


def test_a_fix_that_was_offered_for_older_text_is_not_applied(window):
    file = window.write("moving.py", programs.BOTH_WARNINGS)
    window.open("moving.py")
    window.problems().filter(has_text="attention-overflow").dblclick()
    expect(window.quick_fixes().first).to_contain_text("scaled_dot_product_attention")
    file.write_text(programs.BOTH_WARNINGS.replace("    def forward", "    # pulled\n    def forward"))
    expect(window.code).to_contain_text("pulled")
    window.page.keyboard.press("Enter")
    window.toast("has changed since this fix was offered")
    expect(window.page.locator(".tab.dirty")).to_have_count(0)


def test_a_torchrun_job_fails_is_fixed_from_its_report_and_then_passes(window):
    script = window.write("two_ranks.py", programs.TWO_RANKS)
    window.new_terminal()
    window.type_command(programs.TORCHRUN)
    window.toast("rank 1").get_by_role("button", name="Show Report").click()

    expect(window.report.locator("header")).to_contain_text("rank 1")
    expect(window.report.locator(".initiator")).to_contain_text("rank 1")
    expect(window.report.locator(".diff")).to_contain_text("scaled_dot_product_attention")
    window.report.get_by_role("button", name="Apply").click()
    window.until(lambda: "scaled_dot_product_attention" in script.read_text())
    expect(window.report.locator("main")).to_contain_text("Applied to two_ranks.py")

    window.type_command(f"clear; {programs.TORCHRUN}; echo status $?")
    expect(window.terminal).to_contain_text(re.compile(r"training finished.*status\s0"))
    expect(window.toasts.filter(has_text="failed")).to_have_count(0)


def test_a_nan_is_reported_while_the_job_still_runs(window):
    window.write("endless.py", programs.ENDLESS_NAN)
    window.new_terminal()
    window.type_command("python endless.py")
    toast = window.toast("while running")
    expect(window.page.locator(".activitybar [aria-label*='New diagnoses']").first).to_be_attached()
    toast.get_by_role("button", name="Show Report").click()
    expect(window.report.locator("figcaption")).to_contain_text("first bad step: 12")
    printed = window.terminal.inner_text()
    window.until(lambda: window.terminal.inner_text() != printed)
    expect(window.toasts).to_have_count(0)


def test_a_failed_task_notifies(window):
    window.write("shapes.py", programs.SHAPES)
    window.run("Tasks: Run Build Task")
    window.toast("failed").get_by_role("button", name="Show Report").click()
    expect(window.report.locator("h1")).to_contain_text(SHAPE_ERROR)


def test_a_job_that_sbatch_submitted_notifies_when_it_fails(window, code_server):
    code_server.add_program("sbatch", "sleep 0.5; echo Submitted batch job 42")
    code_server.add_program("sacct", programs.SACCT)
    code_server.add_program("scontrol", "exit 1")
    (code_server.programs / "state-42").write_text("FAILED|1:0")
    window.write("slurm-42.out", programs.TRACEBACK)
    window.new_terminal()
    window.type_command("sbatch job.sh")
    expect(window.toast("Slurm job 42 failed")).to_contain_text(SHAPE_ERROR)


def test_markup_and_command_links_in_a_log_stay_text(window):
    window.write("markup.py", programs.RAISES_MARKUP)
    window.new_terminal()
    window.type_command("python markup.py")
    toast = window.toast("python markup.py failed")
    expect(toast).to_contain_text("(command:")
    expect(toast.locator(".notification-list-item-message a")).to_have_count(0)
    toast.get_by_role("button", name="Show Report").click()

    expect(window.report.locator("main")).to_contain_text(programs.MARKUP)
    expect(window.report.locator("main img, main b, main a, body[data-ran]")).to_have_count(0)


def test_a_notebook_cell_gets_its_warning_fix_and_diagnosis(window):
    attention = "def attend(q, k, v):\n    scores = q @ k.transpose(-2, -1)\n    return F.softmax(scores, dim=-1) @ v"
    error = {"output_type": "error", "ename": "RuntimeError", "evalue": "", "traceback": programs.IPYTHON_TRACEBACK}
    cells = [
        ("import torch\nimport torch.nn.functional as F\nx = torch.randn(1, 2, 4, 8).half()", []),
        (attention + "\n\nattend(x, x, x)", []),
        ("torch.ones(2, 3) @ torch.ones(4, 4)", [error]),
    ]
    window.write("study.ipynb", json.dumps(programs.notebook(*cells)))
    window.open("study.ipynb")
    warning = window.problems().filter(has_text="attention-overflow")
    warning.dblclick()
    window.apply_quick_fix("scaled_dot_product_attention|SDPA")
    expect(window.page.locator(".notebookOverlay .code-cell-row").nth(1)).to_contain_text(
        "scaled_dot_product_attention"
    )
    expect(warning).to_have_count(0)

    window.page.locator(".notebookOverlay .cell-status-item").filter(has_text="Diagnose").click()
    expect(window.page.locator(".tab").filter(has_text=SHAPE_ERROR)).to_be_visible()


def test_a_reports_fix_reaches_a_notebook_that_is_not_open(window):
    cells = [("import torch", []), (ATTENTION + HALVED, [])]
    notebook = window.write("closed.ipynb", json.dumps(programs.notebook(*cells)))
    window.copy((SAMPLES / "failed_run.log").read_text())
    window.run("firstfault: Diagnose Clipboard")
    report = window.page.frame_locator(OWN_PAGE).frame_locator("#active-frame")
    report.locator(".card").filter(has_text="closed.ipynb:cell 2:6").get_by_role("button", name="Apply").click()
    window.until(lambda: "scaled_dot_product_attention" in notebook.read_text())
    expect(window.page.locator(".statusbar")).to_contain_text("Cell 2 of 2")


def test_the_walkthrough_goes_from_the_sample_log_to_a_verified_and_applied_fix(window):
    window.run("firstfault: Get Started")
    window.page.locator(".getting-started-step.expanded").get_by_role("button", name="Diagnose the Sample Log").click()
    report = window.page.frame_locator(OWN_PAGE).frame_locator("#active-frame")

    report.get_by_role("button", name="Verify this fix").click()
    expect(window.terminal).to_contain_text("firstfault verify model.py:18")
    window.type_command("; echo status $?")  # the command was typed, and not started
    expect(window.terminal).to_contain_text(re.compile(r"status\s0"))

    report.get_by_role("button", name="Apply").click()
    expect(window.code).to_contain_text("scaled_dot_product_attention")
    expect(window.page.locator(".tab.dirty")).to_have_count(0)


def test_the_launcher_runs_the_probe_in_the_training_python(window):
    window.write("over flow.py", "import torch\n\nx = torch.full((2, 2), 300.0).half()\nprint(x @ x)\n")
    window.open("over flow.py")
    window.run("firstfault: Run File Under the Probe")
    expect(window.terminal).to_contain_text("firstfault probe -- python 'over flow.py'")
    window.type_command("")
    window.toast("firstfault probe").get_by_role("button", name="Show Report").click()
    expect(window.report.locator("main")).to_contain_text("over flow.py:4")


def test_a_recent_log_is_found_and_a_growing_one_followed(window):
    log = window.write("growing.log", "".join(f"step {step} | loss {1 / step:.3f}\n" for step in range(1, 9)))
    window.run("firstfault: Find Recent Logs…")
    window.picks.filter(has_text="growing.log").click()
    expect(window.report.locator("h1")).to_contain_text("No failure")
    window.run("View: Close All Editors")

    window.open("growing.log")
    window.run("firstfault: Follow Log Until It Fails")
    progress = window.page.locator(".statusbar").get_by_text("Following growing.log")
    progress.click()
    window.page.get_by_role("button", name="Cancel").click()
    expect(progress).to_be_hidden()
    window.run("Notifications: Clear All Notifications")  # closes their list, which would swallow the next one

    window.run("firstfault: Follow Log Until It Fails")
    expect(progress).to_be_visible()
    with log.open("a") as stream:
        stream.write(programs.TRACEBACK)
    expect(window.toast("in growing.log")).to_contain_text(SHAPE_ERROR)


def test_the_catalogue_is_searched_by_a_pasted_message(window):
    window.run("firstfault: Search the Catalogue…")
    expect(window.picks.first).to_be_visible()
    window.page.locator(".quick-input-box input").fill("RuntimeError: CUDA out of memory. Tried to allocate 2 GiB")
    expect(window.picks.first).to_contain_text("gpu-memory")
    window.page.keyboard.press("Enter")
    expect(window.report.locator("header")).to_contain_text("out-of-memory")
    related = window.report.locator(".related button").first
    name = related.inner_text()
    related.click()
    expect(window.report.locator("header .chip")).to_have_text(name)


def test_a_crashed_server_is_restarted(window, code_server):
    [pid] = servers_of(code_server)
    os.kill(pid, signal.SIGKILL)
    window.until(lambda: servers_of(code_server) not in ([], [pid]))
    window.write("block.py", programs.BOTH_WARNINGS)
    window.open("block.py")
    expect(window.page.locator(".squiggly-warning").first).to_be_attached()
    expect(window.toasts).to_have_count(0)


def servers_of(code_server):
    """The language servers that run from this test's own copy of the extension."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            words = file.read_text(errors="replace").split("\0")
        except OSError:
            continue
        if "server" in words and any(word.startswith(str(code_server.folder / "extensions")) for word in words):
            found.append(int(file.parent.name))
    return found


def test_history_survives_a_reload_notes_a_repeat_and_can_be_deleted(window):
    for step in (7, 9):
        window.copy(f"step {step} | loss 0.5\n" + programs.TRACEBACK.replace("shapes.py", "again.py"))
        window.run("firstfault: Diagnose Clipboard")
        expect(window.report.locator("h1")).to_contain_text(SHAPE_ERROR)
    expect(window.report.locator("main")).to_contain_text("The same failure came once before")

    with window.page.expect_event("load"):
        window.run("Developer: Reload Window")
    window.wait_for_server()
    expect(window.report.locator("main")).to_contain_text("The same failure came once before")
    window.run("View: Close All Editors")
    window.run("firstfault: Focus on Diagnoses View")
    newest = window.sidebar.locator(".monaco-list-row[aria-level='2']").first
    expect(newest).to_have_attribute("aria-label", re.compile("came once before"))
    newest.click()
    expect(window.report.locator("main")).to_contain_text("again.py:5")

    newest.hover()
    newest.get_by_role("button", name="Delete Diagnosis").click()
    expect(window.page.locator(".tab")).to_have_count(0)
    expect(newest).not_to_have_attribute("aria-label", re.compile("came once before"))
