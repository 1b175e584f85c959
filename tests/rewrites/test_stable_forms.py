"""The stable forms give what the formulas gave, and stay finite where those did not."""

import textwrap

import pytest
import torch

from firstfault_probe.verify.trials import verify_findings
from rewrites.helpers import RULES, comments, execute, findings_in, fixed, offered, warnings_in

LOG, EXP, ROOT, EPS = "log-underflow", "exp-overflow", "singular-gradient", "eps-underflow"
FORMULAS = {
    "softmax": (LOG, "return torch.log(F.softmax(x, dim=-1))"),
    "softmax in steps": (LOG, "p = x.softmax(-1)  # shares\nreturn -p.log()"),
    "softmax that is used again": (LOG, "p = torch.softmax(x, 1)\nreturn p * torch.log(p)"),
    "softmax that is indexed": (LOG, "p = x.softmax(-1)\nreturn torch.log(p[:, 1:]) * 2"),
    "sigmoid": (LOG, "return (x - 1).sigmoid().log() ** 2"),
    "both sides": (LOG, "p = torch.sigmoid(x + 1)\nreturn p.log() + 2 * torch.log(1 - p)"),
    "log1p": (LOG, "return torch.log1p(-torch.sigmoid(-x))"),
    "softplus": (EXP, "return torch.log(1 + torch.exp(-x))"),
    "softplus in steps": (EXP, "e = x.exp()\ntotal = e + 1.0\nreturn total.log()"),
    "logsumexp": (EXP, "return torch.log(torch.sum(torch.exp(x), 1, keepdim=True))"),
    "written softmax": (EXP, "e = torch.exp(x)\nreturn e / e.sum(dim=1, keepdim=True)"),
    "written sigmoid": (EXP, "return x.exp() / (1 + x.exp())"),
    "inverse sigmoid": (EXP, "return 1 / (1 + torch.exp(-x))"),
    "length": (ROOT, "return torch.sqrt((x**2).sum(dim=-1))"),
    "length in steps": (ROOT, "d = x[:, 1:] - x[:, :-1]\ntotal = torch.sum(d * d, 1, keepdim=True)\nreturn total**0.5"),
}
WITHHELD = {
    "the input has a new value": (LOG, "p = x.softmax(-1)\nx = x + 1\nreturn p.log() + x"),
    "the input is changed in place": (LOG, "y = x * 2\nout = y.sigmoid().log()\ny.mul_(2)\nreturn out + y"),
    "the result is changed in place": (LOG, "out = x.softmax(-1).log()\nout[:, 0] = 0\nreturn out"),
    "the input is random": (LOG, "p = F.dropout(x).sigmoid()\nreturn p * p.log()"),
    "a cast between": (LOG, "return x.sigmoid().double().log()"),
    "an eps in the sum": (EXP, "e = x.exp()\nreturn e / (e.sum(1, keepdim=True) + 1e-6)"),
    "an axis that is dropped": (EXP, "e = x.exp()\nreturn e / e.sum(0)"),
    "two inputs": (EXP, "return x.exp() / (2 * x).exp().sum(1, keepdim=True)"),
}


def loss_source(body):
    return f"import torch\nimport torch.nn.functional as F\n\n\ndef loss(x):\n{textwrap.indent(body, '    ')}\n"


def value_and_gradient(source, x):
    x = x.clone().requires_grad_()
    value = execute(source)["loss"](x)
    return value, torch.autograd.grad(value.square().sum(), x)[0]


@pytest.mark.parametrize("name", FORMULAS)
def test_the_stable_form_agrees_and_stays_finite(tmp_path, name):
    rule, before = FORMULAS[name][0], loss_source(FORMULAS[name][1])
    after = fixed(tmp_path, before, rule, "stable-form")
    ordinary = torch.randn(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(value_and_gradient(after, ordinary), value_and_gradient(before, ordinary))
    extreme = torch.tensor([[200.0, -200.0, 1.0, 0.0], [0.0] * 4])
    assert not all(each.isfinite().all() for each in value_and_gradient(before, extreme))
    assert all(each.isfinite().all() for each in value_and_gradient(after, extreme))
    assert comments(after) == comments(before)


@pytest.mark.parametrize("name", ["softmax in steps", "log1p", "logsumexp", "length"])
def test_verify_proves_it(tmp_path, name):
    rule, body = FORMULAS[name]
    fix = offered(warnings_in(tmp_path, loss_source(body), rule)[0], "stable-form")
    lines, passed = verify_findings([{"title": name, "fixes": [{"title": fix.title, "proof": fix.proof.model_dump()}]}])
    assert passed, "\n".join(lines)


@pytest.mark.parametrize("name", WITHHELD)
def test_it_is_withheld_where_it_would_differ(tmp_path, name):
    rule, body = WITHHELD[name]
    [finding] = warnings_in(tmp_path, loss_source(body), rule)
    assert (finding.fixes, len(finding.withheld)) == ([], 1)


@pytest.mark.parametrize("name", [LOG, EXP, ROOT, "negative-root"])
def test_the_examples_do_what_they_say(tmp_path, name):
    rule = RULES[name]
    assert [finding.rule for finding in findings_in(tmp_path, rule.bad)] == [name]
    assert not execute(rule.bad)["result"].isfinite().all()
    assert execute(rule.good)["result"].isfinite().all()


@pytest.mark.parametrize(
    ("rule", "fix_id", "line"),
    [
        (EPS, "finfo-eps", "result = F.normalize(x.relu())"),
        (EPS, "finfo-eps", "result = F.normalize(x.relu(), dim=1,)"),
        (EPS, "finfo-eps", "result = F.cosine_similarity(x.relu(), x)"),
        (EPS, "finfo-eps", "result = x.relu()\nresult += 1e-8\nresult = result.log()"),
        (EPS, "finfo-eps", "result = torch.log(1 - x.sigmoid().clamp(1e-7, 1 - 1e-7))"),
        (EPS, "finfo-eps", "result = torch.atanh(x.clamp(-1 + 1e-6, 1 - 1e-6))"),
        ("mask-overflow", "finfo-min", "result = x.clone()\nresult[x < 0] = torch.finfo(x.float().dtype).min"),
    ],
)
def test_a_guard_is_widened_to_its_dtype(tmp_path, rule, fix_id, line):
    before = (
        f"import torch\nimport torch.nn.functional as F\nx = torch.tensor([[20.0, 4.0], [-1.0, -2.0]]).half()\n{line}\n"
    )
    after = fixed(tmp_path, before, rule, fix_id)
    assert not execute(before)["result"].isfinite().all()
    assert execute(after)["result"].isfinite().all()
    old, new = (execute(source.replace(".half()", ""))["result"] for source in (before, after))
    assert new.equal(old)
