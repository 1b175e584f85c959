"""Each way of installing gives a command that works outside the checkout, with neither torch nor Node."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("installing")


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True, **options).stdout


def oldest_python():
    """Python 3.10 where this machine has it, since that is the oldest that the package promises."""
    for candidate in [shutil.which("python3.10"), *Path.home().glob(".pyenv/versions/3.10.*/bin/python")]:
        if candidate and subprocess.run([candidate, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return candidate
    return sys.executable


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(oldest_python(), "-m", "venv", folder)
    return folder


@pytest.mark.parametrize("way", ["folder", "wheel", "git"])
def test_an_installed_copy_runs_diagnoses_and_lints(environment, tmp_path, way):
    pip = [environment / "bin/python", "-m", "pip"]
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # through the sdist, which checks that too
    target = {"folder": ROOT, "wheel": next(tmp_path.glob("*.whl"), None), "git": f"git+{ROOT.as_uri()}"}[way]
    run(*pip, "uninstall", "--yes", "firstfault")
    run(*pip, "install", "--no-compile", target)
    assert "torch" not in run(*pip, "freeze")

    where = "from firstfault.samples import SAMPLES; print(SAMPLES)"
    samples = Path(run(environment / "bin/python", "-c", where, cwd=tmp_path).strip())
    assert samples.is_relative_to(environment)
    project = shutil.copytree(samples, tmp_path / "project")
    command = [environment / "bin/firstfault", "diagnose", "failed_run.log", "--source", ".", "--format", "json"]
    report = json.loads(subprocess.run(command, cwd=project, env={}, capture_output=True, check=False).stdout)
    assert report["cause"]["id"] == "nan-loss"
    assert report["suspects"][0]["finding"]["rule"] == "attention-overflow"

    (project / "job.py").write_text("sizes, index = [1, 2], 7\nsizes[index]\n")
    command = [
        environment / "bin/firstfault",
        "run",
        "--report",
        "run.json",
        "--",
        environment / "bin/python",
        "job.py",
    ]
    assert subprocess.run(command, cwd=project, env={}, capture_output=True, check=False).returncode == 1
    assert json.loads((project / "run.json").read_text())["cause"]["crash_state"]  # recorded inside the job
