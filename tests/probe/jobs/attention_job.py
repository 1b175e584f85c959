"""Two ranks train under fp16 autocast. One of them meets a batch whose attention scores outgrow fp16."""

import math

import torch
import torch.distributed as dist
from gloo import shut_down
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        weights = scores.softmax(dim=-1)
        return self.head(self.norm(weights @ v))


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(dist.get_rank())
for step in range(1, 31):
    x = torch.randn(4, 6, 8) * (1000 if (step, dist.get_rank()) == (5, 1) else 1)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = (model(x).float() - 2).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"[rank {dist.get_rank()}] step {step} loss={loss.item():.4f}\n", end="", flush=True)
del model, optimizer, loss
shut_down()
