"""Code that a run does select keeps its warning, in whatever way the choice gets there."""

import pytest

from lint.project import MODEL, lint

NET = (
    MODEL
    + """
import functools, os, sys
class Net(nn.Module):
    def __init__(self, dim=8, kind="conv"):
        super().__init__()
        self.mix = Attention(dim) if kind == "attention" else nn.Linear(dim, dim)
    def forward(self, x):
        return self.mix(x)
def run(net, *rest):
    net.half()(torch.randn(2, 4, 8).half(), *rest)
"""
)
TABLE = "KINDS = {'a': Attention, 'b': nn.Identity}\ndef make(size='b'):\n    return KINDS[size]()\nmake()\n"
CHOICES = {
    "the main block": "if __name__ == '__main__':\n    run(Net(kind='attention'))",
    "a partial": "run(functools.partial(Net, 8, 'attention')())",
    "the environment": "run(Net(kind=os.environ.get('KIND', 'conv')))",
    "a key of the user's": "run(Net(kind=torch.load('settings.pt')['kind']))",
    "a checkpoint's options": "run(Net(kind=torch.load('settings.pt').kind))",
    "fire": "import fire\ndef main(kind='conv'):\n    run(Net(kind=kind))\nfire.Fire(main)",
    "a table's get": TABLE + "run(KINDS.get(sys.argv[1])())",
}


def severities(folder, files, rule="attention-overflow"):
    return [finding.severity for finding in lint(folder, files, rule)]


@pytest.mark.parametrize("name", CHOICES)
def test_a_layer_that_is_chosen_gets_a_warning(tmp_path, name):
    files = {"run.py": NET + CHOICES[name], "prepare.py": "def main(): ...\nmain()"}
    assert severities(tmp_path, files) == ["warning"]


def test_a_default_that_runs_outweighs_a_setting_of_the_same_name(tmp_path):
    files = {"run.py": NET.replace('"conv"', '"attention"') + "run(Net())", "deploy/pod.yaml": "kind: Pod"}
    assert severities(tmp_path, files) == ["warning"]


OPTION = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--flash', action='store_true')\n"


@pytest.mark.parametrize(
    ("test", "script", "launch", "expected"),
    [
        ("not flash", "run(Attention(), False)\nrun(Attention(), True)", "", "warning"),
        ("flash is None", "run(Attention(), None)\nrun(Attention(), torch.ones(4, 4))", "", "warning"),
        ("flash", OPTION + "run(Attention(), parser.parse_args().flash)", "", "warning"),
        ("flash", OPTION + "run(Attention(), parser.parse_args().flash)", "python run.py --flash", "hint"),
    ],
)
def test_a_fallback_that_some_call_takes_gets_a_warning(tmp_path, test, script, launch, expected):
    fused = f"        if {test}:\n            return nn.functional.scaled_dot_product_attention(q, k, v)\n"
    model = NET.replace("x):", "x, flash):", 1).replace("        return (q", fused + "        return (q")
    assert severities(tmp_path, {"run.py": model + script, "go.sh": launch}) == [expected]


LOSSES = """\
import torch
def accuracy(x): ...
{}
class Loss(torch.nn.Module):
    def forward(self, x):
        return -x.softmax(-1).log().sum()
"""


@pytest.mark.parametrize(
    ("decorator", "use", "exports", "expected"),
    [
        ("", "", "", "hint"),
        ("@criterion", "", "", "warning"),
        ("", "getattr(losses, input())", "", "warning"),
        ("", "kind = 'Other'\ngetattr(losses, kind)", "", "hint"),
        ("", "", "from .losses import *", "warning"),
    ],
)
def test_a_class_that_can_be_had_without_its_name_is_in_use(tmp_path, decorator, use, exports, expected):
    files = {
        "kit/__init__.py": exports,
        "kit/losses.py": LOSSES.format(decorator),
        "train.py": f"from kit import losses\nlosses.accuracy(1)\n{use}",
    }
    assert severities(tmp_path, files, "log-underflow") == [expected]


@pytest.mark.parametrize(
    ("scaler", "device", "expected"), [("", "cuda", "warning"), ("enabled=False", "cuda", "hint"), ("", "cpu", "hint")]
)
def test_only_a_scaler_at_work_shows_an_open_autocast_to_be_fp16(tmp_path, scaler, device, expected):
    script = f"torch.amp.GradScaler({scaler})\nwith torch.autocast('{device}', **torch.load('amp.pt')):\n"
    assert severities(tmp_path, {"run.py": MODEL + script + "    Attention()(torch.load('x.pt'))"}) == [expected]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("vae.to(dtype=half)", "", ["warning"]),
        ("", "vae.to(dtype=half)", []),
        ("vae.to(dtype=half)\nvae.float()", "", []),
    ],
)
def test_only_the_cast_that_sdxls_vae_encodes_under_counts(tmp_path, before, after, expected):
    script = f"import torch\nhalf = torch.float16\nvae = load()\n{before}\nvae.encode(x).sum().backward()\n{after}"
    assert severities(tmp_path, {"train_sdxl.py": script}, "pretrained-half") == expected


@pytest.mark.parametrize(("rest", "expected"), [("", ["warning"]), (", class_agnostic=True", [])])
def test_batched_nms_is_judged_whatever_its_boxes_are_called(tmp_path, rest, expected):
    script = f"import torch, mmcv\nb = torch.load('b.pt').half()\nmmcv.ops.batched_nms(b, s, i, settings{rest})"
    assert severities(tmp_path, {"run.py": script}, "area-overflow") == expected


def test_a_sign_that_the_labels_choose_bounds_nothing(tmp_path):
    loss = "import torch\ndef loss(x, y):\n    return torch.log(1 + torch.exp(torch.where(y > 0, -x, x))).mean()"
    assert severities(tmp_path, {"loss.py": loss}, "exp-overflow") == ["warning"]
