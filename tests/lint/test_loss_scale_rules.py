"""Loss scales that are not taken out: clip-before-unscale across functions, step-before-unscale, a missing update."""

from textwrap import dedent

import pytest

from firstfault_engine.analysis.text_edits import apply_edits
from lint.project import lint, marked_lines, rule_named, run, warned_lines

HEAD = """\
        import torch
        from torch import nn
        from torch.nn.utils import clip_grad_norm_

        model, x = nn.Linear(4, 1), torch.ones(1, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
ACCELERATE = """
        from accelerate import Accelerator
        accelerator = Accelerator(mixed_precision="fp16")
        accelerator.backward(model(x).mean())
        clip_grad_norm_(model.parameters(), 1)  # here
        optimizer.step()
"""
HOOK = """
        for p in model.parameters():
            p.register_hook(lambda grad: grad.clamp(-1, 1))  # here
        scaler = torch.amp.GradScaler()
"""
CLIPPING = {
    "scaled in another method": """
        class Stepper:
            def scale(self, loss):
                return self.scaler.scale(loss)
            def update(self):
                clip_grad_norm_(model.parameters(), 1)  # here
                self.scaler.step(optimizer)
    """,
    "unscaled in another method": """
        class Stepper:
            def backward(self, loss):
                self.scaler.scale(loss).backward()
                self.scaler.unscale_(optimizer)
            def update(self):
                clip_grad_norm_(model.parameters(), 1)
                self.scaler.step(optimizer)
    """,
    "between the calls of a wrapper": """
        class Amp:
            def __init__(self):
                self.inner = torch.amp.GradScaler()
            def backward(self, loss, unscale=False):
                self.inner.scale(loss).backward()
                if unscale:
                    self.inner.unscale_(optimizer)
            def finish(self):
                self.inner.step(optimizer)
        def wrong(amp):
            amp.backward(model(x))
            clip_grad_norm_(model.parameters(), 1)  # here
            amp.finish()
        def right(amp):
            amp.backward(model(x), unscale=True)
            clip_grad_norm_(model.parameters(), 1)
            amp.finish()
        wrong(Amp())
        right(Amp())
    """,
    "clipped in a helper": """
        def limit():
            clip_grad_norm_(model.parameters(), 1)  # here
        def step(scaler):
            scaler.scale(model(x)).backward()
            limit()
            scaler.step(optimizer)
    """,
    "under the opposite flag": """
        def step(scaler, amp):
            if amp:
                scaler.scale(model(x)).backward()
            if not amp:
                clip_grad_norm_(model.parameters(), 1)
            if amp:
                scaler.step(optimizer)
    """,
    "the scaler goes to code out of view": """
        def step(scaler, hooks):
            scaler.scale(model(x)).backward()
            hooks.before_step(scaler)
            clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
    """,
    "by hand": """
        (model(x).mean() * 512).backward()
        clip_grad_norm_(model.parameters(), 1)  # here
        for p in model.parameters():
            p.grad /= 512.0
        clip_grad_norm_(model.parameters(), 1)
    """,
    "accelerate in fp16": ACCELERATE,
    "accelerate in bf16": ACCELERATE.replace("fp16", "bf16").replace("# here", ""),
    "accelerate has unscaled": ACCELERATE.replace("clip_", "accelerator.unscale_gradients(); clip_").replace(
        "# here", ""
    ),
    "a hook": HOOK,
    "a hook without a scaler": HOOK.replace("torch.amp.GradScaler()", "None").replace("# here", ""),
}
MASTERS = """
        def copies(groups):
            made = []
            for group in groups:
                made.append(nn.Parameter(torch.cat(group)))
            return made
        class Trainer:
            def __init__(self, groups):
                self.masters = copies(groups)
            def backward(self, loss):
                factor = 2 ** self.power
                (loss * factor).backward()
            def optimize(self):
                self.masters[0].grad.mul_(1.0 / 2 ** self.power)  # here
                optimizer.step()
"""
BYPASS = """
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model(x).mean()).backward()
        optimizer.step()  # here
"""
NEVER = """
        loss_scale = 1024
        with torch.autocast("cuda"):
            loss = model(x).mean()
        (loss * loss_scale).backward()
        optimizer.step()  # here
"""
STEPPING = {
    "one of several master copies": MASTERS,
    "one flat master copy": MASTERS.replace("return made", "return [torch.cat(made)]").replace("# here", ""),
    "the first group": """
        grouped = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}])
        loss = model(x).mean()
        loss *= 128
        loss.backward()
        for p in grouped.param_groups[0]["params"]:
            p.grad.data.div_(128)  # here
    """,
    "the only group": """
        (model(x).mean() * 128).backward()
        for p in optimizer.param_groups[0]["params"]:
            p.grad.data.div_(128)
    """,
    "each of two": """
        both = [model.weight, model.bias]
        (model(x).mean() * 128).backward()
        both[0].grad /= 128
        both[1].grad /= 128
    """,
    "never unscaled": NEVER,
    "the rate makes up for it": NEVER.replace("# here", "\n        optimizer.param_groups[0]['lr'] /= loss_scale"),
    "a weight": NEVER.replace("loss_scale", "weight").replace("# here", ""),
    "past the scaler": BYPASS,
    "unscaled first": BYPASS.replace("optimizer.step()  # here", "scaler.unscale_(optimizer); optimizer.step()"),
    "a second optimizer": """
        def train(scaler, centre_optimizer):
            scaler.scale(model(x)).backward()
            scaler.step(optimizer)
            centre_optimizer.step()  # here
    """,
    "the branch without a scaler": """
        def train(scaler, args):
            if args.amp:
                scaler.scale(model(x)).backward()
            if scaler is None:
                optimizer.step()
    """,
}
UPDATE = {
    "handed on": """
        scaler = torch.amp.GradScaler()
        for batch in x:
            scaler.step(optimizer)
            finish(scaler)
    """,
    "one step": """
        scaler = torch.amp.GradScaler()
        scaler.step(optimizer)
    """,
}
CASES = {"clip-before-unscale": CLIPPING, "step-before-unscale": STEPPING, "missing-scaler-update": UPDATE}


@pytest.mark.parametrize(("rule", "name"), [(rule, name) for rule in CASES for name in CASES[rule]])
def test_where_it_warns(tmp_path, rule, name):
    source = HEAD + CASES[rule][name]
    assert warned_lines(tmp_path, source, rule) == marked_lines(source)


def fixed(folder, source, rule):
    [finding] = lint(folder, {"train.py": source}, rule)
    result = apply_edits(dedent(source), finding.fixes[0].edits)
    assert lint(folder, {"train.py": result}, rule) == []
    return result


def test_every_gradient_is_unscaled_after_the_fix(tmp_path):
    rule = rule_named("step-before-unscale")
    results = [run(source)["result"].item() for source in (rule.bad, rule.good, fixed(tmp_path, rule.bad, rule.name))]
    assert results == [1024, 1, 1]


def test_the_scaler_takes_the_step_after_the_fix(tmp_path):
    sources = dedent(HEAD + BYPASS), fixed(tmp_path, HEAD + BYPASS, "step-before-unscale")
    assert [run(source)["model"].bias.grad.item() for source in sources] == [65536, 1]


def test_a_scaler_raises_until_it_is_updated(tmp_path):
    rule = rule_named("missing-scaler-update")
    with pytest.raises(RuntimeError, match="since the last update"):
        run(rule.bad)
    assert fixed(tmp_path, rule.bad, rule.name) == rule.good
    assert run(rule.good)["scaler"].get_scale() == 65536


def test_accelerate_clips_after_the_fix_unless_gradients_accumulate(tmp_path):
    assert "accelerator.clip_grad_norm_(model" in fixed(tmp_path, HEAD + ACCELERATE, "clip-before-unscale")
    source = HEAD + ACCELERATE.replace('"fp16"', '"fp16", gradient_accumulation_steps=2')
    [finding] = lint(tmp_path, {"train.py": source}, "clip-before-unscale")
    assert finding.fixes == []


def test_no_fix_names_a_scaler_before_it_is_chosen(tmp_path):
    source = """
        def update(scalers):
            clip_grad_norm_(model.parameters(), 1)
            scaler = scalers[0]
            scaler.step(optimizer)
    """
    [finding] = lint(tmp_path, {"train.py": HEAD + source}, "clip-before-unscale")
    assert finding.fixes == []


@pytest.mark.parametrize(
    ("last", "severity"), [("print(time.time())", "hint"), ("print(time.time(), loss)", "warning")]
)
def test_a_loop_that_is_only_timed_needs_no_scaler(tmp_path, last, severity):
    source = f"""
        import time
        with torch.autocast("cuda"):
            loss = model(x).mean()
        loss.backward()
        optimizer.step()
        {last}
    """
    [finding] = lint(tmp_path, {"train.py": HEAD + source}, "missing-grad-scaler")
    assert finding.severity == severity
