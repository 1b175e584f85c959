"""The probe is a guest: it leaves torch's other machinery working, and costs the job no memory."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile

from firstfault_probe import probe
from firstfault_probe.compiling import CAN_STAY_COMPILED
from firstfault_probe.run import Watcher
from probe.helpers import fault_of, records_of, small_model, train

X = torch.arange(6.0).view(2, 3) / 4


def per_sample_gradients():
    model = nn.Linear(3, 1)

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).pow(2).sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), X)["weight"]


def forward_mode():
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(nn.Linear(3, 1)(forward_ad.make_dual(X, X) * 2.0)).tangent


def on_fake_tensors():
    with FakeTensorMode():
        return nn.Linear(3, 1)(torch.ones(3).mul_(2)).shape


def a_real_model_on_fake_tensors():
    model = nn.Linear(3, 1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        return model(X).shape


def batched_gradients():
    model = nn.Linear(3, 1)
    return torch.autograd.grad(model(X)[:, 0], model.weight, torch.eye(2), is_grads_batched=True)[0]


def traced_module():
    return [str(node.target) for node in make_fx(nn.Softmax(0))(X).graph.nodes]


def traced_operations():
    graph = make_fx(lambda x: (x.clone().mul_(3) + torch.empty(3).zero_()).exp())(X).graph
    return [str(node.target) for node in graph.nodes]


def flex():
    from torch.nn.attention.flex_attention import flex_attention

    with torch.no_grad():
        return flex_attention(*[torch.randn(1, 1, 8, 16)] * 3, score_mod=lambda score, b, h, q, k: score + q - k)


def cond():
    return torch.cond(X.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (X,))


def swapped_weights():
    model = small_model()
    train(model, 2)
    for weight in model.parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(weight.detach() * 2))
    weight = next(model.parameters())
    weight.register_hook(torch.zeros_like)
    weight.sum().backward()
    return weight.detach() + weight.grad


def needs_torch(*version):
    return pytest.mark.skipif(torch.__version__ < version, reason="this torch does not have it on a CPU")


MACHINERY = [
    pytest.param(lambda: torch.func.jvp(lambda x: x * 2.0, (X,), (X,))[1], id="jvp"),
    pytest.param(lambda: torch.func.jacfwd(lambda x: x * torch.ones(3))(X), id="jacfwd"),
    pytest.param(lambda: torch.func.hessian(lambda x: x.sin().sum())(X), id="hessian"),
    pytest.param(lambda: torch.vmap(nn.Softmax(0))(X), id="vmap"),
    pytest.param(
        lambda: torch.func.functionalize(nn.Sequential(nn.Linear(3, 3), nn.ReLU(True)))(X), id="functionalize"
    ),
    pytest.param(lambda: nn.Linear(3, 1, device="meta")(X.to("meta")).shape, id="meta"),
    pytest.param(lambda: torch.empty(3, dtype=torch.int8).zero_().view(torch.uint8) / 2, id="bytes"),
    per_sample_gradients,
    forward_mode,
    on_fake_tensors,
    a_real_model_on_fake_tensors,
    batched_gradients,
    traced_module,
    traced_operations,
    pytest.param(flex, marks=needs_torch(2, 5)),
    pytest.param(cond, marks=needs_torch(2, 3)),
    pytest.param(swapped_weights, marks=needs_torch(2, 3)),
]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize("action", MACHINERY)
def test_torch_s_own_machinery_gives_what_it_gives_unprobed(action, light, capsys):
    def result(context):
        torch.manual_seed(0)
        with context:
            value = action()
        return value.tolist() if isinstance(value, torch.Tensor) else value

    assert result(probe(light=light)) == result(contextlib.nullcontext())
    assert "firstfault-probe" not in capsys.readouterr().err


@pytest.mark.parametrize("light", [False, True])
def test_a_model_can_be_exported_and_the_probe_goes_on_afterwards(light):
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), torch.randn(2, 4, 8)
    strict = {"strict": True} if torch.__version__ >= (2, 2) else {}  # Before that there was no other way.

    def export_and_train():
        program = torch.export.export(model, (inputs,), **strict)
        assert "softmax" in str(program.graph)
        train(model, 3, lambda step: inputs * (torch.nan if step == 2 else 1))

    record = fault_of(export_and_train, light=light)
    assert record.kind == ("bad-input" if light else "nan-from-inf")
    assert record.step == 2 or not CAN_STAY_COMPILED  # Before 2.3, Dynamo strips the hooks that count steps.


def test_a_job_s_tensors_are_freed_when_they_would_be_unprobed(either_path):
    gc.disable()
    try:
        with probe():
            x = torch.randn(64, 64)
            scores = (x @ x).masked_fill_(x > 3, -torch.inf)
            ratios = scores / 0
            result = ratios.nan_to_num()
            storages = [
                torch.multiprocessing.reductions.StorageWeakRef(t.untyped_storage()) for t in (x, scores, ratios)
            ]
            alive = weakref.ref(result)
            del x, scores, ratios, result
            assert alive() is None
            assert [storage.expired() for storage in storages] == [True] * 3
    finally:
        gc.enable()


def allocated_bytes(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def test_gradients_that_came_by_a_collective_are_not_copied(either_path, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(512, 512))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            model(torch.ones(1, 512)).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        step(), step()
        plain = allocated_bytes(step)
        with probe():
            assert allocated_bytes(step) - plain < 512 * 512 * 4 / 10
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("broken", ["aminmax", "stack", "empty"])
def test_running_out_of_memory_in_a_check_costs_only_that_check(broken, tape, monkeypatch, capsys):
    def losses(context):
        model = small_model()
        with context:
            torch.empty_like(X).zero_()
            return train(model, 2, optimizer=torch.optim.Adam(model.parameters()))

    plain = losses(contextlib.nullcontext())
    real = getattr(torch, broken)

    def in_the_probe(*args, **kwargs):
        if "firstfault_probe" in sys._getframe(1).f_code.co_filename:
            raise MemoryError
        return real(*args, **kwargs)

    monkeypatch.setattr(torch, broken, in_the_probe)
    assert losses(probe()) == plain
    assert "were not checked: MemoryError" in capsys.readouterr().err


EVENTS = [name for name in vars(Watcher) if name.endswith(("_called", "_returned", "_ready", "_ended"))]


@pytest.mark.parametrize(
    ("light", "broken"),
    [
        *((True, f"light.watcher.LightWatcher.{event}") for event in [*EVENTS, "close"]),
        *((False, f"full.watcher.FullWatcher.{event}") for event in EVENTS),
        (True, "light.watcher._is_readable"),
        (True, "session.loss_scale_in"),
        (False, "layers.Layers.enter"),
        (False, "steps.Steps.optimizer_called"),
    ],
)
def test_an_error_in_any_hook_does_not_reach_the_job(light, broken, monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError

    plain = train(small_model(), 2)
    monkeypatch.setattr(f"firstfault_probe.{broken}", fail)
    with probe(light=light):
        assert train(small_model(), 2) == plain
    assert "were not checked: RuntimeError" in capsys.readouterr().err


def test_a_value_is_not_blamed_when_the_check_of_its_removal_fails(monkeypatch, capsys):
    def guarded_ratio():
        ratio = torch.zeros(2) / 0
        monkeypatch.setattr(torch, "aminmax", None)
        ratio.nan_to_num()

    assert records_of(guarded_ratio) == []
    assert "aten.nan_to_num were not checked" in capsys.readouterr().err


def test_a_copy_for_saving_that_fails_does_not_end_the_job(monkeypatch, tmp_path, capsys):
    def out_of_memory(_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(torch.Tensor, "clone", out_of_memory)
    assert records_of(lambda: torch.ones(2).add_(1).add_(1), save=tmp_path) == []
    assert capsys.readouterr().err.count("some results of aten.add_ were not checked") == 1
