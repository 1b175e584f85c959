import os
import shutil
import subprocess
import sys

import pytest

from firstfault.samples import SAMPLES


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Keeps the tests' results out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def firstfault():
    """Runs the command line as a user would, in a process of its own."""

    def run(*arguments, cwd=None, stdin=None, env=None):
        return subprocess.run(
            [sys.executable, "-m", "firstfault", *map(str, arguments)],
            cwd=cwd,
            input=stdin or "",
            env={**os.environ, **(env or {})},
            capture_output=True,
            encoding="utf-8",
            check=False,
        )

    return run


@pytest.fixture
def sample_project(tmp_path):
    """A copy of the bundled sample as a project of its own: model.py, train.py and failed_run.log."""
    return shutil.copytree(SAMPLES, tmp_path / "my project", ignore=shutil.ignore_patterns("__pycache__"))
