"""optimizer-half, missing-grad-scaler and clip-before-unscale."""

import pytest

from firstfault_engine.analysis.text_edits import apply_edits
from lint.project import lint, marked_lines, rule_named, run, warned_lines

HEAD = """\
        import torch
        from torch import nn
        from torch.nn.utils import clip_grad_norm_

        model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(2, 4)
"""
OPTIMIZER = {
    "halved after the optimizer is made": """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # here
        model.half()
        optimizer.step()
    """,
    "groups": """
        model.half()
        decay = [p for name, p in model.named_parameters() if "bias" not in name]
        torch.optim.AdamW([{"params": decay}])  # here
    """,
    "a Trainer on weights loaded in fp16": """
        from transformers import AutoModel, Trainer
        Trainer(model=AutoModel.from_pretrained("gpt2", torch_dtype=torch.float16)).train()  # here
    """,
    "halved only for export": """
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.step()
        model.half()
    """,
    "frozen part in fp16": """
        model[0].half()
        torch.optim.Adam(p for p in model.parameters() if p.requires_grad).step()
    """,
    "trained parameters upcast": """
        model.half()
        for p in model.parameters():
            if p.requires_grad:
                p.data = p.data.float()
        torch.optim.Adam(model.parameters()).step()
    """,
    "master weights": """
        masters = [p.detach().float() for p in model.half().parameters()]
        torch.optim.Adam(masters).step()
    """,
    "wrapped": """
        from apex.fp16_utils import FP16_Optimizer
        FP16_Optimizer(torch.optim.Adam(model.half().parameters())).step()
    """,
    "upcast by diffusers": """
        from diffusers.training_utils import cast_training_params
        cast_training_params([model.half()])
        torch.optim.Adam(model.parameters()).step()
    """,
    "adapters": """
        from peft import get_peft_model
        torch.optim.Adam(get_peft_model(model.half(), None).parameters()).step()
    """,
}
SCALER = {
    "model out of view": """
        def train(net, loader, optimizer, criterion):
            for batch, target in loader:
                with torch.cuda.amp.autocast():
                    output = net(batch)
                loss = criterion(output.float(), target) / 4
                loss.backward()  # here
                optimizer.step()
    """,
    "scaler made and forgotten": """
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
        with torch.autocast("cuda"):
            loss = model(x).mean()
        loss.backward()  # here
        optimizer.step()
    """,
    "scaler if there is one": """
        def train(optimizer, scaler=None):
            with torch.autocast("cuda", enabled=scaler is not None):
                loss = model(x).mean()
            if scaler is not None:
                scaler.scale(loss).backward()
            else:
                loss.backward()
                optimizer.step()
    """,
    "scaled by hand": """
        with torch.autocast("cuda"):
            loss = model(x).mean()
        (loss * 1024).backward()
        torch.optim.Adam(model.parameters()).step()
    """,
    "bf16": """
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).mean()
        loss.backward()
        torch.optim.Adam(model.parameters()).step()
    """,
    "only the teacher is under autocast": """
        with torch.no_grad(), torch.autocast("cuda"):
            target = nn.Linear(4, 1)(x)
        (model(x) - target).mean().backward()
        torch.optim.Adam(model.parameters()).step()
    """,
    "detached": """
        with torch.autocast("cuda"):
            features = nn.Linear(4, 4)(x)
        model(features.detach().float()).mean().backward()
        torch.optim.Adam(model.parameters()).step()
    """,
    "accelerate": """
        from accelerate import Accelerator
        accelerator = Accelerator(mixed_precision="fp16")
        with accelerator.autocast():
            loss = model(x).mean()
        accelerator.backward(loss)
        torch.optim.Adam(model.parameters()).step()
    """,
}
CLIPPING = {
    "unscaled too late": """
        def step(self, loss):
            self.scaler.scale(loss).backward()
            if self.limit:
                clip_grad_norm_(model.parameters(), self.limit)  # here
            self.scaler.unscale_(self.optimizer)
            self.scaler.step(self.optimizer)
    """,
    "unscaled in a helper": """
        def prepare(scaler, optimizer):
            scaler.unscale_(optimizer)
        def step(scaler, optimizer, loss):
            scaler.scale(loss).backward()
            prepare(scaler, optimizer)
            clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
    """,
    "in the branch without a scaler": """
        def step(scaler, optimizer, loss):
            if scaler:
                scaler.scale(loss).backward()
            else:
                loss.backward()
                clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
    """,
    "threshold scaled instead": """
        def step(scaler, optimizer, loss):
            scaler.scale(loss).backward()
            clip_grad_norm_(model.parameters(), scaler.get_scale())
            scaler.step(optimizer)
    """,
    "scaler switched off": """
        scaler, optimizer = None, None
        scaler = torch.amp.GradScaler(enabled=False)
        scaler.scale(model(x)).backward()
        clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
    """,
}
CASES = {"optimizer-half": OPTIMIZER, "missing-grad-scaler": SCALER, "clip-before-unscale": CLIPPING}


@pytest.mark.parametrize(("rule", "name"), [(rule, name) for rule in CASES for name in CASES[rule]])
def test_where_it_warns(tmp_path, rule, name):
    source = HEAD + CASES[rule][name]
    assert warned_lines(tmp_path, source, rule) == marked_lines(source)


@pytest.mark.parametrize("name", CASES)
def test_only_the_bad_example_is_flagged(tmp_path, name):
    rule = rule_named(name)
    assert [finding.rule for finding in lint(tmp_path, {"train.py": rule.bad}, name)] == [name]
    assert lint(tmp_path, {"train.py": rule.good}) == []


def test_adam_ruins_fp16_parameters():
    rule = rule_named("optimizer-half")
    assert run(rule.bad)["result"].isnan().any()
    assert run(rule.good)["result"].isfinite().all()


@pytest.mark.parametrize(
    ("rate", "severities", "least", "most"),
    [(1e-5, ["warning"], 0.1, 0.2), (5e-5, ["hint"], 0.4, 0.7), (1e-3, [], 0.99, 1)],
)
def test_a_small_rate_moves_few_bf16_weights(tmp_path, rate, severities, least, most):
    script = f"""\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(64, 64, bias=False).to(torch.bfloat16)
before = torch.nn.init.normal_(model.weight, std=0.02).clone()
model.weight.grad = torch.ones_like(model.weight)
torch.optim.AdamW(model.parameters(), lr={rate}).step()
"""
    names = run(script)
    assert least <= (names["model"].weight != names["before"]).float().mean() <= most
    assert [finding.severity for finding in lint(tmp_path, {"train.py": script}, "optimizer-half")] == severities


def test_small_gradients_vanish_without_a_scaler():
    rule = rule_named("missing-grad-scaler")
    assert run(rule.bad)["result"].tolist() == [[0, 0, 0, 0]]
    assert run(rule.good)["result"][0].tolist() == pytest.approx([1e-8] * 4, rel=0.01, abs=0)


def test_clipping_scaled_gradients_leaves_almost_nothing():
    rule = rule_named("clip-before-unscale")
    assert run(rule.bad)["result"].max() < 1e-4
    assert run(rule.good)["result"].tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("options", "harm"),
    [("", "NaN or Inf"), ("eps=1e-8", "NaN or Inf"), ("fused=True", "far too large"), ("eps=1e-3", "is lost")],
)
def test_the_harm_that_is_named_is_what_adam_does(tmp_path, options, harm):
    script = f"""\
import torch
model = torch.nn.Linear(1, 32, bias=False).half()
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.Adam(model.parameters(), {options})
for gradient in (1e-4, 0.0):
    model.weight.grad = torch.full_like(model.weight, gradient)
    optimizer.step()
"""
    moved = (run(script)["model"].weight - 1).abs().max()
    seen = "NaN or Inf" if not moved.isfinite() else "far too large" if moved > 0.1 else "is lost" if moved == 0 else ""
    [finding] = lint(tmp_path, {"train.py": script}, "optimizer-half")
    assert seen == harm and harm in finding.message


@pytest.mark.parametrize(
    ("options", "harm"),
    [
        ("", "far too large, or as NaN where it is not fused"),
        ("optim='adamw_torch'", "NaN or Inf"),
        ("optim='adamw_torch_fused'", "later steps come out far too large"),
        ("optim='adamw_torch', adam_epsilon=1e-4", "is lost"),
        ("optim='sgd'", "is lost"),
    ],
)
def test_the_harm_follows_the_optimizer_of_a_trainer(tmp_path, options, harm):
    script = f"""
        import torch
        from transformers import Trainer, TrainingArguments
        Trainer(model=torch.nn.Linear(2, 2).half(), args=TrainingArguments({options})).train()
    """
    [finding] = lint(tmp_path, {"train.py": script})
    assert harm in finding.message


@pytest.mark.parametrize(
    ("loaded", "fixed"),
    [
        ("AutoModel.from_pretrained('a', dtype=torch.float16)", "AutoModel.from_pretrained('a', dtype=torch.float32)"),
        ("torch.nn.Linear(2, 2).half()", "torch.nn.Linear(2, 2)"),
    ],
)
def test_a_trainer_gets_fp32_weights_and_keeps_its_mixed_precision(tmp_path, loaded, fixed):
    script = (
        "import torch\nfrom transformers import AutoModel, Trainer, TrainingArguments\n"
        "Trainer({}, TrainingArguments(fp16=True)).train()\n"
    )
    [finding] = lint(tmp_path, {"train.py": script.format(loaded)}, "optimizer-half")
    assert apply_edits(script.format(loaded), finding.fixes[0].edits) == script.format(fixed)
    assert lint(tmp_path, {"train.py": script.format(fixed)}, "optimizer-half") == []
