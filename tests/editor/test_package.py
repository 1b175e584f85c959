"""The .vsix as a program of its own, with no editor."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from editor.client import extension_in
from editor.code_server import PROJECT
from firstfault import __version__

pytestmark = [pytest.mark.editor, pytest.mark.xdist_group("editor")]


@pytest.fixture(scope="module")
def unpacked(vsix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vsix")
    with zipfile.ZipFile(vsix) as package:
        package.extractall(folder)
    return folder / "extension"


def test_it_carries_every_python_and_nothing_of_the_machine_that_built_it(unpacked):
    cores = " ".join(file.name for file in (unpacked / "python/libraries/pydantic_core").glob("_pydantic_core.*"))
    assert all(f"3{minor}-" in cores for minor in range(10, 16))
    zstd = " ".join(file.name for file in (unpacked / "python/libraries/backports/zstd").glob("_zstd.*"))
    assert all(f"3{minor}-" in zstd for minor in range(10, 14))
    assert json.loads((unpacked / "package.json").read_text())["version"] == __version__
    assert "../docs/images" not in (unpacked / "readme.md").read_text()
    files = (file for file in unpacked.rglob("*") if file.is_file())
    assert [file for file in files if os.fsencode(PROJECT / "build") in file.read_bytes()] == []


@pytest.mark.asyncio
async def test_it_serves_from_its_own_libraries_whatever_the_workspace_holds(unpacked, sample_project, monkeypatch):
    for name in ("json", "pydantic", "pygls", "firstfault", "sitecustomize", "click"):
        (sample_project / f"{name}.py").write_text("raise SystemExit(9)")
    monkeypatch.setenv("PYTHONPATH", str(sample_project))
    command = [sys.executable, "-I", "-S", str(unpacked / "python" / "entry.py"), "server"]
    async with extension_in(sample_project, command=command) as editor:
        diagnosis = await editor.ask("diagnose", paths=["failed_run.log"])
    assert [suspect.finding.rule for suspect in diagnosis.report.suspects] == ["attention-overflow"]


def test_it_runs_a_job_whose_python_has_no_firstfault(unpacked, tmp_path):
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare/bin/python"
    (tmp_path / "job.py").write_text("sizes, index = [1, 2], 7\nsizes[index]\n")
    command = [python, "-I", "-S", unpacked / "python/entry.py", "run", "--report", "run.json", "--", python, "job.py"]
    assert subprocess.run(command, cwd=tmp_path, env={}, capture_output=True).returncode == 1
    assert json.loads((tmp_path / "run.json").read_text())["cause"]["crash_state"]  # recorded inside the job


def test_an_interpreter_without_libraries_is_refused_in_one_line(unpacked, tmp_path):
    entry = shutil.copy(unpacked / "python" / "entry.py", tmp_path)
    result = subprocess.run([sys.executable, "-I", "-S", entry, "--which-python"], capture_output=True, text=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("this build of firstfault has no libraries for CPython 3.")
