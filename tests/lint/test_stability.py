"""Which formulas, guards and fills are warned of. A line that ends in the name of a rule gets its warning."""

import re

import pytest

from lint.project import lint

RULES = ("log-underflow", "exp-overflow", "singular-gradient", "negative-root", "eps-underflow", "mask-overflow")
HEAD = "import math\nimport numpy as np\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"

LOGARITHMS = """
def bpr(pos, neg):
    return -(pos - neg).sigmoid().log().mean()  # log-underflow
def gan(fake):
    p = torch.sigmoid(fake)
    a = torch.log(1.0 - p)  # log-underflow
    return a + torch.log1p(-p)  # log-underflow
def picked(x, y, hot):
    p = F.softmax(x, dim=1)
    a = torch.log(p[torch.arange(len(y)), y])  # log-underflow
    return a + (p * hot).sum(1).log()  # log-underflow
def focal(x, t):
    p = x.sigmoid()
    a = torch.log(p * t + (1 - p) * (1 - t))  # log-underflow
    return a + torch.where(t > 0, p, 1 - p).log()  # log-underflow
def squashed(u):
    return torch.log(1 - torch.tanh(u).pow(2))  # log-underflow
def guarded(x, eps):
    p = x.softmax(-1)
    return (p + 1e-6).log(), (p + eps).log(), p.clamp(min=eps).log(), p.mean(0).log(), p.sum(-1).log()
def filtered(x):
    p = x.softmax(-1)
    kept = p != 0
    return torch.log(p[kept])
def sometimes_guarded(x, safe):
    p = x.softmax(-1)
    if safe:
        p = p.clamp_min(1e-6)
    return p.log()
def bounded(x, a, b):
    cosines = F.normalize(a, dim=1) @ F.normalize(b, dim=1).T
    return x.clamp(-10, 10).sigmoid().log(), (5 * x.tanh()).softmax(-1).log(), (cosines / 0.07).softmax(1).log()
@torch.no_grad()
def sample(x):
    return x.softmax(-1).log()
def evaluate(x):
    return x.softmax(-1).log()
def on_arrays(x, logger):
    logger.log(x.sigmoid())
    return np.log(x.softmax(-1).numpy())
class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
        self.attend = nn.Softmax(dim=-1)
        self.mixture = nn.Parameter(torch.zeros(3))
    def forward(self, x):
        self.mixture.softmax(0).log()
        torch.log(self.attend(x))  # log-underflow
        return self.net(x)
def fooled(verdict):
    return torch.log(1 - verdict).mean()  # log-underflow
fooled(Critic()(torch.randn(2, 4))).backward()
"""

EXPONENTIALS = """
def softplus(x, y):
    a = torch.log(1 + torch.exp(x - y))  # exp-overflow
    return a + (-y * x).exp().log1p()  # exp-overflow
def logsumexp(x, y):
    a = torch.log(torch.sum(torch.exp(x), dim=1))  # exp-overflow
    return a + torch.log(x.exp() + y.exp())  # exp-overflow
def masked_softmax(x, mask):
    e = torch.exp(x) * mask  # exp-overflow
    return e / (e.sum(1, keepdim=True) + 1e-6)
def sigmoid(x):
    return x.exp() / (1 + x.exp())  # exp-overflow
def logistic_loss(x):
    return 1 / (1 + torch.exp(-x))  # exp-overflow
def tanh(x):
    e = torch.exp(2 * x)  # exp-overflow
    a = (x.exp() - (-x).exp()) / (x.exp() + (-x).exp())  # exp-overflow
    return a + (e - 1) / (e + 1), (x.exp() - 1) / (x + 1)
def floored_softmax(x):
    e = x.exp()  # exp-overflow
    return e / e.sum(-1, keepdim=True).clamp(min=1e-6)
def inverse_softplus_loss(x):
    a = torch.log(torch.exp(x) - 1)  # exp-overflow
    b = x.expm1().log()  # exp-overflow
    return a + b + x.sigmoid().expm1().log()
def log_cosh(x):
    return torch.log(torch.cosh(x))  # exp-overflow
def schedule(x):
    return 1 / (1 + torch.exp(-x)), math.log(1 + math.exp(x)), np.log(np.exp(x).sum())
def shifted(x):
    top, _ = x.max(1, keepdim=True)
    e, f = (x - top).exp(), torch.exp(x - x.max(1, keepdim=True)[0].detach())
    return e / e.sum(1, keepdim=True), f.sum(1).log(), torch.log(1 + torch.exp(-x.abs())), x.clamp(max=20).exp().log1p()
def contrastive(a, b, temperature):
    e, f = torch.exp(a @ b.T / temperature), torch.exp(F.cosine_similarity(a, b) / 0.07)
    return e.diag() / e.sum(1), e.sum(1).log(), f / f.sum()
def kernel(a, b, width):
    e, p = torch.exp(-torch.cdist(a, b)), a.log_softmax(-1).exp()
    g = torch.exp(-((a - b) ** 2) / (2 * width**2))
    return e / e.sum(1, keepdim=True), p / p.sum(), g / g.sum()
def in_fp16(a, b):
    e = torch.exp(F.normalize(a.half(), eps=1e-4) @ F.normalize(b.half(), eps=1e-4).T / 0.07)  # exp-overflow
    return e.sum(1).log()
"""

ROOTS = """
def distance_loss(a, b, re, im):
    c = torch.sqrt(((a - b) ** 2).sum(-1))  # singular-gradient
    d = (re.pow(2) + im.pow(2)) ** 0.5  # singular-gradient
    e = torch.sqrt(F.mse_loss(a, b))  # singular-gradient
    return c + d + e + a.abs().pow(0.3)  # singular-gradient
def guarded_loss(a, b, eps, target):
    d = (a - b).square().sum(-1)
    kept = (d + 1e-6).sqrt() + (d + eps).sqrt() + d.clamp(min=eps).sqrt() + (d + eps**2).sqrt() + (a - b).norm()
    kept = kept + (a - b).var().sqrt()
    return kept + d.sqrt().detach() + d.detach().sqrt() + target.pow(2).sum().sqrt() + d.sqrt().item()
def length(x):
    return (x * x).sum(-1).sqrt()  # singular-gradient
def error(a, b):
    return (a - b).pow(2).mean().sqrt()
def train(model, x):
    print(error(model(x), x))
    length(model(x)).mean().backward()
def angle_loss(a, b):
    c = torch.acos(F.cosine_similarity(a, b))  # singular-gradient
    d = torch.acos((a * b).sum(-1).clamp(-1, 1))  # singular-gradient
    return c + d + torch.acos((a * b).sum(-1).clamp(-1 + 1e-2, 1 - 1e-2))
def pairwise(a, b):
    d = a.pow(2).sum(1)[:, None] + b.pow(2).sum(1)[None] - 2 * torch.mm(a, b.t())
    d.relu().sqrt(), d.clamp(min=1e-6).sqrt()
    return d.sqrt()  # negative-root
def triplet_loss(a):
    d = -2 * a @ a.T + a.pow(2).sum(1)[:, None] + a.pow(2).sum(1)[None]
    return d.clamp(min=0).sqrt()  # singular-gradient
def charbonnier_loss(a, b):
    off, on = 0.0, 1e-3
    c = torch.sqrt((a - b).pow(2) + off**2)  # singular-gradient
    d = torch.einsum("ij,ij->i", a, a).sqrt()  # singular-gradient
    return c + d + torch.sqrt((a - b).pow(2) + on**2) + torch.einsum("ij,kj->ik", a, a).sqrt()
def floored_loss(a):
    d = -2 * a @ a.T + a.pow(2).sum(1)[:, None] + a.pow(2).sum(1)[None]
    c = torch.max(d, torch.zeros_like(d)).sqrt()  # singular-gradient
    return c + d.relu().sqrt()
def chord(a, b):
    c = F.normalize(a) @ F.normalize(b).T
    torch.sqrt(2 - 2 * c.clamp(max=0.99)), torch.sqrt(2 - 2 * (a @ b.T))
    return torch.sqrt(2 - 2 * c)  # negative-root
def spread(x, r):
    torch.sqrt(r**2 - x**2)
    return torch.sqrt(x.pow(2).mean(0) - x.mean(0) ** 2)  # negative-root
"""

GUARDS = """
def length(x):
    return x.norm(dim=-1) + 1e-9  # eps-underflow
def squash(x):
    return x.sigmoid().clamp(1e-4, 1 - 1e-4)  # eps-underflow
def run(x, y, mask, smooth=1e-10):
    x, y = x.half(), y.half()
    x / length(x)
    x / (x * y + smooth)  # eps-underflow
    (x.relu() + 10**-8).reciprocal()  # eps-underflow
    (x.abs() + 1e-8) ** -2  # eps-underflow
    y += 1e-8  # eps-underflow
    x /= y
    loss = ((x - y).pow(2).sum(-1) + 1e-12).sqrt()  # eps-underflow
    (x.float().relu() + 1e-8).half().log()  # eps-underflow
    F.normalize(x - y)  # eps-underflow
    F.normalize((x * mask.half().relu()).sum(1) / 8)
    F.cosine_similarity(x.relu(), y)  # eps-underflow
    x / (x.exp() + 1 + 1e-8), x / (x.float().abs() + 1e-8), x / (x.sigmoid().sum(-1) + 1e-20), (x.abs() + 1e-8).sqrt()
    with torch.autocast("cuda"):
        F.normalize(x - y)
    torch.log(1 - x.clamp(1e-3, 1 - 1e-3))
    torch.log(1 - x.bfloat16().clamp(1e-3, 1 - 1e-3))  # eps-underflow
    torch.log(1 - x.float().clamp(1e-7, 1 - 1e-7))
    torch.log(1 - x.float().clamp(1e-8, 1 - 1e-8))  # eps-underflow
    torch.log(1 - x.double().clamp(1e-8, 1 - 1e-8))
    torch.log(1 + 1e-6 - x)  # eps-underflow
    torch.log(1 - x + 1e-6)
    torch.logit(x, eps=1e-6)  # eps-underflow
    torch.log(1 - squash(x))
    return loss
"""

FILLS = """
def lowest(dtype):
    return torch.finfo(dtype).min
def run(x, mask):
    h = x.half()
    h.masked_fill(mask, torch.finfo(x.float().dtype).min)  # mask-overflow
    h.bfloat16().masked_fill(mask, torch.finfo(torch.float32).min)  # mask-overflow
    h.masked_fill(mask, lowest((h * 2).dtype)), h.float().masked_fill(mask, lowest(h.dtype))
    h[mask] = lowest(h.float().dtype)  # mask-overflow
    h[mask] = 1e9  # mask-overflow
    h[mask] -= 1e9  # mask-overflow
    h + torch.eye(4, dtype=h.dtype) * 1e9  # mask-overflow
    h += (1 - mask.float()) * -1e9  # mask-overflow
    h.float() + (1 - mask.float()) * -1e9, h + h * 1e5
    h @ h.mT + (1 - mask.half()) * -1e9  # mask-overflow
    causal = torch.full((4, 4), torch.finfo(h.dtype).min, dtype=h.dtype).triu(1)
    padding = torch.zeros_like(h).masked_fill(mask, torch.finfo(h.dtype).min)
    torch.minimum(causal, padding), h + padding
    return causal + padding  # mask-overflow
"""


SOURCES = {"logarithms": LOGARITHMS, "exponentials": EXPONENTIALS, "roots": ROOTS, "guards": GUARDS, "fills": FILLS}


@pytest.mark.parametrize("name", SOURCES)
def test_what_is_warned_of(tmp_path, name):
    source = HEAD + SOURCES[name]
    lines = source.splitlines()
    wanted = {(line, found[1]) for line in lines if (found := re.search(r"# (\S+)$", line))}
    findings = [each for each in lint(tmp_path, {"train.py": source}) if each.rule in RULES]
    assert {(lines[each.line - 1], each.rule) for each in findings if each.severity == "warning"} == wanted


def test_a_probability_is_followed_into_another_file(tmp_path):
    files = {
        "losses.py": "import torch\ndef entropy(p):\n    return -(p * torch.log(p)).sum()\n",
        "train.py": "import torch\nfrom losses import entropy\nentropy(torch.load('x').softmax(-1)).backward()\n",
    }
    [finding] = lint(tmp_path, files, "log-underflow")
    assert (finding.path, finding.related[0].line) == (str(tmp_path / "losses.py"), 3)


def test_an_eps_after_the_root_is_a_hint_where_no_loss_is_in_sight(tmp_path):
    source = "import torch\ndef unit(x):\n    return x / (torch.sqrt(torch.sum(x**2, dim=1, keepdim=True)) + 1e-10)\n"
    assert [each.severity for each in lint(tmp_path, {"parts.py": source}, "singular-gradient")] == ["hint"]


@pytest.mark.parametrize(("name", "found"), [("inverse", ["hint"]), ("reset_parameters", [])])
def test_an_inverse_softplus_is_a_hint_unless_it_only_initialises(tmp_path, name, found):
    source = f"import torch\ndef {name}(x):\n    return torch.log(torch.exp(x) - 1)\n"
    assert [each.severity for each in lint(tmp_path, {"parts.py": source}, "exp-overflow")] == found


def test_a_fill_is_reported_in_the_file_that_chooses_it(tmp_path):
    files = {
        "util.py": "def replace(tensor, mask, value):\n    return tensor.masked_fill(~mask, value)\n",
        "train.py": "import torch\nimport util\nx = torch.load('x').half()\nutil.replace(x, x > 0, +1e7)\n",
    }
    [finding] = lint(tmp_path, files, "mask-overflow")
    assert (finding.path, finding.line, finding.severity) == (str(tmp_path / "train.py"), 4, "warning")


@pytest.mark.parametrize(
    ("runs", "found"), [("", ["hint"]), ("mine(x.half())", []), ("mine(x), mine(x.half())", ["warning"])]
)
def test_the_limit_of_an_input_does_not_fit_a_product_under_autocast(tmp_path, runs, found):
    source = f"""
        import torch
        def mine(points):
            likeness = points @ points.T
            return likeness.fill_diagonal_(torch.finfo(points.dtype).min)
        x = torch.randn(4, 8)
        {runs}
    """
    assert [each.severity for each in lint(tmp_path, {"train.py": source}, "mask-overflow")] == found


@pytest.mark.parametrize(("end", "severities"), [("loss", ["hint"]), ("shown", [])])
def test_the_way_to_a_loss_is_walked_once_where_many_ways_lead_through_the_same_callers(tmp_path, end, severities):
    def layer(name, callee):
        calls = "".join(f"    x = x + {callee}(a, b)\n    if a is b:\n        return x * {n}\n" for n in range(20))
        return f"def {name}(a, b):\n    x = 0\n{calls}    return x\n"

    source = HEAD + "def distance(a, b):\n    return ((a - b) ** 2).sum(-1).sqrt()\n"
    source += layer("first", "distance") + layer("second", "first") + f"def run(a, b):\n    {end} = second(a, b)\n"
    assert [finding.severity for finding in lint(tmp_path, {"m.py": source}, "singular-gradient")] == severities
