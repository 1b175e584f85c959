import pytest

from rewrites.attention_cases import EXPRESSIBLE, INEXPRESSIBLE, LOOK_ALIKES, UNFIXABLE
from rewrites.helpers import (
    OVERFLOWING,
    assert_cures,
    execute,
    findings_in,
    fixed,
    model_source,
    offered,
    run,
    warnings_in,
)

RULE = "attention-overflow"
FIXABLE = EXPRESSIBLE | INEXPRESSIBLE


@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_sdpa_keeps_the_meaning(tmp_path, name):
    source = model_source(EXPRESSIBLE[name])
    [finding] = warnings_in(tmp_path, source, RULE)
    assert offered(finding, "sdpa")
    assert [(fix.id, fix.safety) for fix in finding.fixes[:2]] == [("sdpa", "unsafe"), ("fp32-attention", "safe")]
    assert_cures(source, fixed(tmp_path, source, RULE, "sdpa"))


@pytest.mark.parametrize("name", FIXABLE)
def test_fp32_scores_keep_the_meaning(tmp_path, name):
    source = model_source(FIXABLE[name])
    assert_cures(source, fixed(tmp_path, source, RULE, "fp32-attention"))


@pytest.mark.parametrize("name", INEXPRESSIBLE)
def test_sdpa_is_withheld(tmp_path, name):
    found = warnings_in(tmp_path, model_source(INEXPRESSIBLE[name]), RULE)
    assert found
    assert not any(offered(finding, "sdpa") for finding in found)


@pytest.mark.parametrize("name", UNFIXABLE)
def test_no_rewrite_where_fp32_scores_would_break_something(tmp_path, name):
    [finding] = warnings_in(tmp_path, model_source(UNFIXABLE[name]), RULE)
    assert not offered(finding, "sdpa")
    assert not offered(finding, "fp32-attention")


@pytest.mark.parametrize("matrix", ["self.matrix", "matrix.T"])
def test_a_matrix_given_to_the_constructor_is_no_activation(tmp_path, matrix):
    source = f"""\
import torch

class Mix(torch.nn.Module):
    def __init__(self, matrix):
        self.matrix = matrix

    def forward(self, x):
        matrix = self.matrix
        return (x @ {matrix}).softmax(-1)
"""
    assert not findings_in(tmp_path, source, RULE, assume_fp16=True)


@pytest.mark.parametrize(
    "stored", ["self.register_buffer('prior', prior)", "self.prior = torch.nn.Parameter(prior)", "self.prior = prior"]
)
def test_a_tensor_given_to_the_constructor_is_no_scale(tmp_path, stored):
    source = f"""\
import torch

class Weighted(torch.nn.Module):
    def __init__(self, prior):
        {stored}

    def forward(self, x):
        return (x @ x.mT * self.prior).softmax(-1) @ x

Weighted(torch.rand(5, 5).half())(torch.randn(2, 5, 8).half())
"""
    [finding] = warnings_in(tmp_path, source, RULE)
    assert offered(finding, "fp32-attention")
    assert not offered(finding, "sdpa")


@pytest.mark.parametrize(("shape", "is_offered"), [("5", False), ("5, 5", True)])
def test_sdpa_takes_no_mask_of_one_axis_from_another_file(tmp_path, shape, is_offered):
    script = f"import torch\nfrom model import attend\nattend(torch.randn(2, 5, 8).half(), torch.rand({shape}) > 0.5)\n"
    (tmp_path / "train.py").write_text(script)
    source = "def attend(x, keep):\n    return (x @ x.mT).masked_fill(~keep, float('-inf')).softmax(-1) @ x\n"
    [finding] = warnings_in(tmp_path, source, RULE)
    assert bool(offered(finding, "sdpa")) is is_offered


def test_sdpa_takes_keys_straight_from_a_convolution(tmp_path):
    source = """\
import torch

class NonLocal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.phi = torch.nn.Conv1d(4, 4, 1)

    def forward(self, x):
        return (x.permute(0, 2, 1) @ self.phi(x)).softmax(-1) @ x.permute(0, 2, 1)

torch.manual_seed(0)
result = NonLocal().half()(torch.randn(2, 4, 6).half())
"""
    after = fixed(tmp_path, source, RULE, "sdpa")
    assert execute(after)["result"].allclose(execute(source)["result"], atol=1e-2)


@pytest.mark.parametrize(("other", "count"), [("key_j", 1), ("self.att", 0), ("edge_weight", 0)])
def test_attention_over_the_edges_of_a_graph(tmp_path, other, count):
    source = f"""\
import torch
from torch_geometric.utils import softmax

class Conv(torch.nn.Module):
    def __init__(self):
        self.att = torch.nn.Parameter(torch.ones(8))

    def message(self, query_i, key_j, value_j, edge_weight, index):
        alpha = softmax((query_i * {other}).sum(dim=-1), index)
        return value_j * alpha.unsqueeze(-1)
"""
    found = findings_in(tmp_path, source, RULE, assume_fp16=True)
    assert [[fix.id for fix in finding.fixes] for finding in found] == [["fp32-attention"]] * count


def test_scores_may_be_returned_in_a_tuple_of_outputs(tmp_path):
    body = "s = q @ k.mT\noutputs = (s.softmax(-1) @ v, s) if self.rate else (v,)\noutputs += (v,)\nreturn outputs"
    source = model_source(body)
    after = fixed(tmp_path, source, RULE, "fp32-attention")
    assert all(new.equal(old) for new, old in zip(run(after), run(source), strict=True))
    assert all(output.isfinite().all() for output in run(after, "halved", OVERFLOWING))


def test_a_cast_that_another_branch_needs_still_widens(tmp_path):
    source = model_source("""
        if self.training:
            s = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
        else:
            s = q @ k.mT
        wide = bias.float()
        s = s.type_as(wide)
        s += wide * 1e6
        return s.softmax(-1).to(v.dtype) @ v
    """)
    after = fixed(tmp_path, source, RULE, "fp32-attention")
    assert run(after, "halved", training=True)[0].equal(run(source, "halved", training=True)[0])


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(tmp_path, name):
    assert not warnings_in(tmp_path, model_source(LOOK_ALIKES[name]), RULE)
