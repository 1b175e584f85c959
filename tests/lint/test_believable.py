"""Warnings that were false in real repositories, each beside the nearest code that deserves one."""

import pytest

from lint.project import MODEL, lint, verdict

HEAD = "import torch\nfrom torch import nn\n"


def severities(folder, files, rule):
    return [finding.severity for finding in lint(folder, files, rule)]


ONLY_IN_EVALUATION = MODEL.replace("        return", "        if self.training:\n            return v\n        return")
TRAINING = (
    HEAD + "import model\nnet = torch.load('net.pt')\nwith torch.autocast('cuda'):\n    y = net(x)\ny.backward()\n"
)
EVALUATION = "with torch.no_grad(), torch.autocast('cuda'):\n    net(x)\n"


@pytest.mark.parametrize(
    ("model", "script", "is_warned"),
    [(ONLY_IN_EVALUATION, TRAINING, False), (ONLY_IN_EVALUATION, TRAINING + EVALUATION, True), (MODEL, TRAINING, True)],
    ids=["trained", "evaluated too", "in both modes"],
)
def test_the_autocast_of_a_training_step_misses_what_only_evaluation_runs(tmp_path, model, script, is_warned):
    found = severities(tmp_path, {"model.py": model, "train.py": script}, "attention-overflow")
    assert ("warning" in found) == is_warned


BETWEEN_LAYERS = """
class Net(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).half())
net = Net(nn.Linear(4, 4), nn.LayerNorm(4))
net(torch.randn(4))
"""
HALVED = "net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))\nnet.half()(torch.randn(4).half())\n"
OF_DATA = "net = nn.LayerNorm(4)\nnet.half()(torch.randn(4).half())\n"


@pytest.mark.parametrize(("script", "if_trained"), [(HALVED, "hint"), (BETWEEN_LAYERS, "hint"), (OF_DATA, "warning")])
def test_trained_weights_decide_what_a_layer_hands_to_a_norm(tmp_path, script, if_trained):
    assert severities(tmp_path, {"run.py": HEAD + script}, "layernorm-half") == ["warning"]
    loading = "def load(net):\n    net.load_state_dict(torch.load('net.pt'))\n"
    assert severities(tmp_path, {"unrelated.py": loading}, "layernorm-half") == ["warning"]
    script = HEAD + "from unrelated import load\nload(None)\n" + script
    assert severities(tmp_path, {"run.py": script}, "layernorm-half") == [if_trained]


@pytest.mark.parametrize(
    "script",
    ["AutoTokenizer.from_pretrained('gpt2')\n" + HALVED, HALVED + "net.load_state_dict(w)\nnet(x).sum().backward()\n"],
)
def test_a_tokenizer_or_a_resumed_training_decides_no_sizes(tmp_path, script):
    assert severities(tmp_path, {"run.py": HEAD + script}, "layernorm-half") == ["warning"]


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("perplexity = (-(logps * mask).sum(-1) / mask.sum(-1)).exp()", []),
        ("score = (logps * mask).sum(-1)", ["warning"]),
        ("mean = (logps * mask).sum(-1) / mask.sum(-1)\nmargin = mean[0] - mean[1]", ["warning"]),
    ],
)
def test_a_mean_of_log_probabilities_is_exact_enough_until_it_is_compared(tmp_path, use, expected):
    script = HEAD + "logps = torch.randn(2, 9, 50).bfloat16().log_softmax(-1).gather(-1, ids)\nmask = ids > 0\n"
    assert severities(tmp_path, {"run.py": script + use}, "log-probs-half") == expected


DISTANCE = """
class Distance(nn.Module):
    def forward(self, a, b):
        losses = (a - b).pow(2).sum(-1).sqrt()
        return losses.mean()
"""


@pytest.mark.parametrize(("folder", "expected"), [("metrics", []), ("modules", ["warning"])])
def test_no_gradient_comes_back_to_a_folder_of_metrics(tmp_path, folder, expected):
    assert severities(tmp_path, {f"{folder}/distance.py": HEAD + DISTANCE}, "singular-gradient") == expected


FORECASTER = """
from transformers import PreTrainedModel
def spread(x):
    x = x.to(torch.float32)
    return (x - x.mean(dim=-1, keepdim=True)).square().mean(dim=-1, keepdim=True).sqrt()
class Net(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.first = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.ones(4))
    def forward(self, series, inputs_embeds):
        loss = (self.first(series) * spread({})).mean()
        return loss
"""


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("series[:, -8:]", []),
        ("self.first(series)", ["warning"]),
        ("series.float() * self.gain", ["warning"]),
        ("inputs_embeds", ["warning"]),
    ],
)
def test_the_spread_of_a_batch_needs_no_gradient(tmp_path, argument, expected):
    assert severities(tmp_path, {"net.py": HEAD + FORECASTER.format(argument)}, "singular-gradient") == expected


SWITCHED = """
class Net(nn.Module):
    def __init__(self, dim, mixes=False, kind="plain"):
        super().__init__()
        self.qkv = nn.Linear(dim, 3 * dim)
        self.mixes = mixes
        self.kind = kind
    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if {}:
            return v
        return (q @ k.mT).softmax(-1) @ v
"""
RUN = HEAD + "import model\nnet = model.Net(**torch.load('settings.pt'))\nwith torch.autocast('cuda'):\n    net(x)\n"
PACKAGE = {"setup.py": "setup()"}
SETTINGS = {
    "a flag that stays off": ("not self.mixes", {}, "hint"),
    "a keyword": ("not self.mixes", {"make.py": "import model\nmodel.Net(8, mixes=True)"}, "warning"),
    "a position": ("not self.mixes", {"make.py": "import model\nmodel.Net(8, True)"}, "warning"),
    "a computed value": ("not self.mixes", {"make.py": "settings = {'mixes': bool(input())}"}, "warning"),
    "an option": ("not self.mixes", {"make.py": "parser.add_argument('--mixes')"}, "warning"),
    "only a test": ("not self.mixes", {"tests/test_a_net.py": "import model\nmodel.Net(8, True)"}, "hint"),
    "a library's user": ("not self.mixes", PACKAGE, "warning"),
    "every configuration": ("self.mixes", {"conf/a.yaml": "mixes: true", "conf/b.yaml": "mixes: true"}, "hint"),
    "one of two": ("self.mixes", {"conf/a.yaml": "mixes: true", "conf/b.yaml": "dim: 8"}, "warning"),
    "one of two with the section": ("self.mixes", {"a/a.yaml": "net: {mixes: true}", "b/b.yaml": "net: {}"}, "warning"),
    "a text that nothing gives": ("self.kind != 'relative'", {}, "hint"),
    "a text that a script gives": ("self.kind != 'relative'", {"go.sh": "python run.py --kind relative"}, "warning"),
    "one of two conditions": ("self.kind in ('plain', 'wide') or x.ndim > 2", {}, "hint"),
    "no setting": ("x.ndim > 2", {}, "warning"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_branch_that_no_setting_selects_gets_a_hint(tmp_path, name):
    test, others, expected = SETTINGS[name]
    files = {"model.py": HEAD + SWITCHED.format(test), "run.py": RUN, **others}
    assert severities(tmp_path, files, "attention-overflow") == [expected]


@pytest.mark.parametrize(("fused", "expected"), [("torch.load('fused.pt')", "hint"), ("False", "warning")])
def test_a_fallback_gets_a_hint_unless_it_is_what_runs(tmp_path, fused, expected):
    choice = "        if self.fused:\n            return nn.functional.scaled_dot_product_attention(q, k, v)\n"
    script = f"from model import *\nnet = Attention().half()\nnet.fused = {fused}\nnet(torch.randn(2, 4, 8).half())\n"
    files = {"model.py": MODEL.replace("        return", choice + "        return"), "run.py": script}
    assert severities(tmp_path, files, "attention-overflow") == [expected]


FROM_REGISTRY = "import sys, timm\nnet = timm.create_model(sys.argv[1])\nwith torch.autocast('cuda'):\n    net(x)\n"
IMPORTED = {
    "by another script": ("", {"hub.py": "from zoo.nets import make"}, "hint"),
    "by a helper's function": (
        "import util\n",
        {"util.py": "def f():\n    from zoo import (\n nets,  # all\n)"},
        "warning",
    ),
    "by a configuration": ("import hydra\n", {"a.yaml": "_target_: zoo.nets.make"}, "warning"),
    "by a configuration that nothing reads": ("", {"a.yaml": "_target_: zoo.nets.make"}, "hint"),
}


@pytest.mark.parametrize("name", IMPORTED)
def test_a_model_out_of_view_is_one_that_the_script_imports(tmp_path, name):
    imports, others, expected = IMPORTED[name]
    files = {
        "zoo/nets.py": MODEL + "def make():\n    return Attention()\n",
        "own.py": "import timm\n@timm.register_model\ndef small(): ...\n",
        "run.py": HEAD + imports + FROM_REGISTRY,
    }
    assert severities(tmp_path, files | others, "attention-overflow") == [expected]


@pytest.mark.parametrize("path", ["tests/test_a_net.py", "test_half_model.py", "train_test.py"])
@pytest.mark.parametrize(("end", "expected"), [("test_half()", "warning"), ("", "hint")])
def test_a_test_gets_only_hints_unless_it_is_a_script(tmp_path, path, end, expected):
    script = MODEL + "def test_half():\n    Attention().half()(torch.randn(2, 4, 8).half())\n" + end
    assert severities(tmp_path, {path: script}, "attention-overflow") == [expected]


@pytest.mark.parametrize(("scores", "is_warned"), [("outputs", True), ("outputs['points']", False)])
def test_an_entry_of_a_supposed_output_may_be_in_fp32(tmp_path, scores, is_warned):
    loss = f"class Loss(nn.Module):\n    def forward(self, outputs):\n        return 1 / ({scores}.relu() + 1e-9)\n"
    assert (
        "warning" in severities(tmp_path, {"model.py": HEAD + loss, "train.py": TRAINING}, "eps-underflow")
    ) == is_warned


@pytest.mark.parametrize(("other", "expected"), [("bfloat16", "warning"), ("bool", "hint")])
def test_a_table_of_all_dtypes_offers_no_precision(tmp_path, other, expected):
    script = f"dtype = {{'a': torch.{other}, 'b': torch.float16}}[input()]\nAttention().to(dtype)(x.to(dtype))"
    assert verdict(tmp_path, script) == expected


@pytest.mark.parametrize(
    ("path", "exponent", "expected"),
    [("weigh.py", "x", "warning"), ("weigh.py", "-x / 2", "hint"), ("web-demos/weigh.py", "x", "hint")],
)
def test_a_softmax_of_distances_or_in_a_demo_gets_a_hint(tmp_path, path, exponent, expected):
    source = HEAD + f"def weigh(x):\n    e = torch.exp({exponent})\n    return e / e.sum()\n"
    assert severities(tmp_path, {path: source}, "exp-overflow") == [expected]


@pytest.mark.parametrize(("mode", "is_warned"), [("enable_grad", True), ("no_grad", False)])
def test_a_model_that_is_halved_to_be_evaluated_runs_no_loss(tmp_path, mode, is_warned):
    loss = "class Loss(nn.Module):\n    def forward(self, scores):\n        return 1 / (scores.relu() + 1e-9)\n"
    files = {
        "model.py": HEAD + loss,
        "check.py": HEAD + f"def check(net, x):\n    net.half()\n    with torch.{mode}():\n        net(x)\n",
        "train.py": HEAD + "import check, model\nnet = torch.load('net.pt')\nnet(x).backward()\ncheck.check(net, x)\n",
    }
    assert ("warning" in severities(tmp_path, files, "eps-underflow")) == is_warned


@pytest.mark.parametrize(("word", "expected"), [("kit.extra.KINDS", "warning"), ("extra", "hint")])
def test_a_table_in_a_module_that_nothing_loads_uses_no_class(tmp_path, word, expected):
    files = {
        "kit/__init__.py": "",
        "kit/nets.py": MODEL + "class Plain(nn.Module): ...\n",
        "kit/extra.py": "from kit.nets import Attention\nKINDS = {'a': Attention}\n",
        "run.py": HEAD + f"from kit.nets import Plain\nprint(Plain, '{word}')\n" + TRAINING.replace("import model", ""),
    }
    assert severities(tmp_path, files, "attention-overflow") == [expected]


@pytest.mark.parametrize(("kind", "expected"), [("plain", "hint"), ("mixing", "warning")])
def test_an_entry_of_a_table_that_no_setting_picks_gets_a_hint(tmp_path, kind, expected):
    table = "KINDS = {'plain': nn.Identity, 'mixing': Attention}\n"
    make = (
        f"class Net(nn.Sequential):\n    def __init__(self, kind='{kind}'):\n        super().__init__(KINDS[kind]())\n"
    )
    files = {"model.py": MODEL + table + make, "train.py": TRAINING}
    assert severities(tmp_path, files, "attention-overflow") == [expected]


@pytest.mark.parametrize(("vector", "expected"), [("x", "hint"), ("x.relu()", "warning"), ("(x - y)", "warning")])
def test_the_length_of_a_layers_output_is_seldom_zero(tmp_path, vector, expected):
    source = (
        HEAD + f"def size_loss(x, y):\n    x = nn.Linear(4, 4)(x)\n    return {vector}.pow(2).sum(-1).sqrt().mean()\n"
    )
    assert severities(tmp_path, {"losses.py": source}, "singular-gradient") == [expected]


@pytest.mark.parametrize(("widest", "lines"), [("torch.float32", []), ("torch.float16", [5])])
def test_a_dtype_is_followed_through_reduce(tmp_path, widest, lines):
    source = f"""\
        import torch
        from functools import reduce
        def rms_norm(x, scale):
            dtype = reduce(torch.promote_types, (x.dtype, scale.dtype, {widest}))
            return x * torch.rsqrt(torch.mean(x.to(dtype) ** 2, dim=-1, keepdim=True) + 1e-5)
        rms_norm(torch.load("x.pt").half(), torch.ones(8).half())
    """
    assert [found.line for found in lint(tmp_path, {"train.py": source}, "variance-overflow")] == lines


@pytest.mark.parametrize(
    ("result", "is_warned"),
    [
        ("t if t.dtype in (torch.float32, torch.float64) else t.float()", False),
        ("t.float() if t.dtype == torch.float16 else t", False),
        ("t if t.dtype != torch.float16 else t.float()", False),
        ("t.float() if t.dtype == torch.bfloat16 else t", True),
    ],
)
def test_a_test_of_the_dtype_counts_for_a_value_that_may_be_no_tensor(tmp_path, result, is_warned):
    source = f"""\
        import sys, numpy, torch
        def prepare(t):
            return {result}
        def box_area(boxes):
            boxes = prepare(boxes)
            return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        class Head(torch.nn.Module):
            def forward(self, boxes):
                return box_area(boxes if sys.argv[1] else numpy.zeros((1, 4)))
        Head()(torch.load("boxes.pt").half())
    """
    assert bool(lint(tmp_path, {"head.py": source}, "area-overflow")) == is_warned
