"""How quickly the language server answers the editor, beside a request that does nothing.

python bench/editor.py [--files N] [--repos FOLDER]

With a folder that holds a checkout of yolov5, also a save and the light bulb in its train.py.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.remove(str(Path(__file__).resolve().parent))  # `editor` is to be the tests' package, not this file
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from editor import programs
from editor.client import extension_in
from firstfault.samples import SAMPLES
from lsp.helpers import span, warned

REPORT_TARGET_SECONDS = 0.1
WARNING_TARGET_SECONDS = 2.0
ACTION_TARGET_SECONDS = 0.1
SECONDS_TO_INDEX, SECONDS_FROM_KEY_TO_SAVE = 30, 0.3
REPEATS = 21
STARTS = 5
LOG_LINES = 3_000_000


async def main(files, repos):
    with tempfile.TemporaryDirectory() as scratch:
        project = make_project(Path(scratch) / "project", files)
        cold = [await first_warning_after_start(project) for _ in range(STARTS)]
        async with extension_in(project, Path(scratch) / "storage") as editor:
            opened = [await timed(first_warning(editor, project / f"block_{n}.py")) for n in range(STARTS)]
            await asyncio.sleep(5)  # a running server has indexed its project
            idle = [await timed(editor.ask("errorLink", line="")) for _ in range(REPEATS)]
            traceback = [(await report(editor, f"run {n}\n{programs.TRACEBACK}", "mat1"))[0] for n in range(REPEATS)]
            nan_log = (SAMPLES / "failed_run.log").read_text()
            nan = [await report(editor, f"run {n}\n{nan_log}", "attention-overflow") for n in range(REPEATS)]
            busy = await warnings_during_a_long_diagnosis(editor, project, Path(scratch) / "long.log")

    print(f"A project of {files} files. Median, slowest, and the median in empty requests.")
    rows = [
        ("empty request", idle, None),
        ("selected traceback to its page", traceback, REPORT_TARGET_SECONDS),
        ("selected NaN log to its page", [shown for shown, _ in nan], REPORT_TARGET_SECONDS),
        ("  and until the suspects have been filled in", [finished for _, finished in nan], None),
        ("first warning, the server's start included", cold, WARNING_TARGET_SECONDS),
        ("first warning, running server", opened, WARNING_TARGET_SECONDS),
        ("first warning, while a long log is read", busy, WARNING_TARGET_SECONDS),
    ]
    if repos:
        rows += [(name, seconds, ACTION_TARGET_SECONDS) for name, seconds in await code_actions(repos / "yolov5")]
    missed = False
    for name, seconds, target in rows:
        median = statistics.median(seconds)
        verdict = "" if target is None else f"{'within' if median <= target else 'OVER'} {target * 1000:.0f} ms"
        ratio = median / statistics.median(idle)
        print(f"{name:46}{median * 1000:8.1f} ms{max(seconds) * 1000:8.1f} ms{ratio:8.0f}x  {verdict}")
        missed |= target is not None and median > target
    return int(missed)


def make_project(folder, files):
    folder.mkdir()
    (folder / "pyproject.toml").touch()
    for number in range(files):
        # One file in ten has hand-written attention in fp16.
        plain = programs.BOTH_WARNINGS.replace("F.softmax(scores, dim=-1)", "scores").replace(".half()", "")
        text = programs.BOTH_WARNINGS if number < max(2 * STARTS, files // 10) else plain
        (folder / f"block_{number}.py").write_text(text)
    return folder


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def report(editor, text, expected):
    """Seconds until the page is there, and until it is complete. The editor's drawing of it is not counted."""
    started = time.perf_counter()
    diagnosis = await editor.ask("diagnose", text=text, atOnce=True)
    assert "<h1>" in (await editor.page(diagnosis)).html
    shown = time.perf_counter() - started
    assert expected in (await editor.finished_page(diagnosis)).html
    return shown, time.perf_counter() - started


async def first_warning(editor, file):
    editor.open(file.as_uri(), file.read_text())
    await editor.diagnostics(file.as_uri(), until=warned)


async def first_warning_after_start(project):
    started = time.perf_counter()
    async with extension_in(project) as editor:
        await first_warning(editor, project / "block_0.py")
        return time.perf_counter() - started


async def warnings_during_a_long_diagnosis(editor, project, log):
    with log.open("w") as stream:
        stream.writelines(f"step {step} | loss {2 + 1 / (step + 1):.6f} | lr 0.0003\n" for step in range(LOG_LINES))
    reading = asyncio.ensure_future(editor.ask("diagnose", paths=[log]))
    seconds = []
    for number in range(STARTS, 2 * STARTS):
        await asyncio.sleep(0.05)
        if not reading.done():
            seconds.append(await timed(first_warning(editor, project / f"block_{number}.py")))
    await reading
    return seconds


async def code_actions(project):
    """Seconds for each kind of request in train.py. An edit adds a line to `train`, and its check is not waited for."""
    uri, text = (project / "train.py").as_uri(), (project / "train.py").read_text("utf-8")
    line = text.count("\n", 0, re.search(r"(?m)^    callbacks\.run\(", text).start())
    cursor = span(line, 0)
    saves, bulbs, saves_after_edit, bulbs_after_edit = [], [], [], []
    async with extension_in(project) as editor:
        editor.open(uri, text)
        await editor.diagnostics(uri)
        await asyncio.sleep(SECONDS_TO_INDEX)
        places = [item.range for item in await editor.diagnostics(uri)] or [cursor]
        for number in range(STARTS):
            saves.append(await timed(editor.actions(uri, cursor, ["source.fixAll"])))
            bulbs.append(await timed(editor.actions(uri, places[number % len(places)])))
        for number in range(2 * STARTS):
            editor.edit(uri, f"    typed = {number}\n", cursor)
            await asyncio.sleep(SECONDS_FROM_KEY_TO_SAVE)
            waits, only = (bulbs_after_edit, None) if number % 2 else (saves_after_edit, ["source.fixAll"])
            waits.append(await timed(editor.actions(uri, cursor, only)))
    return [
        ("train.py: a save with nothing to fix", saves),
        ("  just after an edit", saves_after_edit),
        ("train.py: the light bulb", bulbs),
        ("  just after an edit", bulbs_after_edit),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--repos", type=Path)
    arguments = parser.parse_args()
    sys.exit(asyncio.run(main(max(arguments.files, 2 * STARTS), arguments.repos and arguments.repos.absolute())))
