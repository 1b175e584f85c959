import gc
import os
import shutil
import subprocess
import sys

import pytest

from firstfault.samples import SAMPLES

# These take minutes. Started last, one of them would leave the other workers idle.
LONGEST_FIRST = (
    "tests/editor/",
    "tests/project/test_installing.py",
    "tests/probe/test_distributed.py",
    "tests/rewrites/test_programs.py",
    "tests/run/",
)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Keeps each file on one worker, so that its fixtures run once, and puts the longest files first."""
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in LONGEST_FIRST])


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection walks torch, transformers and all the tests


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
