"""Runs each parallel wrapper with and without a fault on rank 1, and prints what the probe found as JSON."""

import contextlib
import json
import sys

import torch
import torch.distributed as dist
from gloo import shut_down
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from firstfault_probe import probe


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.linear(x).abs().sqrt()


def sharded(model):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "fully_shard": sharded,
}
if torch.__version__ < (2, 13):
    del WRAPPERS["fully_shard"]  # That of 2.6 needs a GPU.


def train(wrap, zeros_at=None, scaler=None, steps=3):
    """Zeros on rank 1 leave its forward pass finite and make its gradients NaN, which then reach rank 0."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(Block(), Block()))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    torch.manual_seed(dist.get_rank())
    losses = []
    for step in range(1, steps + 1):
        is_bad = zeros_at is not None and step >= zeros_at and dist.get_rank() == 1
        loss = model(torch.randn(4, 8) * (not is_bad)).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


@contextlib.contextmanager
def logged_as(name):
    with open(f"{name}-{dist.get_rank()}.log", "w") as log, contextlib.redirect_stderr(log):
        yield


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
found = {}
for name, wrap in WRAPPERS.items():
    unprobed = train(wrap)
    for mode in ("full", "light"):
        with probe(light=mode == "light"):
            is_same = train(wrap) == unprobed
        with logged_as(f"{name}-{mode}"), probe(light=mode == "light", keep_going=True):
            train(wrap, zeros_at=2)
        found[f"{name}-{mode}"] = is_same
with logged_as("scaler"), probe(keep_going=True):
    train(WRAPPERS["ddp"], zeros_at=2, scaler=torch.amp.GradScaler("cpu"), steps=9)
sys.stdout.write(json.dumps(found) + "\n")
vars(mesh).pop("_pg_registry", None)  # DTensor's caches keep the mesh for good
shut_down()
