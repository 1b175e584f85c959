"""What rules can ask of a value: its range, against torch's real results, and its terms, meaning, guard and origin."""

import random
from textwrap import dedent

import pytest
import torch

from firstfault_engine.analysis import operator_table as table
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.analysis.rule import Rule
from firstfault_engine.settings import Settings
from lint.project import lint, run, write

HEAD = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


def check_with(folder, source, check, others=None, **options):
    write(folder, {"main.py": HEAD + dedent(source), **(others or {})})
    rule = Rule("asking", "", "", "", "", check, **options)
    result = Linter(folder, [rule], Settings()).lint_paths([folder / "main.py"])
    assert result.skipped == []
    return result.findings


def results(folder, source, others=None):
    """The precision of each variable that the top level assigns."""
    found = {}

    def check(context):
        for statement in context.module.tree.body:
            for target in getattr(statement, "targets", ()):
                if hasattr(target, "id"):
                    found[target.id] = context.precision(target)

    check_with(folder, source, check, others)
    return found


METHODS = """
    neg abs square rsqrt reciprocal relu sqrt exp expm1 log log2 log10 log1p tanh atan erf sigmoid round floor ceil
    trunc sin cos sign tril triu
"""
REDUCTIONS = "sum mean amax amin prod var std"
FUNCTIONS = "relu6 softplus elu gelu silu logsigmoid softsign hardtanh normalize"
FORMS = [
    *(f"{{x}}.{name}()" for name in METHODS.split()),
    *(f"F.{name}({{x}})" for name in FUNCTIONS.split()),
    *(f"{{x}}.{name}(-1, keepdim=True).expand(4, 4)" for name in REDUCTIONS.split()),
    *(f"({{x}} {symbol} {{y}})" for symbol in "+-*/@"),
    *(f"({{x}} {symbol} {{c}})" for symbol in "+-*/"),
    *(f"({{x}} ** {power})" for power in (2, 3, 0.5, -0.5, -1, -2, 1.5, 0)),
    *"""({c} - {x}); ({c} / {x}); (-{x}); {x}.softmax(-1); {x}.log_softmax(0); {x}.clamp(min={c}); {x}.clamp(max={c})
    {x}.clamp(-2, 5); {x}.clamp_min({c}); {x}.clamp_max({c}); torch.maximum({x}, {y}); torch.min({x}, {y}); {x}.T
    torch.where({x} > 0, {x}, {y}); {x}.masked_fill({y} > 0, {c}); {x}.cumsum(0); torch.cat([{x}, {y}])[2:6]
    {x}.norm(dim=0, keepdim=True).expand(4, 4); torch.einsum('ij,kj->ik', {x}, {y}); ({x} > {y}).double()
    torch.add({x}, {y}, alpha=-3); F.dropout({x}, 0.5); F.pad({x}, (1, 0), value={c})[:, :4]; {x}.sum().expand(4, 4)
    F.elu({x}, 4.0); nn.Hardtanh(-3, 3)({x}); nn.ReLU()({x}); {x}.nan_to_num().clamp(-9, 9).long().double()
    {x}.sort()[0]; F.softplus({x}, beta=0.1); torch.outer({x}[0], {y}[0]); ({x}.sum(0) * {y})""".replace(
        "\n", ";"
    ).split(";"),
]
DATA = """
a = torch.randn(4, 4, dtype=torch.float64) * 4
b = torch.rand(4, 4, dtype=torch.float64)
c = torch.full((4, 4), -1.5, dtype=torch.float64)
d = torch.arange(16, dtype=torch.float64).view(4, 4)
"""


def test_real_results_lie_in_their_ranges(tmp_path):
    rng = random.Random(0)

    def expression(depth):
        if depth == 0:
            return rng.choice("abcd")
        parts = {"x": expression(depth - 1), "y": expression(rng.randrange(depth)), "c": rng.choice([-3, 0, 0.5, 2])}
        return rng.choice(FORMS).strip().format(**parts)

    lines = [f"v{number} = {expression(1 + number % 3)}" for number in range(1500)]
    source = DATA + "\n".join(lines)
    found = results(tmp_path, source)
    torch.manual_seed(0)
    real = run(HEAD + source)
    wrong, bounded = [], 0
    for line in lines:
        name = line.partition(" ")[0]
        bounds, values = found[name].range, real[name]
        values = values[values.isfinite()]
        slack = 1e-9 * (1 + values.abs())
        bounded += bounds.size < float("inf")
        if (values + slack < bounds.low).any() or (values - slack > bounds.high).any():
            wrong.append((line, bounds, values.min().item(), values.max().item()))
    assert not wrong, "\n".join(map(str, wrong))
    assert bounded > 700


def test_each_rule_of_a_range_names_an_operator():
    assert table.RANGES.keys() <= table.OPERATORS.keys()


ZEROS = {
    "x.relu()": "exact",
    "(x > 0).half().sum(-1)": "exact",
    "x.norm(dim=-1)": "exact",
    "x - x.mean()": "exact",
    "x.clamp(min=0)": "exact",
    "x.softmax(-1)": "underflow",
    "x.exp().sum(-1)": "underflow",
    "1 - x.sigmoid()": "underflow",
    "x.relu() + 1e-8": "exact",
    "x.relu().float() + 1e-8": "never",
    "(x.relu().float() + 1e-8).half()": "exact",
    "x.relu() + 1e-4": "never",
    "x.exp() + 1": "never",
    "x.softmax(-1).sum(-1)": "never",
    "F.elu(x) + 2": "never",
    "x + x.flip(0)": "unknown",
}
TERMS = {
    "x.sum()": ("long", None),
    "x.sum((2, 3))": ("long", None),
    "x.sum(-1)": ("unknown", None),
    "torch.ones(2, 512, 512).sum((1, 2))": ("long", 512 * 512),
    "torch.ones(2, 4).sum()": ("short", 8),
    "nn.Linear(4, 4)(x).sum(-1)": ("short", None),
    "nn.Linear(4, 4)(x).sum(-2)": ("long", None),
    "nn.Conv2d(4, 4, 1)(x).sum(1)": ("short", None),
    "nn.Conv2d(4, 4, 1)(x).flatten(2).sum(-1)": ("long", None),
    "nn.Conv2d(4, 4, 1)(x).view(n, 4, -1).sum(2)": ("long", None),
    "x @ x.transpose(-2, -1)": ("short", None),
    "x.transpose(-2, -1) @ x": ("long", None),
    "torch.einsum('bnd,bne->bde', x, x)": ("long", None),
    "torch.einsum('bid,bjd->bij', x, x)": ("short", None),
}
MEANINGS = {
    "torch.arange(n)[None] + 2": "positions",
    "(x != 0).long().cumsum(-1) - 1": "positions",
    "10000 ** (torch.arange(n) / n)": "frequencies",
    "torch.arange(0, n, 2)": "positions",
    "boxes[:, 2:] - boxes[:, :2]": "pixels",
    "(boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])": "areas",
    "boxes / n": None,
    "pred_boxes": None,
    "timesteps[:, None].float()": "timesteps",
    "nn.Linear(1, 4)(timesteps)": None,
    "x.log_softmax(-1).gather(-1, n).sum(-1)": "log-probabilities",
}
INPUTS = "x, n, boxes, timesteps = torch.load('batch')\nx = x.half()\npred_boxes = x.sigmoid()\n"


@pytest.mark.parametrize(
    ("expected", "read"),
    [
        (ZEROS, lambda found: found.range.zero),
        (TERMS, lambda found: (found.facts.terms.length, found.facts.terms.number)),
        (MEANINGS, lambda found: found.facts.meaning),
    ],
    ids=["zero", "terms", "meaning"],
)
def test_what_is_known_of_a_value(tmp_path, expected, read):
    found = results(tmp_path, INPUTS + "\n".join(f"v{at} = {text}" for at, text in enumerate(expected)))
    assert {text: read(found[f"v{at}"]) for at, text in enumerate(expected)} == expected


@pytest.mark.parametrize(
    "change",
    [
        "for _ in range(n):\n    y = y + 1",
        "while n:\n    y += 1",
        "y[0] = x",
        "y.mul_(x)",
        "nn.init.normal_(y)",
        "torch.mul(x, 2, out=y)",
        "y.data = x",
    ],
)
def test_bounds_do_not_outlast_a_change(tmp_path, change):
    found = results(tmp_path, f"{INPUTS}y = x.tanh()\nbefore = y * 1\n{change}\nafter = y")
    assert found["before"].range.is_within(1)
    assert not found["after"].range.is_within(1e9)


def test_facts_cross_functions_modules_and_files(tmp_path):
    parts = """
        import torch

        class Head(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("steps", torch.arange(4096).float())
                self.weigh = torch.nn.Softmax(-1)

            def forward(self, x):
                return self.weigh(x), x.norm(dim=-1) + 1e-9, self.steps * 2, torch.finfo(x.float().dtype).max
    """
    seen = {}

    def check(context):
        seen.update({each.name: each for each in context.operations("log", "rsqrt", "cos", "fill")})

    source = """
        from parts import Head
        x = torch.load("x").half()
        p, size, steps, top = Head().half()(x)
        p.view(-1).log(), size ** -0.5, torch.cos(steps), x.fill_(top)
    """
    check_with(tmp_path, source, check, {"parts.py": parts})
    assert seen["log"].operands[0].facts.made_by == "softmax"
    guard = seen["rsqrt"].operands[0].facts.guard
    assert (guard.eps, guard.place.path.name, guard.zero, guard.precision.dtype) == (1e-9, "parts.py", "exact", "fp16")
    steps = seen["cos"].operands[0].facts
    assert (steps.meaning, steps.range.high, steps.rounded.origin.kind) == ("positions", 8192, "module")
    assert seen["fill"].operands[1].facts.limit[:2] == ("max", "fp32")


@pytest.mark.parametrize(
    ("setting", "dtype"),
    [
        ("y = x.bfloat16()", "bf16"),
        ("y = nn.Linear(4, 4).to(torch.bfloat16)(x)", "bf16"),
        ("with torch.autocast('cuda', dtype=torch.bfloat16):\n    y = x @ x", "bf16"),
        ("y = x.to({'a': torch.float16, 'b': torch.bfloat16, 'c': torch.float32}[input()])", "fp16"),
        (
            "kind = torch.float32\nif input():\n    kind = torch.float16\n"
            "elif input():\n    kind = torch.bfloat16\ny = x.to(kind)",
            "fp16",
        ),
    ],
)
def test_bf16_warns_only_for_a_rule_that_it_harms(tmp_path, setting, dtype):
    source = f"x = torch.randn(4, 4)\n{setting}\ny.cos()\ny.float().cos()"
    seen = []

    def check(context):
        for each in context.operations("cos"):
            seen.append((each.result.dtype, each.result.can_be_bf16))
            context.report(each.node, "found", each.result)

    (finding,) = check_with(tmp_path, source, check, bf16_harms=True)
    assert seen == [(dtype, True), ("fp32", False)]
    assert finding.severity == "warning"
    assert dtype in finding.related[0].message
    assert len(check_with(tmp_path, source, check)) == (dtype == "fp16")


@pytest.mark.parametrize(
    ("value", "is_warned"),
    [
        ("x.clamp(-1e9, 1e9)", True),
        ("x.tanh() * 1e5", True),
        ("torch.ones(4)", True),
        ("F.hardtanh(x)", False),
        ("squash(x)", False),
        ("x / x.abs().amax(-1, keepdim=True).clamp(min=1)", False),
    ],
)
def test_rules_agree_on_what_is_bounded(tmp_path, value, is_warned):
    source = f"""
        def squash(x):
            return 2 * x.sigmoid() - 1

        x = torch.load("x").float()
        h = ({value}).half()
        h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6), F.layer_norm(h, (4,))
    """
    warned = {each.rule for each in lint(tmp_path, {"main.py": HEAD + dedent(source)}) if each.severity == "warning"}
    assert warned == ({"variance-overflow", "layernorm-half"} if is_warned else set())


def test_a_cast_leaves_the_dtype_of_its_input(tmp_path):
    found = results(tmp_path, "x = torch.load('x')\nh = x.half()\nback = h.type(x.dtype)")
    assert (found["h"].dtype, found["back"].dtype) == ("fp16", "unknown")


def test_a_length_is_no_tensor_in_16_bits(tmp_path):
    source = """
        import numpy as np

        def table(count, width):
            rates = torch.exp(-np.log(1000) / (width // 2) * torch.arange(width // 2))
            return (torch.arange(count)[:, None] * rates).sin()
    """
    assert lint(tmp_path, {"main.py": HEAD + dedent(source)}, "positions-half") == []


def test_the_trail_names_each_function_once(tmp_path):
    source = """
        class Wrap(nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner

            def forward(self, x):
                if x.ndim:
                    return self.inner(x)

        def attend(x):
            return (x @ x.mT).softmax(-1) @ x

        def main():
            x = torch.load("x").half()
            Wrap(Wrap(attend))(x)

        main()
    """
    (finding,) = lint(tmp_path, {"main.py": HEAD + dedent(source)}, "attention-overflow")
    assert [step.message for step in finding.related[1:]] == [
        "called from here",
        "called from main",
        "called from Wrap.forward",
    ]
