"""What is a fault and what is not, one operation at a time."""

import runpy

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe.helpers import Attention, Root, fault_of, half, inf, nan, records_of, small_model, train

pytestmark = pytest.mark.usefixtures("either_path")

LOWEST = torch.finfo(torch.float16).min
EYE = torch.eye(2).bool()


def large(*shape):
    return torch.full(shape, 300.0).half()


def garbage():
    """Uninitialised memory that is sure to hold NaN: torch's deterministic mode fills it so."""
    torch._C._set_deterministic_algorithms(True)
    try:
        return torch.empty(4, 4)
    finally:
        torch._C._set_deterministic_algorithms(False)


def buckets():
    distance = torch.arange(4)
    far = (torch.log(distance.float() / 2) / 3 * 8).to(torch.long)
    return torch.where(distance < 2, distance, far)


def inverse_degrees():
    scale = torch.tensor([0.0, 4.0]).pow(-0.5)
    scale[scale == inf] = 0
    return scale * 2


def empty_row(scores):
    return scores.masked_fill(torch.tensor([[True], [False]]), -inf)


def guarded_softmax():
    weights = empty_row(torch.ones(2, 2, requires_grad=True)).softmax(-1)
    mixed = weights @ torch.ones(2, 2)
    mixed.nan_to_num().sum().backward()


def guarded_ratio():
    count = torch.tensor([0.0, 2.0])
    return torch.where(
        count > 0,
        count / count,
        0.0,
    )


def filled_in_slices():
    buffer = garbage()
    buffer[:2] = 1.0
    buffer.half()
    buffer[2:] = 1e5
    return buffer


FAULTS = {
    "cast-overflow": [
        lambda: torch.tensor([1e5]).half(),
        lambda: torch.tensor([-1e5, 1.0]).half(),
        lambda: half(0).copy_(torch.tensor([1e5])),
        lambda: torch.tensor([70000]).half(),
        lambda: torch.tensor([1e5]).type_as(half(0)),
        lambda: filled_in_slices().half(),
    ],
    "attention-overflow": [
        lambda: torch.baddbmm(half(0, -inf), large(1, 2, 2), large(1, 2, 2)).softmax(-1),
        lambda: torch.baddbmm(half(0, -inf), -large(1, 2, 2), large(1, 2, 2)).softmax(-1),
    ],
    "square-overflow": [lambda: half(300).pow(2), lambda: (x := half(300)) * x, lambda: half(300, -300).var()],
    "overflow": [
        lambda: half(60000) + half(60000),
        lambda: half(-40000) - half(40000),
        lambda: half(60000).mul_(2),
        lambda: half(12).exp(),
        lambda: torch.add(half(60000), half(60000), out=half(0)),
        lambda: half(60000, 0) + half(60000, -inf),
        lambda: half(-inf, 60000).mul_(2),
        lambda: torch._foreach_mul_([half(1), half(60000)], 2),
        lambda: half(60000, 60000).sum(),
    ],
    "runaway-values": [lambda: torch.tensor([100.0]).exp(), lambda: torch.tensor([100.0]).bfloat16().exp()],
    "masked-row": [
        lambda: torch.ones(2, 2).masked_fill(torch.tensor([[True], [False]]), -inf).softmax(-1),
        lambda: (half(-20, -20) + LOWEST).float().softmax(-1),
    ],
    "nan-from-inf": [lambda: torch.ones(2, 2).masked_fill(EYE, -inf) * 0, lambda: torch.zeros(2) * -inf],
    "division-by-zero": [
        lambda: torch.zeros(2) / torch.zeros(2),
        lambda: torch.ones(2) / 0,
        lambda: torch.zeros(2).rsqrt() * 0,
        lambda: F.normalize(half(0, 0), dim=0),
    ],
    "log-of-zero": [lambda: torch.tensor([0.0, 0.5]).log().mean(), lambda: torch.zeros(2).log()],
    "invalid-operation": [lambda: torch.tensor([-1.0]).sqrt(), lambda: torch.tensor([-1.0]).log_()],
    "empty-mean": [lambda: torch.ones(0).mean()],
    "no-labels": [lambda: F.cross_entropy(torch.ones(2, 3), torch.tensor([-100, -100]))],
    "bad-input": [
        lambda: torch.from_numpy(numpy.full(5000, nan)).mul_(2),
        lambda: nn.Linear(2, 2)(torch.tensor([1.0, nan])),
        lambda: nn.Linear(2, 2)(torch.tensor([1.0, inf])),
        lambda: nn.LayerNorm(2)(torch.tensor([1.0, inf])),
    ],
}

INTENDED = [
    lambda: torch.ones(2, 2).masked_fill(EYE, -inf).softmax(-1),
    lambda: (torch.ones(2, 2) + torch.full((2, 2), -inf).triu(1)).mul(0.5).log_softmax(-1).exp(),
    lambda: torch.where(EYE, torch.ones(2, 2), -inf).logsumexp(-1),
    lambda: half(-20, 1) + half(LOWEST, 0),
    lambda: half(-20, 1).add_(half(LOWEST, 0)),
    lambda: half(LOWEST, 0).add_(half(-20, 1)),
    lambda: half(LOWEST, 0) + half(LOWEST, 0),
    lambda: half(LOWEST, 1) / 0.5,
    lambda: half(LOWEST, 40) - 40,
    lambda: half(1, 0) * -1e9,
    lambda: torch.tensor([torch.finfo(torch.float32).min, 0]).bfloat16(),
    lambda: torch.tensor([-1e9, 3.0]).half(),
    lambda: torch.tensor([-1e6, 0.0]).half(),
    lambda: (torch.tensor([1.0, 0.0]).log() + 1).softmax(-1),
    lambda: torch.minimum(torch.full((2,), inf) + 1, torch.ones(2)),
    lambda: torch.tensor([1.0, nan]).nanmean(),
    lambda: torch.tensor([1.0, nan, inf]).isfinite(),
    lambda: torch.tensor([1.0, nan]).clone().half().float().nan_to_num() * 2,
    lambda: (garbage() * 2).half(),
    lambda: garbage().clone().mul_(0),
    lambda: garbage().normal_() * 2,
    lambda: torch.addmm(torch.full((2, 2), nan), torch.ones(2, 2), torch.ones(2, 2), beta=0),
    lambda: torch.mul(torch.ones(2), 2, out=torch.full((2,), nan)) + 1,
    lambda: torch.full((4,), 3e38) * 1,
    lambda: torch.zeros(3, requires_grad=True).norm().backward(),
    lambda: torch.zeros(3, requires_grad=True).pow(torch.zeros(3)).sum().backward(),
    lambda: F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 4)] * 3, torch.full((2, 2), -inf).triu(1)),
    lambda: F.ctc_loss(torch.zeros(1, 1, 3), torch.tensor([[1, 2]]), [1], [2], zero_infinity=True),
    lambda: torch.eye(2).to_sparse() @ torch.ones(2, 2) + torch.ones(2, 2, dtype=torch.complex64).abs(),
    lambda: nn.Linear(2, 2, device="meta")(torch.ones(2, device="meta")),
    lambda: torch.vmap(torch.func.grad(lambda x: x.square().sum()))(torch.ones(2, 2)),
    lambda: torch.distributions.Categorical(logits=torch.tensor([0.0, -inf])).entropy(),
    lambda: torch.isclose(half(-inf, 1), half(-inf, 1)),
    lambda: torch.testing.assert_close(half(inf, 1), half(inf, 1)),
    lambda: empty_row(torch.ones(2, 2)).softmax(-1).masked_fill(torch.tensor([[True], [False]]), 0.0) * 2,
    lambda: torch.where((p := half(0, 0.5)) > 0, p * p.log(), 0.0).sum(),
    guarded_softmax,
    guarded_ratio,
    buckets,
    inverse_degrees,
]


@pytest.mark.parametrize(("kind", "action"), [(kind, each) for kind, actions in FAULTS.items() for each in actions])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_fault_is_named_at_its_line(kind, action, mode):
    record = fault_of(mode()(action))
    assert record.kind == kind
    assert record.get("at").startswith(f"{__file__}:{action.__code__.co_firstlineno} ")


@pytest.mark.parametrize("action", INTENDED, ids=lambda action: f"line{action.__code__.co_firstlineno}")
def test_what_is_meant_passes(action, capsys):
    records_of(action)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        ("square-overflow", lambda: half(300).pow(2).nan_to_num()),
        ("division-by-zero", lambda: torch.where(EYE, torch.zeros(2) / 0, 0.0)),
        ("division-by-zero", lambda: (ratio := torch.zeros(2) / 0).nan_to_num() + ratio),
    ],
)
def test_a_guard_excuses_neither_an_overflow_nor_a_nan_that_gets_past_it(kind, action):
    assert fault_of(action).kind == kind


def test_only_looking_for_a_nan_does_not_remove_it():
    assert fault_of(lambda: empty_row(torch.ones(2, 2)).softmax(-1).isnan()).kind == "masked-row"


def test_a_nan_that_is_replaced_but_spoils_the_gradient_is_reported():
    scores = torch.ones(2, 2, requires_grad=True)
    record = fault_of(lambda: (scores + empty_row(torch.zeros(2, 2))).softmax(-1).nan_to_num().sum().backward())
    assert record.kind == "masked-row"
    assert "gradient" in record.get("guard")


def test_the_record_says_what_overflowed_and_by_how_much():
    model = nn.Sequential(nn.Identity(), Attention()).half()
    record = fault_of(lambda: model(torch.randn(2, 4, 8).half() * 1000))
    assert (record.kind, record.step) == ("attention-overflow", 1)
    assert record.get("code") == "scores = q @ k.mT"
    assert record.get("module") == "1 (Attention)"
    assert record.get("operation") == "aten.bmm"
    assert record.get("operand").startswith("float16 [2, 4, 8], largest ")
    assert record.get("true size").endswith("times the fp16 limit of 65,504")


def test_a_norm_whose_overflow_would_end_as_zeros_is_caught():
    def rms_norm(x):
        return x / x.pow(2).mean().float().sqrt()

    assert rms_norm(half(300, 1)).tolist() == [0, 0]
    assert fault_of(lambda: rms_norm(half(300, 1))).kind == "square-overflow"


def test_a_backward_fault_is_placed_at_its_forward_line():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), Root())
    record = fault_of(lambda: model(torch.zeros(2)).sum().backward())
    assert (record.kind, record.get("phase"), record.get("node")) == ("division-by-zero", "backward", "SqrtBackward0")
    assert (record.get("code"), record.get("module")) == ("return x.abs().sqrt()", "1 (Root)")


@pytest.mark.parametrize("foreach", [False, True])
def test_adam_on_half_weights_is_caught_in_the_optimizer(foreach):
    weight = nn.Parameter(half(1, 1))
    weight.grad = half(0, 1)
    optimizer = torch.optim.Adam([weight], foreach=foreach)
    record = fault_of(lambda: optimizer.step())
    assert (record.kind, record.get("phase")) == ("optimizer-underflow", "optimizer")
    assert "adam.py" in record.get("library")


def test_a_loaded_weight_is_reported_as_that():
    model = small_model()
    model.load_state_dict({**model.state_dict(), "1.out.bias": torch.full((8,), nan)})
    record = fault_of(lambda: train(model, 1, dtype=torch.bfloat16))
    assert (record.kind, record.get("weight")) == ("bad-weights", "1.out.bias")


def test_a_weight_that_was_never_initialised_is_reported_as_that():
    def run():
        layer = nn.Linear(4, 4)
        layer.weight = nn.Parameter(garbage())
        layer(torch.ones(4))

    record = fault_of(run)
    assert (record.kind, record.get("weight")) == ("bad-weights", "weight")
    assert record.get("origin").endswith("in garbage")


@pytest.mark.parametrize("then", [lambda out: out + 1, lambda out: torch.cat([out, out]) + 1])
def test_a_kernel_that_torch_does_not_see_is_not_blamed_on_the_next_operation(then):
    def kernel(x):
        out = torch.empty_like(x)
        out.numpy()[:] = numpy.frombuffer(b"\x01\x02\xc3\x7f" * 3, numpy.float32)  # a NaN that was not there before
        return out

    record = fault_of(lambda: then(kernel(torch.ones(3))))
    assert record.kind == "hidden-kernel"
    assert record.get("origin").endswith("in kernel")
    assert "made" not in record.summary


def test_an_excused_infinity_that_reaches_the_loss_is_reported():
    logits = torch.zeros(1, 2, requires_grad=True)
    record = fault_of(lambda: F.cross_entropy(logits.masked_fill(EYE[0], -inf), torch.tensor([0])).backward())
    assert record.kind == "reached-loss"


def test_going_on_reports_each_place_once_and_not_what_it_spreads_to():
    def run():
        for _ in range(3):
            (half(300).pow(2) * 0 + 1).float().sqrt()
        torch.tensor([-1.0]).sqrt()

    assert [record.kind for record in records_of(run)] == ["square-overflow", "invalid-operation"]


@pytest.mark.parametrize(
    "action",
    [lambda: half(300).pow_(2), lambda: torch.tensor([1e5]).half(), lambda: torch._foreach_mul_([half(60000)], 2)],
)
def test_saved_operands_repeat_the_fault(action, tmp_path, capsys):
    record = fault_of(action, save=tmp_path / "my operands")
    (script,) = (tmp_path / "my operands").glob("*.py")
    assert str(script) in record.get("reproduce")
    runpy.run_path(str(script))
    assert capsys.readouterr().out == "torch.float16 [1] NaN: 0 Inf: 1\n"


def test_operands_over_the_cap_are_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("firstfault_probe.full.saving.MAX_SAVED_BYTES", 100)
    assert fault_of(lambda: large(8, 8).pow(2), save=tmp_path).get("saved").startswith("nothing: ")
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_left_behind():
    backward = torch.autograd.backward
    fault_of(lambda: half(300).pow(2))
    assert half(300).pow(2).isinf()
    assert torch.autograd.backward is backward
    assert not nn.modules.module._global_forward_hooks
