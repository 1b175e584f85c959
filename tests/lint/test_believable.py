"""Warnings that were false in real repositories, each beside the nearest code that deserves one."""

import pytest

from lint.project import MODEL, lint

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


@pytest.mark.parametrize(
    ("loads", "use", "expected"), [(True, "", "hint"), (True, ".sum().backward()", "warning"), (False, "", "warning")]
)
def test_a_norm_in_a_checkpoint_that_is_halved_for_inference_is_a_hint(tmp_path, loads, use, expected):
    script = HEAD + "net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))\n"
    script += "net.load_state_dict(torch.load('net.pt'))\n" * loads + f"net.half()(torch.randn(4).half()){use}\n"
    assert severities(tmp_path, {"run.py": script}, "layernorm-half") == [expected]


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
