"""Which source a traceback is followed into, what is left alone, and what the patch looks like."""

import json
import shutil
import subprocess
import sys

import pytest

from firstfault import diagnose_text
from firstfault.api.origins import add_origin
from firstfault_engine.model.report import Report

SCRIPT = 'import json\nsettings = json.load(open("s.json"))\nsteps = settings.get("n_step")\nrange(steps)'
SETTINGS = '{"n_steps": 3}'
WIDTH_ERROR = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x6 and 5x2)"


def crash(folder):
    return subprocess.run([sys.executable, "train.py"], cwd=folder, capture_output=True, text=True, check=False).stderr


def traceback_at(folder, error, line=-1):
    lines = (folder / "train.py").read_text().splitlines()
    number = range(1, len(lines) + 1)[line]
    frame = f'  File "/elsewhere/train.py", line {number}, in <module>\n    {lines[line].strip()}'
    return f"Traceback (most recent call last):\n{frame}\n{error}\n"


def cause_for(folder, script, error, line=-1):
    (folder / "train.py").write_text(script)
    return diagnose_text(traceback_at(folder, error, line), source=folder).cause


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "s.json").write_text(SETTINGS)
    return tmp_path


def test_the_chain_leads_from_the_origin_to_the_crash(job):
    cause = diagnose_text(crash(job), source=job).cause
    assert [(link.path, link.line) for link in cause.chain] == [("train.py", 3), ("s.json", 1), ("train.py", 4)]
    assert cause.origin.local_path == str(job / "train.py")
    assert cause.fix[0].startswith('Read "n_steps" in place of "n_step" at train.py:3')


def test_a_general_fix_that_says_the_same_as_the_specific_one_is_left_out(tmp_path):
    script = (
        "from peft import LoraConfig, get_peft_model\nfrom transformers import GPT2Config, GPT2LMHeadModel\n"
        'get_peft_model(GPT2LMHeadModel(GPT2Config()), LoraConfig(target_modules=["q_proj"]))'
    )
    cause = cause_for(tmp_path, script, "ValueError: Target modules {'q_proj'} not found in the base model.")
    assert ["train.py:3" in fix for fix in cause.fix if "all-linear" in fix] == [True]


@pytest.mark.skipif(not shutil.which("patch"), reason="needs the patch command")
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_patch_takes_the_diff_and_changes_nothing_else(job, newline):
    before = f"# größe\n{SCRIPT}".replace("\n", newline).encode()
    (job / "train.py").write_bytes(before)
    patch = diagnose_text(crash(job), source=job).cause.patch
    subprocess.run(["patch", "-p1", "--batch"], cwd=job, input=patch.encode(), capture_output=True, check=True)
    assert (job / "train.py").read_bytes() == before.replace(b'"n_step"', b'"n_steps"')
    assert crash(job) == ""


def test_a_stored_report_is_enough(job):
    stored = diagnose_text(crash(job)).model_dump_json()
    cause = Report.model_validate_json(stored).cause
    assert cause.origin is None
    add_origin(cause, job)
    assert cause.origin.line == 3


def test_source_that_changed_since_the_crash_gives_no_origin(job):
    log = crash(job)
    (job / "train.py").write_text(f"# a new line\n{SCRIPT}")
    assert diagnose_text(log, source=job).cause.origin is None


def test_a_file_outside_the_folder_is_not_read(job):
    inner = job / "project"
    inner.mkdir()
    (inner / "train.py").write_text(SCRIPT.replace("s.json", "../s.json"))
    cause = diagnose_text(crash(inner), source=inner).cause
    assert cause.patch is None
    assert "n_steps" not in cause.model_dump_json()


def test_a_link_out_of_the_folder_is_not_followed(job):
    inner = job / "project"
    inner.mkdir()
    (inner / "train.py").write_text(SCRIPT)
    (inner / "s.json").symlink_to(job / "s.json")
    assert "n_steps" not in diagnose_text(crash(inner), source=inner).cause.model_dump_json()


def test_merges_that_double_with_each_line_get_a_report(tmp_path):
    merges = "".join(f"a{n + 1}: &a{n + 1} {{<<: *a{n}, <<: *a{n}}}\n" for n in range(60))
    (tmp_path / "s.yaml").write_text(f"a0: &a0 {{}}\n{merges}")
    script = "import torch, yaml\nyaml.safe_load(open('s.yaml'))\ntorch.nn.Linear(5, 2)(torch.ones(4, 6))"
    assert cause_for(tmp_path, script, WIDTH_ERROR).id == "linear-shape-mismatch"


def test_a_fault_in_the_walk_costs_only_the_origin(job, monkeypatch):
    monkeypatch.setattr("firstfault_engine.fixes.repairs.offer_repair", lambda *_: 1 / 0)
    cause = diagnose_text(crash(job), source=job).cause
    assert (cause.location.line, cause.origin, cause.chain) == (4, None, [])


@pytest.mark.parametrize(("repository", "expected"), [("job", "train.py"), (".", "shelf.py")])
def test_a_file_outside_the_project_is_a_librarys(tmp_path, repository, expected):
    job = tmp_path / "job"
    job.mkdir()
    (tmp_path / repository / ".git").mkdir()
    (tmp_path / "shelf.py").write_text("def take():\n    return {}['a']")
    (job / "train.py").write_text(f"import sys\nsys.path.append({str(tmp_path)!r})\nimport shelf\nshelf.take()")
    assert diagnose_text(crash(job), source=job).cause.location.path.endswith(expected)


def test_cells_are_found_by_their_text(tmp_path):
    sources = [
        "%pip install torch\nimport torch",
        "# The model",
        "fc = torch.nn.Linear(5, 2)",
        "x = torch.ones(4, 6)\nfc(x)",
    ]
    cells = [{"cell_type": "markdown" if text[0] == "#" else "code", "source": text} for text in sources]
    (tmp_path / "book.ipynb").write_text(json.dumps({"cells": cells}, indent=1))
    log = (
        f"{'-' * 75}\nRuntimeError                              Traceback (most recent call last)\n"
        f"Cell In[17], line 2\n      1 x = torch.ones(4, 6)\n----> 2 fc(x)\n\n{WIDTH_ERROR}\n"
    )
    cause = diagnose_text(log, source=tmp_path).cause
    assert (cause.origin.path, cause.origin.cell, cause.origin.line) == ("book.ipynb", 3, 1)
    assert '+   "source": "fc = torch.nn.Linear(6, 2)"' in cause.patch


@pytest.mark.parametrize(
    "script",
    [
        "fc = torch.nn.Linear(7, 2)\nfc(torch.ones(4, 6))",  # not the message's numbers
        "a = torch.nn.Linear(5, 2)\nb = torch.nn.Linear(5, 2)\na(load()) + b(load())",  # either layer
        "fc = load()\nfc(torch.ones(4, 6))",
    ],
)
def test_no_origin_where_it_is_not_clear(tmp_path, script):
    cause = cause_for(tmp_path, f"import torch\nfrom somewhere import load\n{script}", WIDTH_ERROR)
    assert (cause.origin, cause.chain, cause.patch) == (None, [], None)


def test_no_patch_that_only_moves_the_error(tmp_path):
    script = "import torch\nfc = torch.nn.Linear(5, 2)\nfc(torch.ones(4, 6))\nfc(torch.ones(4, 5))"
    cause = cause_for(tmp_path, script, WIDTH_ERROR, line=-2)
    assert (cause.origin.line, cause.patch) == (2, None)


def test_the_jobs_code_is_never_run(tmp_path):
    script = f"import torch\nopen({str(tmp_path / 'ran')!r}, 'w')\ntorch.nn.Linear(5, 2)(torch.ones(4, 6))"
    assert cause_for(tmp_path, script, WIDTH_ERROR).origin
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "growth",
    [
        "x = 10 ** 10 ** 10, 'a' * 10**15, [0] * 10**15, list(range(10**18)), f'{1:999999999999}'",
        "x = 'ab'\nfor _ in range(99):\n    x = f'{x}{x}'",
        "x = [1]\nfor _ in range(99):\n    x = [*x, *x]",
        "x = 2\nwhile True:\n    x = x * x",
        "def f():\n    return f(), f()\nf()",
        "import math\nmath.prod(('a', 10**15)), round(1, -(10**12))",
        "x = (1,)\nfor _ in range(60):\n    x = (x, x)\n{x: 1}",
        "x, y = [1], [2]\nfor _ in range(6):\n    x, y = [x] * 900, [y] * 900\nz = x if unknown else y",
        "class A: pass\nfor _ in range(60):\n    class B(A): pass\n    class A(B, A): pass\nA().x",
        "m = torch.nn.ReLU()\nfor _ in range(60):\n    m = torch.nn.Sequential(m, m)\nm(torch.ones(1))",
        "m = torch.nn.ModuleList([torch.nn.ReLU()])\nfor _ in range(60):\n    m.extend(m)",
        "x = []\nx.append(x)\ntorch.tensor(x), x == x",
    ],
)
def test_code_that_would_never_end_gets_a_report(tmp_path, growth):
    cause = cause_for(tmp_path, f"import torch\n{growth}\ntorch.nn.Linear(5, 2)(torch.ones(4, 6))", WIDTH_ERROR)
    assert cause.id == "linear-shape-mismatch"


def test_a_projects_entry_can_name_the_operand(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.firstfault]\ncatalogue = ["shard.toml"]\n')
    (tmp_path / "shard.toml").write_text("""
        id = "shard-gone"
        category = "storage"
        title = "A shard is gone"
        mechanism = "It was deleted."
        sample = "ShardGone: no shard a"
        match = [{ text = "ShardGone", pattern = 'no shard (?P<shard>\\S+)' }]

        [[origin]]
        demand = "value"
        needs_proof = false
        when = ["value={{shard}}"]
        blame = ["value"]
        note = "the shard is named"
        fix = ["Name another shard at {{origin.place}}."]
    """)
    cause = cause_for(tmp_path, 'import store\nSHARD = "web-4"\nstore.fetch(SHARD)', "store.ShardGone: no shard web-4")
    assert (cause.origin.line, cause.fix) == (2, ["Name another shard at train.py:2."])
