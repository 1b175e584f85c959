"""Photographs every view in real VS Code, in each theme.

PYTHONPATH=tests python -m editor.screenshots FOLDER [LAST_VIEW]

docs/images holds the dark pictures of the first views, up to `warning`.
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from editor import programs
from editor.code_server import build_vsix, running_code_server
from firstfault.samples import SAMPLES

THEMES = {"dark": "Dark Modern", "light": "Light Modern", "contrast": "Dark High Contrast"}
WORLD, INITIATOR = 1024, 613


def main(destination, last_view=None):
    with tempfile.TemporaryDirectory() as scratch, running_code_server(Path(scratch), build_vsix()) as server:
        photograph(server, Path(scratch), destination, last_view)


def photograph(server, scratch, destination, last_view):
    project = shutil.copytree(SAMPLES, scratch / "classifier", ignore=shutil.ignore_patterns("__pycache__"))
    (project / "pyproject.toml").touch()
    (project / "large_job.log").write_text(large_job())
    server.configure({"editor.minimap.enabled": False, "editor.fontSize": 13, "breadcrumbs.enabled": False})
    with server.open(project, size=(1440, 900)) as window:
        window.wait_for_server()
        current = None
        for view in views(window):
            names = list(THEMES) if view.__name__ in ("report", "ranks") else ["dark", "light"]
            for name in sorted(names, key=lambda name: name != current):  # a change of theme is slow
                if name != current:
                    window.choose_theme(THEMES[current := name])
                window.page.mouse.move(20, 600)  # away from anything that has a tooltip
                view()
                window.page.wait_for_timeout(1500)
                window.page.screenshot(path=destination / f"{view.__name__}-{name}.png")
                window.page.keyboard.press("Escape")
            if view.__name__ == last_view:
                break


def views(window):
    """Sets the scene for each view, and yields what brings it up after a change of theme."""

    def notification():
        window.run("Notifications: Show Notifications")

    def report():
        expect(window.report.locator(".diff")).to_be_visible()

    def warning():
        window.go_to_line(18, 22)
        window.run("Show or Focus Hover")
        expect(window.page.locator(".monaco-hover:visible")).to_contain_text("train.py")

    def actions():
        window.go_to_line(18, 22)
        window.quick_fixes()

    def two_ranks():
        expect(window.report.locator(".diff").first).to_be_visible()
        window.report.locator(".collateral").scroll_into_view_if_needed()

    def ranks():
        window.report.locator(".initiator").scroll_into_view_if_needed()

    def catalogue():
        expect(window.report.locator("header")).to_contain_text("overflow")

    def walkthrough():
        window.run("firstfault: Get Started")  # each time, since Escape leaves it
        expect(window.page.locator(".getting-started-step.expanded")).to_contain_text("sample")

    def listing():
        expect(window.report.locator("h2").first).to_contain_text("It notices")

    window.open("model.py")
    window.run("View: Toggle Primary Side Bar Visibility")
    window.new_terminal()
    window.type_command("python train.py")
    window.toast("python train.py")
    yield notification
    notification()
    window.page.locator(".notifications-center").get_by_role("button", name="Show Report").click()
    window.run("View: Toggle Panel Visibility")
    yield report
    window.run("View: Close All Editors")
    window.run("firstfault: Find Recent Logs…")
    window.picks.filter(has_text="large_job.log").click()
    window.run("firstfault: Focus on Diagnoses View")
    yield ranks
    window.run("View: Close All Editors")
    window.open("model.py")
    window.page.locator(".squiggly-warning").first.wait_for(state="attached")
    yield warning
    yield actions
    (window.folder / "two_ranks.py").write_text(programs.TWO_RANKS)
    window.open("two_ranks.py")
    window.new_terminal()
    window.type_command(programs.TORCHRUN)
    window.toast("rank 1").get_by_role("button", name="Show Report").click()
    window.run("View: Toggle Panel Visibility")
    yield two_ranks
    window.run("View: Close All Editors")
    window.run("Extensions: Show Installed Extensions")
    window.page.locator(".extension-list-item").filter(has_text="firstfault").first.click()
    yield listing
    window.run("View: Close All Editors")
    window.run("firstfault: Focus on Catalogue View")
    window.sidebar.get_by_text("autograd", exact=True).click()
    window.run("firstfault: Search the Catalogue…")
    window.page.locator(".quick-input-box input").fill("attention overflow")
    window.picks.filter(has_text="ttention").first.click()
    yield catalogue
    window.run("View: Close All Editors")
    yield walkthrough


def large_job():
    """A made-up log: one rank of many runs out of memory, and the others time out."""
    noise = random.Random(0)
    lines = [
        f"[rank0]:step {step} | loss {2 + 6 / step**0.5:.4f} | grad_norm {0.6 + 3 / step**0.5 + noise.random() / 3:.3f}"
        for step in range(1, 400)
    ]
    lines += [
        f"[rank{INITIATOR}]: {text}"
        for text in (
            "Traceback (most recent call last):",
            '  File "/jobs/classifier/model.py", line 18, in forward',
            "    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))",
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 12.00 GiB. GPU 5 has a total capacity of "
            "79.15 GiB of which 3.20 GiB is free.",
        )
    ]
    lines += [
        f"[rank{rank}]:[E612 04:36:17.512345678 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=7981, OpType=ALLREDUCE, NumelIn=4096, NumelOut=4096, Timeout(ms)=600000) "
        "ran for 600021 milliseconds before timing out."
        for rank in range(WORLD)
        if not 608 <= rank < 616
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
