"""Overflow by size: long sums, running totals, products over a sequence, and areas."""

from textwrap import indent

import pytest
import torch

from firstfault_engine.analysis.text_edits import apply_edits
from lint.project import lint, marked_lines, rule_named, run

RULES = ["sum-overflow", "accumulator-half", "product-overflow", "area-overflow"]
PROGRAM = """\
import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.conv, self.norm = nn.Linear(8, 8), nn.Conv2d(8, 8, 1), nn.LayerNorm(8)
        self.summed, self.total = nn.CrossEntropyLoss(reduction="sum"), 0

    def forward(self, x, y, labels, loader):
{body}


def main(x, y, labels, loader):
    {call}
"""
CALLS = {
    "fp16": "Model().half()(x.half(), y.half(), labels.long(), loader)",
    "bf16": "Model().bfloat16()(x.bfloat16(), y.bfloat16(), labels.long(), loader)",
    "autocast": 'with torch.autocast("cuda"):\n        Model()(x.float(), y.float(), labels.long(), loader)',
    "unknown": "pass",
}
LINEAR = "q, k, v = self.proj(x).chunk(3, -1)\n"
EVERY_BATCH = "total = 0.0\nfor batch in loader:\n    "

# A line that ends in `# here` gets a warning, or a hint where the precision is unknown.
CASES = {
    "fp16": [
        "p = x.sigmoid()\ni = (p * y).sum(1)  # here\nreturn 2 * i / (p.sum(1) + y.sum(1) + 1)",
        "i = torch.sum(x * y, dim=loader)  # here\nu = torch.sum(x + y, dim=loader) - i\nreturn i / u.clamp_min(1)",
        "return (x - y).pow(2).sum() / len(x)  # here",
        "return (self.conv(x) - y).abs().sum()  # here",
        'with torch.autocast("cuda", enabled=loader):\n    return x.pow(2).sum()',
        "return self.conv(x).sigmoid().sum((2, 3))  # here",
        "return self.conv(x).relu().flatten(2).cumsum(-1)  # here",
        "return (labels > 0).to(x.dtype).sum()  # here",
        "return y.sum().long()  # here",
        "return -x.log_softmax(-1).gather(-1, labels).sum()  # here",
        'return F.cross_entropy(x, labels, reduction="sum" if loader else "none")  # here',
        "return self.summed(x, labels)  # here",
        'return F.cross_entropy(x, labels, reduction="none").sum()  # here',
        'return F.l1_loss(x, y, reduction="none").sum(), x.abs().sum()',
        "boxes = loader.box_cxcywh_to_xyxy(x)\nreturn boxes[:, 2:].prod(1)",
        "return sum(p.grad.norm() ** 2 for p in self.parameters())  # here",
        "return x.sum(), x.abs().mean(), x.abs().sum(-1), x.abs().float().sum(), (labels > 0).sum()",
        "return x.abs().sum(dtype=torch.float32), self.proj.weight.pow(2).sum(), x.abs().mean(-1).sum()",
        "return (x * y).sum(1) / y.sum(1)",
        "return x / x.pow(2).sum((2, 3), keepdim=True).sqrt()",
        'return F.cross_entropy(x.float(), labels, reduction="sum"), F.cross_entropy(x, labels)',
        "return torch.rand(64, 64).half().sum()",
        "out = torch.zeros_like(x)\nfor i in labels:\n    out[i] += x.sigmoid() * 10000  # here",
        "out = torch.zeros_like(x)\nfor i in labels:\n    out[i] += x.sigmoid()",
        "b, c, h, w = x.shape\nf = x.view(b, c, h * w)\nreturn f.bmm(f.transpose(1, 2)) / (c * h * w)  # here",
        "b, c, h, w = x.shape\nf = x.view(b, c, h * w)\nreturn f.bmm(f.transpose(1, 2) / (c * h * w))",
        "return (x.T @ x) / (x.size(0) - 1)  # here",
        "return x.pow(2).sum(1, keepdim=True) + y.pow(2).sum(1) - 2 * x @ y.T  # here",
        "x = F.normalize(x)\nreturn x.pow(2).sum(1, keepdim=True) - 2 * x @ x.T",
        "return x.transpose(-1, -2) @ y @ x",
        "w, h = x[:, 2] - x[:, 0], x[:, 3] - x[:, 1]\nreturn w * h  # here",
        "boxes = x\nreturn boxes[:, 2:].prod(1)  # here",
        "boxes = x.sigmoid()\nreturn (boxes[:, 2:] - boxes[:, :2]).prod(1)",
        "boxes = x / 640\nreturn boxes[:, 2] * 2, boxes.float()[:, 2:].prod(1)",
    ],
    "bf16": [
        EVERY_BATCH + "total += F.cross_entropy(self.proj(x), labels).detach()  # here",
        EVERY_BATCH + "total = total + self.proj(x).mean() * len(batch)  # here",
        EVERY_BATCH + "total += F.cross_entropy(self.proj(x), labels).item()",
        EVERY_BATCH + "total += labels.model(x).loss / 4",
        "self.total += self.proj(x).mean()  # here",
        "total = x.new_zeros(8)\nfor step in range(500):\n    total.add_(x)  # here",
        "total = x.new_zeros(8)\nfor step in range(8):\n    total.add_(x)",
        "total = torch.zeros(8)\nfor batch in loader:\n    total += x",
        "for batch in loader:\n    total = 0\n    total += x",
        "for batch in loader:\n    x = x + self.proj(x)",
        "return x.new_zeros(4).scatter_add_(0, labels, torch.ones_like(x))  # here",
        "return x.new_zeros(4).index_add_(0, labels, x), x.abs().sum()",
        "boxes = x\narea = (boxes[:, 2:] - boxes[:, :2]).prod(1)  # here\nreturn y / area",
    ],
    "autocast": [
        LINEAR + "kv = k.transpose(-2, -1) @ v  # here\nreturn q @ kv",
        LINEAR + 'kv = torch.einsum("nshd,nshv->nhdv", F.elu(k) + 1, v)  # here\nreturn q @ kv',
        LINEAR + "return q @ (k.transpose(-2, -1) @ (v / v.size(1)))",
        LINEAR + "return q @ (k.softmax(-2).transpose(-2, -1) @ v)",
        LINEAR + "return self.norm((q @ k.mT).softmax(-1) @ v)",
        LINEAR + "return (k.transpose(-2, -1) @ v) @ self.proj.weight",
        "a, b = self.proj(x).permute(loader), self.proj(y).permute(loader)\nreturn self.norm(a @ b)  # here",
        "return self.conv(x).sigmoid().sum()",
    ],
    "unknown": [
        "i = (x * y).sum()  # here\nreturn 2 * i / (x.sum() + y.sum())",
        "return x.abs().sum(), (x * y).sum() / y.sum()",
        EVERY_BATCH + "total += x",
        "k, v = x.relu(), y\nreturn x @ (k.transpose(-1, -2) @ v)  # here",
    ],
}


def findings_of(folder, files):
    return [finding for finding in lint(folder, files) if finding.rule in RULES]


@pytest.mark.parametrize(("mode", "body"), [(mode, body) for mode, bodies in CASES.items() for body in bodies])
def test_what_is_flagged(tmp_path, mode, body):
    source = PROGRAM.format(body=indent(body, " " * 8), call=CALLS[mode])
    severity = "hint" if mode == "unknown" else "warning"
    found = [(finding.line, finding.severity) for finding in findings_of(tmp_path, {"train.py": source})]
    assert found == [(line, severity) for line in marked_lines(source)]


@pytest.mark.parametrize("name", RULES)
def test_the_bad_example_goes_wrong_and_its_fix_cures_it(tmp_path, name):
    def result_of(source):
        torch.manual_seed(0)
        return run(source)["result"].float()

    rule = rule_named(name)
    wanted = result_of(rule.good)
    assert wanted.isfinite().all()
    assert not torch.allclose(result_of(rule.bad), wanted, rtol=0.1)
    [finding] = findings_of(tmp_path, {"train.py": rule.bad})
    cured = apply_edits(rule.bad, finding.fixes[0].edits)
    assert torch.allclose(result_of(cured), wanted, rtol=0.02)
    assert not findings_of(tmp_path, {"train.py": cured})


BOXES = "def box_area(boxes):\n    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])\n"


@pytest.mark.parametrize(("other", "place"), [("", ("boxes.py", 2)), ("box_area(x.float())", ("train.py", 4))])
def test_a_helper_that_others_give_fp32_is_warned_of_at_the_call(tmp_path, other, place):
    script = f"import torch\nfrom boxes import box_area\nx = torch.load('x')\nbox_area(x.half())\n{other}\n"
    [finding] = findings_of(tmp_path, {"boxes.py": BOXES, "train.py": script})
    assert (finding.path, finding.line) == (str(tmp_path / place[0]), place[1])


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("(x.square().sum() / len(x)).backward()", "safe"),
        ("return x.square().sum()", "unsafe"),
        ("return torch.lerp(x, y, x.square().sum())", "may need it in 16 bits"),
        ("return x.square().sum().type_as(y)", "cast back while it is still large"),
    ],
)
def test_the_upcast_is_safe_only_where_all_uses_take_fp32(tmp_path, body, outcome):
    source = f"import torch\ndef f(x, y):\n    x, y = x.half(), y.half()\n    {body}\n"
    [finding] = findings_of(tmp_path, {"train.py": source})
    offers = [fix.safety for fix in finding.fixes if fix.id == "upcast"] or [each.reason for each in finding.withheld]
    assert offers[0].endswith(outcome)
    assert (offers[0] == "safe") == (outcome == "safe")


def test_a_helper_is_found_through_a_package_that_shadows_its_modules(tmp_path):
    files = {
        "utils/__init__.py": "from .boxes import *\nfrom .dist import *\nfrom .ema import *\n",
        "utils/boxes.py": BOXES,
        "utils/dist.py": "from torch import distributed as dist\n",
        "utils/ema.py": "from torch import distributed as dist\n",
        "train.py": "import torch\nfrom utils import box_area\nbox_area(torch.load('x').half())\n",
    }
    assert [finding.severity for finding in findings_of(tmp_path, files)] == ["warning"]


EAGER = """\
import torch
def eager_attention_forward(q, k, v):
    return (q @ k.mT).softmax(-1) @ v
def main(config, x):
    {choice}
    attend = eager_attention_forward if config._attn_implementation == "eager" else config.other
    return attend(x.half(), x.half(), x.half())
"""


@pytest.mark.parametrize(("choice", "severity"), [("", "hint"), ("config._attn_implementation = 'eager'", "warning")])
def test_eager_attention_is_warned_of_only_where_it_is_chosen(tmp_path, choice, severity):
    findings = lint(tmp_path, {"train.py": EAGER.format(choice=choice)}, "attention-overflow")
    assert [finding.severity for finding in findings] == [severity]


@pytest.mark.parametrize(("ceiling", "count"), [("5e4", 0), ("1e9", 1)])
def test_a_clamp_caps_scores_only_if_fp16_holds_its_ceiling(tmp_path, ceiling, count):
    source = f"import torch\nq = torch.load('q').half()\n(q @ q.mT).clamp(max={ceiling}).softmax(-1)\n"
    assert len(lint(tmp_path, {"train.py": source}, "attention-overflow")) == count
