"""Faults as real projects write them. A line that ends in a rule's name gets its warning, and no other line does."""

import re

import pytest
import torch

from lint.fake_cuda import fake_cuda
from lint.project import lint, rule_named, run

HEAD = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
SOURCES = {
    "accumulator-half": """
def window(size, peak):
    weights = torch.load(size).half()
    weights = weights / weights.max() * peak
    weights[weights == 0] = weights[weights != 0].min()
    return weights
def stitch(tiles, is_weighted):
    canvas, count = torch.zeros(8, 8, dtype=torch.half), torch.zeros(8, 8, dtype=torch.half)
    steep, flat = window(4, 1000), window(4, 10)
    for at, tile in tiles:
        canvas[at] += tile * steep if is_weighted else tile  # accumulator-half
        canvas[at] += tile * flat
        canvas[at] += tile * (steep / 1000)
        count[at] += steep
""",
    "eps-underflow": """
def overlap(a, b):
    a, b = a.half(), b.half()
    both = (a * b).sum(1)
    first = both / (a.relu().sum(1) + 1e-16 + b.relu().sum(1) - both)  # eps-underflow
    return first, both / (a.relu().sum(1) + 1e-16 + 1), both / (a.relu().sum(1) + 1e-16 + (1 + b.exp()))
""",
    "log-underflow": """
def relax(logits, labels, temperature):
    p = (logits / temperature).softmax(-1)
    mixed = ((F.one_hot(labels, 9).float() + p) / 2).log()  # log-underflow
    return mixed, (p + (p == 0).float()).log(), ((p + 0.1) / 2).log()
""",
    "singular-gradient": """
def spread_loss(features, scales):
    loss = torch.sqrt(features**2 @ scales**2)  # singular-gradient
    return loss + torch.sqrt(features**2 @ scales**2 + 1e-6)
""",
    "mask-overflow": """
def attend(q, mask, bias):
    q = q.bfloat16()
    mask = mask.float()
    padding_mask = (1 - mask) * torch.finfo(mask.dtype).min
    bias = bias.float() + padding_mask
    causal_mask = torch.full((4, 4), torch.finfo(mask.dtype).min).triu(1)
    own_mask = (1 - mask.to(q.dtype)) * torch.finfo(q.dtype).min
    causal_mask.to(q.dtype), own_mask.to(q.dtype), bias.float()
    return F.scaled_dot_product_attention(q, q, q, bias.to(q.dtype))  # mask-overflow
""",
    "positions-half": """
class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.freqs = nn.Parameter(torch.linspace(1, 0.1, 8))
    def forward(self, t):
        angles = torch.einsum("n,f->nf", t.type(self.freqs.dtype), self.freqs)  # positions-half
        return angles * 2
with torch.autocast("cuda"):
    Rotary()(torch.load("t"))
""",
    "pretrained-half": """
from diffusers import AutoencoderKL
def make(name="stabilityai/sdxl-vae"):
    return AutoencoderKL.from_pretrained(name, torch_dtype=torch.float16)  # pretrained-half
make()
""",
    "bce-under-autocast": """
class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.bce = nn.BCELoss()
    def forward(self, p, t):
        with torch.autocast("cuda", enabled=False):
            F.binary_cross_entropy(p.float(), t)
        return self.bce(p.float(), t)  # bce-under-autocast
x = torch.rand(3)
with torch.autocast("cuda", dtype=torch.bfloat16):
    Loss()(x, x)
with torch.autocast("cpu"):
    F.binary_cross_entropy(x, x)
with torch.cuda.amp.autocast():
    F.binary_cross_entropy(x, x)  # bce-under-autocast
F.binary_cross_entropy(x, x)
""",
}


@pytest.mark.parametrize("rule", SOURCES)
def test_what_is_warned_of(tmp_path, rule):
    lines = (HEAD + SOURCES[rule]).splitlines()
    findings = lint(tmp_path, {"train.py": HEAD + SOURCES[rule]}, rule)
    warned = [lines[each.line - 1] for each in findings if each.severity == "warning"]
    assert warned == [line for line in lines if re.search(f"# {rule}$", line)]


def test_a_root_of_what_is_clamped_at_0_is_a_hint_where_no_loss_is_in_sight(tmp_path):
    source = HEAD + "def apart(a, b):\n    return (a - b).pow(2).sum(-1).clamp(0, 1e10).sqrt()\n"
    assert [each.severity for each in lint(tmp_path, {"parts.py": source}, "singular-gradient")] == ["hint"]


def test_a_vae_that_a_pipeline_may_upcast_is_left_alone(tmp_path):
    source = (
        HEAD + SOURCES["pretrained-half"] + "from diffusers import DiffusionPipeline\nDiffusionPipeline(vae=make())\n"
    )
    assert lint(tmp_path, {"train.py": source}, "pretrained-half") == []


def test_cuda_s_autocast_refuses_the_bad_example(tmp_path):
    rule = rule_named("bce-under-autocast")
    assert [each.rule for each in lint(tmp_path, {"bad.py": rule.bad, "good.py": rule.good})] == [rule.name]
    with fake_cuda():
        assert run(rule.good)["result"].dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            run(rule.bad)


@pytest.mark.parametrize(("precision", "found"), [("bf16-true", ["warning"]), ("32-true", [])])
def test_lightning_s_true_precision_is_the_default_dtype_in_forward(tmp_path, precision, found):
    source = f"""
        import lightning, torch
        class Model(torch.nn.Module):
            def forward(self, x):
                rates = 1 / 10000 ** (torch.arange(0, 64, 2) / 64)
                return x * torch.outer(torch.arange(4096) / 2, rates).cos()
        lightning.Fabric(precision="{precision}").setup(Model())(torch.randn(32))
        torch.outer(torch.arange(4096) / 2, 1 / 10000 ** (torch.arange(0, 64, 2) / 64)).cos()
    """
    assert [each.severity for each in lint(tmp_path, {"train.py": source}, "positions-half")] == found


def test_a_library_s_own_call_does_not_show_a_branch_to_be_dead(tmp_path):
    source = """
        import torch
        def pick(logits, in_logs=False):
            return logits.softmax(-1).log() if in_logs else logits
        class Codebook(torch.nn.Module):
            def forward(self, x):
                return pick(x.float()), x.dtype is torch.float16
    """
    files = {"kit/__init__.py": "", "kit/parts.py": source}
    assert [each.line for each in lint(tmp_path, files, "log-underflow")] == [4]
