"""The rules for values that 16 bits round too coarsely: positions, timesteps, log-probabilities and averages."""

from textwrap import dedent, indent

import pytest
import torch

from lint.project import lint, marked_lines, rule_named, run

RULES = ("positions-half", "timesteps-half", "log-probs-half", "moving-average-half")
HEAD = "import copy\nimport math\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
BF16, FP16 = "net = Net().bfloat16()\nnet(x.bfloat16(), n)", "net = Net().half()\nnet(x.half(), n)"
AUTOCAST = "with torch.autocast('cuda', dtype=torch.bfloat16):\n    Net()(x, n)"
EITHER = "kind = torch.float16 if input() else torch.bfloat16\nNet().to(kind)(x.to(kind), n)"
NET = """
class Net(nn.Module):
    def __init__(self, dim=64):
        super().__init__()
        self.register_buffer("rates", 1.0 / 10000 ** (torch.arange(0, dim, 2).float() / dim))
        self.register_buffer("alphas_cumprod", torch.load("schedule").float())
        self.register_buffer("mean", torch.zeros(dim))
        self.head, self.ema_head = nn.Linear(dim, dim), nn.Linear(dim, dim)

    def forward(self, x, seq_len):
        ids, fresh = torch.load("ids").long(), 10000 ** -(torch.arange(0, 64, 2).float() / 64)
{body}

x, n = torch.load("x").float(), int(input())
{script}
"""
PAIRS = "for slow, fast in zip(self.ema_head.parameters(), self.head.parameters()):\n    "
LOG_PROBS = "logps = self.head(x).log_softmax(-1).gather(-1, ids)"
CASES = [
    (BF16, "t = torch.arange(seq_len).type_as(self.rates)  # here\nreturn torch.outer(t, self.rates).cos()"),
    (FP16, "t = torch.arange(seq_len, dtype=x.dtype)  # here\nreturn (t.float()[:, None] * fresh).sin()"),
    (BF16, "t = torch.arange(seq_len).float()\nreturn torch.outer(t, self.rates.float()).cos()  # here"),
    (BF16, "a = torch.outer(torch.arange(seq_len).float(), fresh)\nb = a.to(x.dtype)  # here\nreturn b.cos()"),
    (BF16, "return torch.outer(torch.arange(seq_len).float(), fresh).cos().to(x.dtype)"),
    (BF16, "return torch.outer(torch.arange(14).type_as(x), self.rates).cos()"),
    (BF16, "return torch.outer(torch.arange(100).type_as(x), self.rates).cos()  # here"),
    (FP16, "return torch.outer(torch.arange(100).type_as(x), self.rates).cos()"),
    (AUTOCAST, "t = torch.arange(seq_len).type_as(self.rates)\ntorch.einsum('i,j->ij', t, self.rates).cos()  # here"),
    (AUTOCAST, "return torch.outer(torch.arange(seq_len).float(), self.rates).cos()"),
    ("torch.set_default_dtype(torch.bfloat16)\nNet()(x, n)", "(torch.arange(seq_len) / 2 * fresh).cos()  # here"),
    (BF16, "return x + torch.arange(seq_len, dtype=x.dtype) * 0.5  # here"),
    (BF16, "p = torch.arange(seq_len)\nreturn x - (p[None] - p[:, None]).abs().to(x.dtype)"),
    (BF16, "h, w = x.shape\nreturn torch.arange(h, dtype=x.dtype)"),
    (FP16, "h, w = x.shape\nreturn torch.arange(h * w, dtype=x.dtype)  # here"),
    (BF16, "h, w = x.shape\ngrid = torch.linspace(-1, 1, w, dtype=x.dtype)  # here\nreturn F.grid_sample(x, grid)"),
    (BF16, "timesteps = (torch.rand(4) * 1000).to(x.dtype)  # here"),
    (FP16, "timesteps = (torch.rand(4) * 1000).to(x.dtype)"),
    (EITHER, "timesteps = ids\nreturn self.other(t=timesteps.to(x.dtype))  # here"),
    (FP16, "timesteps = ids\nreturn (timesteps[:, None] * self.rates).sin()  # here"),
    (BF16, "timesteps = ids\nreturn (timesteps[:, None].float() * fresh).sin().to(x.dtype)"),
    (BF16, "timesteps = self.time_proj(ids)\nreturn timesteps.to(x.dtype)"),
    (BF16, "return (1 - self.alphas_cumprod[ids]).sqrt()  # here"),
    (AUTOCAST, "return (1 - self.alphas_cumprod[ids]).sqrt()"),
    (BF16, f"{LOG_PROBS}  # here\nreturn (logps * (ids > 0)).sum(-1)"),
    (BF16, f"{LOG_PROBS}  # here\nold_logps = logps.detach()\nreturn (logps - old_logps).exp()"),
    (BF16, f"{LOG_PROBS}  # here\nreturn logps.float().sum(-1)"),
    (AUTOCAST, f"{LOG_PROBS}\nreturn logps.sum(-1) - logps.detach()"),
    (BF16, "logps = self.head(x).float().log_softmax(-1).gather(-1, ids)\nreturn logps.sum(-1)"),
    (BF16, "return -(x * self.head(x).log_softmax(-1)).sum(-1).mean()"),
    (BF16, PAIRS + "slow.mul_(0.999).add_(fast, alpha=0.001)  # here"),
    (FP16, PAIRS + "slow.data = slow.data * 0.9999 + (1 - 0.9999) * fast.data  # here"),
    (BF16, PAIRS + "slow.sub_((1 - 0.99) * (slow - fast))  # here"),
    (FP16, PAIRS + "slow.sub_((1 - 0.99) * (slow - fast))"),
    (BF16, PAIRS + "slow.copy_(fast.lerp(slow, 0.999))  # here"),
    (BF16, "torch._foreach_lerp_(list(self.ema_head.parameters()), list(self.head.parameters()), 1e-4)  # here"),
    (BF16, "decay = 0.999\nself.mean *= decay\nself.mean += (1 - decay) * x.mean(0)  # here"),
    (BF16, "self.mean.lerp_(x.mean(0), 0.1)"),
    ("half = False\nhalf &= bool(input())\n(Net().half() if half else Net())(x, n)", "self.mean.lerp_(x, 0.001)"),
    (AUTOCAST, "self.mean.mul_(0.999).add_(self.head(x).mean(0), alpha=0.001)"),
    (BF16, "x = 0.99 * x + 0.01 * self.head(x)"),
    (EITHER, "if x.dtype == torch.bfloat16:\n    x = x.float()\nlogps = x.log_softmax(-1)\nlogps - logps[0]"),
    (EITHER, "if x.dtype == torch.float16:\n    x = x.float()\nlogps = x.log_softmax(-1)  # here\nlogps - logps[0]"),
    (EITHER, "if x.dtype != torch.bfloat16:\n    logps = x.log_softmax(-1)\n    logps - logps[0]"),
]


def warnings(folder, files):
    return [each for each in lint(folder, files) if each.rule in RULES and each.severity == "warning"]


@pytest.mark.parametrize(("script", "body"), CASES)
def test_what_is_flagged(tmp_path, script, body):
    source = HEAD + NET.format(body=indent(body, " " * 8), script=script)
    assert [each.line for each in warnings(tmp_path, {"main.py": source})] == marked_lines(source)


@pytest.mark.parametrize(
    ("rule", "is_harmed"),
    [
        ("timesteps-half", lambda result: torch.equal(*result)),
        ("log-probs-half", lambda result: abs(result.item() - 0.01) > 0.005),
        ("moving-average-half", lambda result: result.max() == 1),
    ],
)
def test_the_examples_do_what_they_say(rule, is_harmed):
    assert is_harmed(run(rule_named(rule).bad)["result"])
    assert not is_harmed(run(rule_named(rule).good)["result"])


@pytest.mark.parametrize("rates", ["torch.tensor([1.0, 0.25])", "100 ** -torch.arange(2.0)"])
def test_angles_that_cross_files_get_one_warning(tmp_path, rates):
    parts = f"""
        class Angles(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("inv_freq", {rates})

            def forward(self, count):
                return torch.outer(torch.arange(count).type_as(self.inv_freq), self.inv_freq)
    """
    main = "from parts import Angles\nAngles().half()(4096).cos()\n"
    assert len(warnings(tmp_path, {"parts.py": HEAD + dedent(parts), "main.py": HEAD + main})) == 1


def test_the_update_after_a_first_call_that_sets_up_is_judged(tmp_path):
    source = HEAD + dedent("""
        class Trainer:
            def __init__(self):
                self.shadow = None

            def update(self, model, decay):
                if self.shadow is None:
                    self.shadow = [each.detach().half() for each in model.parameters()]
                else:
                    for (index, old), new in zip(enumerate(self.shadow), model.parameters()):
                        self.shadow[index] = decay * old + (1 - decay) * new.half()  # here
    """)
    assert [each.line for each in warnings(tmp_path, {"main.py": source})] == marked_lines(source)


def test_an_average_is_flagged_at_the_cast_in_its_own_class(tmp_path):
    source = HEAD + dedent("""
        class ModelEMA:
            def __init__(self, model):
                self.ema = copy.deepcopy(model)
                self.ema.half()  # here

            def update(self, model, d):
                for key, value in self.ema.state_dict().items():
                    value *= d
                    value += (1.0 - d) * model.state_dict()[key]
    """)
    assert [each.line for each in warnings(tmp_path, {"main.py": source})] == marked_lines(source)


DENOISER = """
class Net({base}):
    def forward(self, x):
        timesteps = torch.load("t")
        return timesteps.to((self.head(x)).dtype)  # here

    def __init__(self, config=None):
        super().__init__()
        self.head = nn.Linear(4, 4)

parser = argparse.ArgumentParser()
parser.add_argument("--precision", default="bf16-true")
parser.add_argument("--either", choices=["16-true", "bf16-true"])
parser.add_argument("--mixed_precision", choices=["no", "fp16", "bf16"])
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--fp16", action="store_true")
args, x = parser.parse_args(), torch.load("x")
"""
WEIGHT_DTYPE = """
accelerator, kind = accelerate.Accelerator(mixed_precision=args.mixed_precision), torch.float32
if accelerator.mixed_precision == "fp16":
    kind = torch.float16
elif accelerator.mixed_precision == "bf16":
    kind = torch.bfloat16
Net().to(dtype=kind)(x)
"""
TRAINER = "transformers.Trainer(Net(), transformers.TrainingArguments({})).train()"


@pytest.mark.parametrize(
    "script",
    [
        "Net.from_pretrained('a', torch_dtype=torch.bfloat16).generate(x)",
        "net = Net().to(torch.bfloat16)",
        "Net().to(torch.bfloat16 if args.bf16 else torch.float32)(x)",
        "Net().to(torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16)(x)",
        TRAINER.format("bf16=True"),
        TRAINER.format("bf16=args.bf16, fp16=args.fp16"),
        "accelerate.Accelerator(mixed_precision='bf16').prepare(Net())(x)",
        "accelerate.Accelerator(mixed_precision=args.mixed_precision).prepare(Net())(x)",
        WEIGHT_DTYPE,
        "lightning.Trainer(precision='bf16-true').fit(Net())",
        "lightning.Trainer(precision=args.precision).fit(Net())",
        "lightning.Fabric(precision=args.either).setup(Net())(x)",
        "deepspeed.initialize(model=Net(), config={'bf16': {'enabled': True}})[0](x)",
    ],
)
def test_bf16_arrives(tmp_path, script):
    imports = "import argparse, accelerate, deepspeed, lightning, transformers\n"
    base = "transformers.PreTrainedModel" if "pretrained" in script else "nn.Module"
    source = HEAD + imports + DENOISER.format(base=base) + script
    assert [each.line for each in warnings(tmp_path, {"main.py": source})] == marked_lines(source)


@pytest.mark.parametrize(
    ("decorator", "product", "script", "found"),
    [
        ("", "t[:, None] @ rates[None]", "", ["hint"]),
        ("", "t[:, None] @ rates[None]", "Rotary()(int(input()))", []),
        ("", "t[:, None] * rates[None]", "", []),
        ("@torch.autocast('cuda', enabled=False)", "t[:, None] @ rates[None]", "", []),
    ],
)
def test_a_callers_autocast_may_lower_the_angles_of_a_library(tmp_path, decorator, product, script, found):
    source = f"""
        class Rotary(nn.Module):
            {decorator}
            def forward(self, n):
                t, rates = torch.arange(n).float(), 10000 ** -(torch.arange(0, 64, 2).float() / 64)
                return ({product}).cos()
        {script}
    """
    assert [each.severity for each in lint(tmp_path, {"main.py": HEAD + dedent(source)}, "positions-half")] == found


def test_a_package_is_followed_through_an_object_that_holds_a_cast_model(tmp_path):
    average = """
        class Average:
            def __init__(self, model, dtype):
                self.model = copy.deepcopy(model).to(dtype)
                self.collect()
            def collect(self):
                self.kept = list(self.model.parameters())
            def step(self, model):
                for slow, fast in zip(self.kept, model.parameters()):
                    slow.lerp_(fast, 0.001)
    """
    loop = "from pack.average import Average\ndef train(log):\n" + "    log.write(log.a, log.b)\n" * 200
    loop += "    net = nn.Linear(4, 4)\n    Average(net, torch.bfloat16).step(net)\n"
    files = {"pack/__init__.py": "", "pack/average.py": HEAD + dedent(average), "pack/loop.py": HEAD + loop}
    assert [each.rule for each in warnings(tmp_path, files)] == ["moving-average-half"]
