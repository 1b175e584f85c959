"""What a record says about its operands, and the advice that follows from it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe.helpers import fault_of, inf, records_of

pytestmark = pytest.mark.usefixtures("either_path")


def with_value(value):
    batch = torch.rand(4, 3) + 1
    batch[2, 1] = value
    return batch


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(self.function(x))


def advice(cause):
    return " ".join([*cause.fix, cause.snippet or ""])


DOMAINS = [
    (torch.log, 0, "0 at index [2, 1] of the operand"),
    (torch.log, -2, "-2 at index [2, 1] of the operand"),
    (torch.sqrt, -0.5, "-0.5 at index [2, 1] of the operand"),
    (lambda x: x.double().pow(0.25).float(), -1, "-1 at index [2, 1] of the operand"),
    (lambda x: torch.log(x + 1e-8), -1, "-1 at index [2, 1] of the operand"),
    (lambda x: x.T.log().T, 0, "0 at index [1, 2] of the operand"),
    (lambda x: torch.ones(3) / x, 0, "0 at index [2, 1] of the divisor"),
    (torch.rsqrt, 0, "0 at index [2, 1] of the operand"),
]


@pytest.mark.parametrize(("function", "value", "smallest"), DOMAINS)
def test_a_bad_value_in_the_batch_is_pointed_at_and_not_clamped(function, value, smallest, diagnosis):
    record = fault_of(lambda: Apply(function)(with_value(value)).sum().backward())
    assert record.get("smallest") == smallest
    assert record.get("from batch").endswith("came in with the batch")
    cause = diagnosis().cause
    assert "repair or drop it" in cause.fix[0]
    assert "clamp" not in advice(cause)


def test_a_target_is_part_of_the_batch():
    def step():
        x, y = torch.rand(4, 3), with_value(0)
        F.mse_loss(nn.Linear(3, 3)(x), y.log()).backward()

    assert fault_of(step).get("from batch") == "the 0 at index [2, 1] came in with the batch"


def test_a_data_loader_s_batch_is_known_before_any_model_has_seen_it():
    def step():
        for (x,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(with_value(0)), batch_size=4):
            nn.Linear(12, 1)(x.flatten().log()).backward()

    assert fault_of(step).get("from batch") == "the 0 at index [7] came in with the batch"


@pytest.mark.parametrize(
    "function", [lambda x: (x - 1.5).sqrt(), lambda x: (x - 9).relu().log(), lambda x: x / (x * 0)]
)
@pytest.mark.parametrize("in_model", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_value_that_the_code_computed_is_not_blamed_on_the_batch(function, in_model, mode, diagnosis):
    def step():
        batch = with_value(1)
        return Apply(function)(batch) if in_model else function(Apply(torch.sin)(batch))

    record = fault_of(mode()(step))
    assert (record.get("from batch"), record.get("smallest") is None) == (None, False)
    assert "clamp" in advice(diagnosis().cause)


def test_a_divisor_s_smallest_is_the_nearest_to_zero():
    record = fault_of(lambda: torch.full((3,), 1000.0).half() / torch.tensor([-5, 0.001, 2]).half())
    assert (record.kind, record.get("smallest")) == ("overflow", "0.001 at index [1] of the divisor")


LABELS = torch.full((4,), -100)
MASKED_LOSSES = [
    lambda logits: F.cross_entropy(logits, LABELS),
    lambda logits: F.cross_entropy(logits, LABELS, reduction="sum") / (LABELS != -100).sum(),
    lambda logits: F.cross_entropy(logits, LABELS, reduction="sum") / (LABELS != -100).sum().item(),
    lambda logits: (logits[:, 0] * (mask := (LABELS != -100).float())).sum() / mask.sum(),
    lambda logits: logits[LABELS != -100].mean(),
]


@pytest.mark.parametrize("loss", MASKED_LOSSES)
def test_a_batch_whose_labels_are_all_masked_is_said_to_be_that(loss, diagnosis):
    record = fault_of(lambda: loss(nn.Linear(3, 3)(torch.rand(4, 3))).backward())
    assert "mask" in record.get("labels")
    cause = diagnosis().cause
    assert "no label left" in cause.fix[0]
    assert "clamp" not in advice(cause)


@pytest.mark.parametrize(("name", "value", "limit"), [("float8_e5m2", 1e5, "57,344"), ("float8_e5m2", -1e5, "57,344")])
def test_an_overflow_in_a_cast_to_fp8_is_reported_at_that_cast(name, value, limit, diagnosis):
    def round_trip():
        small = torch.tensor([1.0, value]).to(getattr(torch, name))
        return small.bfloat16() * 2

    record = fault_of(round_trip)
    assert (record.kind, record.get("precision"), record.get("code")[:7]) == ("fp8-overflow", "fp8", "small =")
    assert record.get("true size").endswith(f"the fp8 limit of {limit}")
    assert diagnosis().cause.id == "probe-fp8-overflow"


@pytest.mark.parametrize("name", [name for name in dir(torch) if name.startswith(("float8_e4", "float8_e5"))])
@pytest.mark.parametrize("values", [[1.0, 2.0], [-1.0, -2.0], [0.0, -200.0, 200.0], [1.0, 1e6], [-1e6, 1.0]])
def test_a_cast_to_fp8_is_a_fault_exactly_if_it_loses_a_value(name, values):
    def round_trip():
        return torch.tensor(values).to(getattr(torch, name)).float()

    assert [record.kind for record in records_of(round_trip)] == (
        [] if round_trip().isfinite().all() else ["fp8-overflow"]
    )


@pytest.fixture
def efficient_attention():
    """CUDA's operator and autograd node, with CPU kernels that pad the logsumexp with Inf as CUDA's do."""

    def weights(q, k):
        return (q.float() @ k.float().mT).softmax(-1)

    def forward(q, k, v, *_, **__):
        padded = F.pad(torch.zeros(q.shape[:-1]), (0, -q.size(2) % 32), value=inf)
        return (weights(q, k) @ v.float()).half(), padded, torch.tensor(0), torch.tensor(0)

    def backward(gradient, q, k, v, *_, **__):
        return torch.zeros_like(q), torch.zeros_like(k), (weights(q, k).mT @ gradient.float()).half(), None

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
    yield lambda q, k, v: torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)[0]
    library._destroy()


@pytest.mark.skipif(torch.__version__ < (2, 2), reason="a kernel cannot be taken out again")
@pytest.mark.parametrize("length", [32, 33])
def test_the_padding_of_a_logsumexp_hides_no_overflow(efficient_attention, length):
    x = torch.ones(1, 1, length, 4).half()
    x[0, 0, 0] = 9  # Every query attends to this key, so its value collects all of the gradient.
    x.requires_grad_()
    assert records_of(lambda: efficient_attention(x, x, x).float().sum().backward()) == []
    record = fault_of(lambda: (efficient_attention(x, x, x).float() * 2e4).sum().backward())
    assert (record.kind, record.get("operation")) == (
        "gradient-overflow",
        "aten._scaled_dot_product_efficient_attention_backward",
    )
