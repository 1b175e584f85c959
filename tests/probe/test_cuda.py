"""What differs on a GPU: the backward pass runs on another thread, and reading a value back waits for the device."""

import contextlib

import pytest
import torch
from torch import nn

from firstfault_probe import compare, probe
from probe.helpers import Root, fault_of, large_at, small_model, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("light", [False, True])
def test_a_forward_overflow_under_autocast(light):
    record = fault_of(lambda: train(small_model().cuda(), 5, large_at(3), dtype=torch.float16), light=light)
    assert (record.step, record.get("module")) == (3, "1 (Attention)")


def test_a_backward_fault_has_its_forward_line():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), Root()).cuda()
    assert fault_of(lambda: train(model, 1, lambda _: torch.zeros(8))).get("code") == "return x.abs().sqrt()"


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaled_run_is_quiet_and_unchanged(fused, light):
    def losses(context):
        model, scaler = small_model().cuda(), torch.amp.GradScaler("cuda", init_scale=2.0**24)
        with context:
            return train(model, 16, None, torch.optim.AdamW(model.parameters(), fused=fused), scaler, torch.float16)

    assert losses(probe(light=light)) == losses(contextlib.nullcontext())


def test_the_light_probe_does_not_wait_for_the_device_within_a_step():
    model, inputs = small_model().cuda(), torch.randn(2, 4, 8).cuda()
    with probe(light=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(inputs).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        optimizer.step()


def test_the_cast_is_the_cause_with_triton_too():
    assert compare(nn.LayerNorm(768).cuda(), torch.randn(2, 768).cuda() * 1e5).verdict == "cast"


def test_the_full_probe_does_not_wait_for_the_device_within_a_pass():
    model, inputs = small_model().cuda(), torch.randn(2, 4, 8).cuda()

    @contextlib.contextmanager
    def no_waits():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with probe() as session:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with no_waits():
            loss = model(inputs).sum()
            torch.autograd.grad(loss, list(model.parameters()))
        optimizer.step()
    assert session.run._notes == set()  # A wait in a check would have become a note.


def test_a_fault_on_another_stream_is_found():
    def overflow():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            torch.full((2,), 300.0, device="cuda", dtype=torch.float16).pow(2)

    assert fault_of(overflow).kind == "square-overflow"


def test_a_nan_is_reported_before_sampling_from_it_ends_the_device():
    record = fault_of(lambda: torch.multinomial(torch.tensor([-1.0, 1.0]).cuda().sqrt(), 1))
    assert record.kind == "invalid-operation"
