"""Programs from a grammar of real usage still run after every offered fix. bench/fixed_programs.py tries many more."""

import pytest
import torch

from firstfault_engine.analysis.rule import Rule
from firstfault_engine.model.findings import Fix, TextEdit
from rewrites.programs.checking import Checker, fix_ids, report
from rewrites.programs.projects import Project, Run, project

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 4), reason="the stand-in for CUDA asks autocast by device")

MODEL = """\
import torch
from torch import nn
class Model(nn.Linear):
    def __init__(self):
        super().__init__(12, 12)
    def forward(self, x, mask):
        return super().forward(x).sigmoid()
"""
SCRIPT = """\
import torch
from model import Model
model, x = Model().cuda().half(), torch.rand(2, 12).cuda().half()
with torch.autocast("cuda"):
    out = model(x, None)
    assert (out.dtype, out.softmax(-1).dtype) == (torch.float16, torch.float32)
torch.nn.BCELoss()(out, x).backward()
torch.save(model.state_dict(), "model.pt")
"""


def is_rare(script):
    """Whether it uses transformers or never updates its scaler. Few programs do, and some fixes are only for those."""
    return "transformers" in script or ("scaler.scale(" in script and "scaler.update()" not in script)


def test_no_fix_breaks_a_program(tmp_path):
    projects = {seed: project(seed) for seed in range(700)}
    chosen = {seed: made for seed, made in projects.items() if seed < 130 or is_rare(made.files["main.py"])}
    checker = Checker(tmp_path)
    reports = [report(seed, made, faults) for seed, made in chosen.items() if (faults := checker.faults_of(made))]
    print(*(f"{count:4} {name}" for name, count in checker.applied.most_common()), sep="\n")

    assert not reports, f"{len(reports)} programs fail. The first:\n{reports[0]}"
    assert [name for name in (*fix_ids(), "--fix", "--fix --unsafe-fixes") if not checker.applied[name]] == []
    assert checker.runs[True] > 0.7 * checker.runs.total()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("torch.nn.BCELoss", "    torch.nn.BCELoss", "BCELoss are unsafe to autocast"),
        ("model.state_dict()", "model.float().state_dict()", "saves float32 for float16"),
        ("torch.save", "torch.amp.GradScaler()\ntorch.save", "the pinned torch lacks torch.amp.GradScaler"),
        (".sigmoid()", ".float().sigmoid().to(x.dtype)", "in torch.float64 output is off"),
        (".sigmoid()", ".sigmoid() * 0.99", "in torch.float32 output is off"),
    ],
)
def test_the_check_finds_a_planted_wrong_fix(tmp_path, old, new, problem):
    def check(context):
        module = context.module
        if (start := module.text.find(old)) >= 0 and new not in module.text:
            edit = TextEdit(path=str(module.path), start=start, end=start + len(old), new_text=new)
            fix = Fix(id="planted", title="Planted", safety="safe", edits=[edit])
            context.report(module.tree.body[0], "Planted.", None, [fix])

    checker = Checker(tmp_path, [Rule(name="planted", summary="", explanation="", bad="", good="", check=check)])
    files = {"model.py": MODEL, "main.py": SCRIPT, "pyproject.toml": ""}
    faults = checker.faults_of(Project(files, [Run("main.py", on_cuda=True)], "model.py", pin=(2, 1, 2)))
    assert checker.runs == {True: 1}
    assert any(problem in fault.problem for fault in faults if fault.fix == "planted"), faults
