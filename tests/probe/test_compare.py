"""Is it the compiler?"""

import copy
import sys

import pytest
import torch
from torch import nn

from firstfault_probe import compare
from probe.helpers import Attention, nan
from probe.versions import needs_half


@needs_half
def test_a_layer_norm_s_nan_comes_from_the_cast_through_real_inductor(firstfault, tmp_path):
    torch.save(torch.randn(2, 768) * 1e5, tmp_path / "input.pt")
    done = firstfault("compare", "nn.LayerNorm(768)", "input.pt", "--python", sys.executable, cwd=tmp_path)
    rows = {tuple(line.split()[:2]): line.split()[2:] for line in done.stdout.splitlines()[1:7]}
    assert rows["fp16", "eager"] == rows["fp16", "compiled"] == ["1536", "0", "-"]
    assert all(float(rows[name, mode][2]) < 0.02 for name in ("fp32", "bf16") for mode in ("eager", "compiled"))
    assert "The cast is the cause" in done.stdout
    assert "eager gives the same NaN" in done.stdout
    assert done.returncode == 1


@needs_half
def test_a_module_can_come_from_a_file(firstfault, tmp_path):
    (tmp_path / "model.py").write_text("from torch import nn\nclass Block(nn.Linear): ...\n")
    arguments = ["model.py:Block(2, 2)", "{'input': torch.ones(2)}", "--backend", "eager", "--python", sys.executable]
    done = firstfault("compare", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1][:13]) == (0, "All six agree")


def wrong_backend(graph, _):
    return lambda *inputs: [output * 1.5 for output in graph(*inputs)]


def broken_backend(graph, _):
    raise OSError("no compiler here")


@pytest.mark.parametrize(
    ("gain", "backend", "verdict"),
    [
        (1, "eager", "agree"),
        (1, wrong_backend, "compiler"),
        (1e5, wrong_backend, "compiler"),
        (1, broken_backend, "undecided"),
        (1000, "eager", "precision"),
        (1e5, "eager", "cast"),
        (nan, "eager", "input"),
    ],
)
@needs_half
def test_the_verdict(gain, backend, verdict, capsys):
    comparison = compare(Attention(), torch.randn(2, 4, 8) * gain, backend=backend)
    assert comparison.verdict == verdict
    assert comparison.explanation in capsys.readouterr().out


def test_every_call_really_compiles():
    graphs = []
    for width in range(2, 6):
        compare(nn.Linear(width, 2), torch.ones(width), backend=lambda graph, _: graphs.append(graph) or graph)
    assert len(graphs) == 12


@needs_half
def test_the_caller_s_module_inputs_and_random_state_are_left_alone():
    module = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    inputs = torch.randn(3, 4)
    before = copy.deepcopy((module.state_dict(), inputs, torch.get_rng_state()))
    assert compare(module, inputs, backend="eager").verdict == "agree"
    torch.testing.assert_close((module.state_dict(), inputs, torch.get_rng_state()), before, rtol=0, atol=0)
    assert module.training


def test_inputs_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="does not run on these inputs in fp32"):
        compare(nn.Linear(2, 2), torch.ones(3))
