"""`firstfault lint` answers from its cache only when nothing that the answer rests on has changed."""

import json
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from firstfault.api import lint_cache
from firstfault.api.linting import Projects
from firstfault_rules import failures

MODEL = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        q = self.proj(x)
        return torch.softmax(q @ q.transpose(-2, -1), dim=-1) @ q
"""
TRAIN = """\
import torch, yaml
from model import Net
from local_settings import HALF

config = yaml.safe_load(open("config.yaml"))
net = Net()
if HALF:
    net.half()
net.to(getattr(torch, config["dtype"]))(torch.ones(2, 8))
"""
FILES = {
    "pyproject.toml": "",
    "requirements.txt": "torch>=2.4\n",
    ".gitignore": "local_settings.py\nspare.py\n",
    "model.py": MODEL,
    "train.py": TRAIN,
    "config.yaml": "dtype: float16\n",
    "local_settings.py": "HALF = False\n",
    "spare.py": MODEL + "Net().half()(torch.ones(2, 8))\n",
}


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(failures, "_may_cache", True)
    return tmp_path / "cache" / "firstfault" / "lint"


@pytest.fixture
def project(tmp_path, results):
    (folder := tmp_path / "project").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def lint(project, use_cache=True, **options):
    """Returns the result, and whether any file was checked for it."""
    checked = []
    result = Projects([project], **options).lint(lambda *counts: checked.append(counts), use_cache=use_cache)
    return result, bool(checked)


def test_a_second_run_checks_nothing_and_gives_the_same_with_its_edits(project):
    first, _ = lint(project)
    (project / "runs").mkdir()
    (project / "runs" / "train.log").write_text("loss 2.1\n")
    assert lint(project) == (first, False)
    assert first.findings[0].fixes[0].edits


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "dtype: float32\n"),  # of the same size
        ("model.py", "\n" + MODEL),
        ("train.py", None),
        ("new.py", FILES["spare.py"]),
        (".gitignore", "local_settings.py\n"),
        ("local_settings.py", "HALF = True \n"),  # ignored by git, and imported
        ("requirements.txt", "torch==1.9\n"),
        ("pyproject.toml", '[tool.firstfault]\nignore = ["attention-overflow"]\n'),
    ],
)
def test_a_change_is_seen_even_if_the_file_keeps_its_time(project, name, text):
    if name == "local_settings.py":
        (project / "train.py").write_text(TRAIN.replace('.to(getattr(torch, config["dtype"]))', ""))
    before, _ = lint(project)
    status = (project / (name if name in FILES else "model.py")).stat()
    if text is None:
        (project / name).unlink()
    else:
        (project / name).write_text(text)
        os.utime(project / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert lint(project)[0] == lint(project, use_cache=False)[0] != before


def test_a_module_that_appears_is_seen_though_git_ignores_it(project):
    (project / "local_settings.py").unlink()
    lint(project)
    (project / "local_settings.py").write_text("HALF = False\n")
    assert lint(project)[1]


def test_other_options_and_another_python_have_their_own_results(project, monkeypatch):
    lint(project)
    assert not lint(project, ignore=["attention-overflow"])[0].findings
    monkeypatch.setattr(sys, "version", "3.99")
    assert lint(project)[1]


def test_a_change_of_our_own_code_is_seen(project, tmp_path, monkeypatch):
    (rules := tmp_path / "rules").mkdir()
    monkeypatch.setattr("firstfault_rules.__path__", [*sys.modules["firstfault_rules"].__path__, str(rules)])
    (rules / "rule.py").write_text("LIMIT = 1\n")
    lint(project)
    (rules / "rule.py").write_text("LIMIT = 2\n")
    assert lint(project)[1]


def test_a_file_that_changes_during_the_run_is_checked_again(project):
    def edit(done, total):
        if done == total:
            (project / "model.py").write_text("")

    assert Projects([project]).lint(edit, use_cache=True).findings
    assert not lint(project)[0].findings


def test_a_damaged_result_is_passed_over(project, results):
    first, _ = lint(project)
    (file,) = results.iterdir()
    whole = file.read_text()
    odd = (json.dumps(json.loads(whole) | {key: [["_kind_of", [3], ""]]}) for key in ("inputs", "result"))
    for damaged in (whole[: len(whole) // 2], "[]", *odd):
        file.write_text(damaged)
        assert lint(project) == (first, True)


def test_results_are_private_and_few(project, results, monkeypatch):
    monkeypatch.setattr(lint_cache, "MAX_RESULTS", 2)
    for name in ("model.py", "train.py", "spare.py"):
        lint(project / name)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (results, *results.iterdir())]
    assert modes == [0o700, 0o600, 0o600] or os.name == "nt"
    assert len(modes) == 3


def test_nothing_is_stored_where_caches_are_forgone(project, results):
    failures.forgo_caches()
    assert lint(project)[0].findings
    assert not results.exists()


def test_the_command_stores_its_result_unless_told_not_to(project, results, firstfault):
    fresh = firstfault("lint", "--no-cache", cwd=project)
    assert not results.exists()
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: firstfault("lint", cwd=project), range(2)))
    (file,) = results.iterdir()
    stored = file.stat().st_ino
    runs.append(firstfault("lint", cwd=project))
    assert {(run.returncode, run.stdout) for run in runs} == {(1, fresh.stdout)}
    assert file.stat().st_ino == stored
