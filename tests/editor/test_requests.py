"""Diagnosis, pages and clicks, through a real LSP client."""

import asyncio
import json
import os
import shlex
from pathlib import Path

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.uris import to_fs_path

from editor import programs
from editor.client import extension_in, until
from lsp.helpers import ATTENTION, HALVED, warned

pytestmark = pytest.mark.asyncio


def line_at(place):
    return Path(place.path).read_text().split("\n")[place.line - 1]


async def test_a_report_leads_to_its_code_and_its_evidence(tmp_path):
    (tmp_path / "shapes.py").write_text(programs.SHAPES)
    notes = tmp_path / "notes.txt"
    notes.write_text("one\ntwo\n" + programs.TRACEBACK)
    async with extension_in(tmp_path) as editor:
        secret = "export HF_TOKEN=hf_" + "a1B2" * 9
        pasted = await editor.ask("diagnose", text=f"{secret}\n\ud83d\n{programs.TRACEBACK}", name="clipboard")
        assert pasted.report.cause.category == "shape"
        *_, own, library = await editor.buttons(pasted, "open")  # after the links from the origin
        assert line_at((await editor.click(pasted, own)).open) == "print(layer(torch.ones(2, 3)))"
        with pytest.raises(JsonRpcException, match="not on this machine"):
            await editor.click(pasted, library)
        kept = (await editor.click(pasted, (await editor.buttons(pasted, "evidence"))[0])).open
        assert line_at(kept).startswith("RuntimeError: mat1")
        assert "a1B2" not in Path(kept.path).read_text()

        selected = await editor.ask("diagnose", text=programs.TRACEBACK, origin={"path": notes, "line": 3})
        place = (await editor.click(selected, (await editor.buttons(selected, "evidence"))[0])).open
        assert (Path(place.path), place.line) == (notes, 8)

        assert (await editor.page(selected)).marks[0].line == 3  # the origin
        (tmp_path / "shapes.py").write_text("# moved down\n" + programs.SHAPES)
        assert (await editor.page(selected)).marks[0].line == 4


async def test_a_click_can_name_only_what_its_report_holds(sample_project):
    log, train = str(sample_project / "failed_run.log"), str(sample_project / "train.py")
    async with extension_in(sample_project) as editor:
        diagnosis = await editor.ask("diagnose", paths=[log])
        [apply] = await editor.buttons(diagnosis, "apply")
        for click in [
            {"action": "open", "path": train, "line": 1},
            {"action": "evidence", "source": train, "line": 1},
            {"action": "verify", "path": train, "line": 1},
            {**apply, "fix": "another"},
            {**apply, "line": 1},
        ]:
            with pytest.raises(JsonRpcException, match="not part of this report"):
                await editor.click(diagnosis, click)
        with pytest.raises(JsonRpcException, match="Invalid request: click"):
            await editor.click(diagnosis, {"action": "run"})


async def test_a_report_comes_before_its_suspects_and_a_search_outlives_its_server(sample_project, tmp_path_factory):
    storage = tmp_path_factory.mktemp("storage")
    async with extension_in(sample_project, storage) as editor:
        diagnosis = await editor.ask("diagnose", paths=["failed_run.log"], atOnce=True)
        assert (diagnosis.report.cause.id, diagnosis.report.suspects) == ("nan-loss", [])
        assert "attention-overflow" in (await editor.finished_page(diagnosis)).html

    file = storage / "history" / f"{diagnosis.id}.json"
    stored = json.loads(file.read_text())
    assert stored["report"]["suspects"]
    file.write_text(json.dumps({**stored, "awaits_search": True, "report": {**stored["report"], "suspects": []}}))
    async with extension_in(sample_project, storage) as editor:
        assert "Still looking" in (await editor.page(diagnosis)).html
        assert "attention-overflow" in (await editor.finished_page(diagnosis)).html


async def test_commands_are_quoted_and_need_trust(tmp_path):
    file = tmp_path / "-it's $(here).py"
    async with extension_in(tmp_path) as editor:
        typed = (await editor.ask("verifyFix", path=file, line=3, shell="/bin/zsh", python="/my env/python")).type
        assert shlex.split(typed.text) == ["firstfault", "verify", f"./{file.name}:3", "--python", "/my env/python"]
        assert typed.cwd == str(tmp_path)
        with pytest.raises(JsonRpcException, match="cannot be typed safely"):
            await editor.ask("probeFile", path=tmp_path / "two\nlines.py")
    async with extension_in(tmp_path, trusted=False) as editor:
        for request, params in [
            ("probeFile", {"path": file}),
            ("fixProject", {"path": file}),
            ("diagnose", {"job": "7"}),
        ]:
            with pytest.raises(JsonRpcException, match="untrusted workspace"):
                await editor.ask(request, **params)


async def test_the_whole_project_is_fixed_from_its_top_with_the_editors_assumption(tmp_path, tmp_path_factory):
    (tmp_path / "models").mkdir()
    async with extension_in(tmp_path) as editor:
        typed = (await editor.ask("fixProject", path=tmp_path / "models" / "model.py")).type
        assert (typed.text, typed.cwd) == ("firstfault lint . --fix", str(tmp_path))
        with pytest.raises(JsonRpcException, match="belongs to no project"):
            await editor.ask("fixProject", path=tmp_path_factory.mktemp("stray") / "model.py")
    async with extension_in(tmp_path, assumeFp16=True) as editor:
        assert (await editor.ask("fixProject", path=tmp_path)).type.text.endswith(" --fix --assume-fp16")


async def test_other_clients_diagnose_by_command(sample_project):
    async with extension_in(sample_project) as editor:
        answer = await editor.execute("firstfault.diagnose", {"text": programs.TRACEBACK})
        assert answer["report"]["schema"] == 1
        assert answer["report"]["cause"]["rank"] is None
        assert "mat1 and mat2" in answer["markdown"]

        await editor.execute("firstfault.showDiagnosis", "failed_run.log")
        [uri] = editor.shown
        assert "attention-overflow" in Path(to_fs_path(uri)).read_text()


async def test_unusable_input_gets_one_line(tmp_path):
    (tmp_path / "weights.log").write_bytes(bytes(range(256)) * 20 + bytes(4096))
    async with extension_in(tmp_path) as editor:
        for params, reason in [
            ({"text": " \n", "name": "clipboard"}, "the clipboard is empty"),
            ({"paths": ["gone.log"]}, "gone.log"),
            ({"paths": ["weights.log"]}, "weights.log"),
            ({"paths": 3}, "Invalid request: paths"),
            ({}, "Give text, paths or a job"),
        ]:
            with pytest.raises(JsonRpcException, match=reason) as refusal:
                await editor.ask("diagnose", **params)
            assert (refusal.value.code, refusal.value.message.count("\n")) == (-32803, 0)
        assert await editor.ask("history") == []


async def test_following_shows_progress_leaves_lint_free_and_can_be_cancelled(tmp_path):
    log = tmp_path / "run.log"
    log.write_text("step 1 | loss 2.0\n")
    async with extension_in(tmp_path) as editor:
        following = asyncio.ensure_future(editor.ask("follow", paths=[log]))
        [begun] = await until(lambda: editor.progress)
        assert begun.value["title"] == "Following run.log"
        uri = (tmp_path / "model.py").as_uri()
        editor.open(uri, ATTENTION + HALVED)
        assert warned(await editor.diagnostics(uri)) == ["attention-overflow"]
        editor.client.window_work_done_progress_cancel(types.WorkDoneProgressCancelParams(begun.token))
        assert await following is None
        assert editor.progress[-1].value["kind"] == "end"
        assert editor.noticed == []

        following = asyncio.ensure_future(editor.ask("follow", paths=[log]))
        await until(lambda: len(editor.progress) == 3)
        with log.open("a") as stream:
            stream.write(programs.TRACEBACK)
        assert (await following).report.cause.category == "shape"
        assert len(editor.noticed) == 1

        left_running = asyncio.ensure_future(editor.ask("follow", paths=[_quiet_log(tmp_path)]))
        await until(lambda: len(editor.progress) == 5)
        left_running.add_done_callback(lambda future: future.exception())
    # Leaving the block waited for the server to exit, which a following thread must not prevent.


def _quiet_log(folder):
    (folder / "quiet.log").write_text("step 1 | loss 2.0\n")
    return folder / "quiet.log"


async def test_history_outlives_the_server_and_spares_what_it_cannot_read(tmp_path):
    storage = tmp_path / "storage"
    async with extension_in(tmp_path, storage) as editor:
        for text in (programs.TRACEBACK, programs.TRACEBACK, "a later run\n" + programs.TRACEBACK):
            latest = await editor.ask("diagnose", text=text)
    stored = json.loads((storage / "history" / f"{latest.id}.json").read_text())
    fields = "version id time subject report command cwd log outcome as_rerun source first_line fixes applied"
    fields += " awaits_search masking"
    assert stored.keys() == set(fields.split())
    foreign = {"aa.json": json.dumps({**stored, "id": "aa", "version": 2}), "bb.json": '{"version": 1, "i'}
    for name, text in foreign.items():
        (storage / "history" / name).write_text(text)

    async with extension_in(tmp_path, storage) as editor:
        newest, oldest = await editor.ask("history")  # the same text twice is one diagnosis
        assert "came once before" in newest.detail
        assert "came once before" in (await editor.page(newest)).html
        await editor.ask("forget", id=oldest.id)
        assert [item.id for item in await editor.ask("history")] == [newest.id]
        await editor.ask("forget")
        assert await editor.ask("history") == []
    assert {file.name: file.read_text() for file in (storage / "history").iterdir()} == foreign


async def test_recent_logs_the_catalogue_and_the_sample(tmp_path):
    workspace = tmp_path / "workspace"
    names = ["slurm-7.out", "logs/rank0/stderr.log", "train_log.txt", "layout.txt", "model.py", ".venv/pip.log"]
    for age, name in enumerate(names):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(ATTENTION + HALVED)
        os.utime(workspace / name, (0, 1e9 - age))
    (workspace / "loop").symlink_to(workspace)
    os.mkfifo(workspace / "pipe.log")
    async with extension_in(workspace, tmp_path / "storage") as editor:
        assert [item.label for item in await editor.ask("recentLogs")] == names[:3]

        best, *_ = await editor.ask("catalogue", query="CUDA out of memory. Tried to allocate 2 GiB")
        assert best.group == "gpu-memory"
        assert "<h1>" in (await editor.ask("page", kind="entry", id=best.id, nonce="n")).html

        sample = await editor.ask("sample")
        diagnosis = await editor.ask("diagnose", paths=[sample.log], source=sample.folder)
        assert [suspect.finding.path for suspect in diagnosis.report.suspects] == [sample.model]
        own = await editor.ask("diagnose", text=Path(sample.log).read_text())
        assert "before, most recently" not in (await editor.page(own)).html
        assert await editor.ask("sample") == sample
        Path(sample.model).write_text("# my own changes\n")
        assert (await editor.ask("sample")).folder != sample.folder
        assert Path(sample.model).read_text() == "# my own changes\n"
