"""What the probe costs: one training step of a small transformer, plain, probed and under detect_anomaly.

    python bench/probe.py [--rounds N] [--width N]

The variants take turns, and each round's time is divided by the plain step's of the same round, so that other load on
the machine cancels out. Exits 1 if a median ratio is over its limit.
"""

import argparse
import contextlib
import io
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firstfault_probe import probe

LAYERS, HEADS, BATCH, LENGTH, VOCABULARY = 4, 4, 8, 128, 1000


@contextlib.contextmanager
def with_tape() -> Iterator[None]:
    """Checks go on a tape as they do on a GPU. This shows that path's work, and says nothing of a GPU's own times."""
    with mock.patch("firstfault_probe.full.checker.must_wait_for", lambda tensor: True), probe():
        yield


VARIANTS: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "plain": contextlib.nullcontext,
    "probe --from-step, before that step": lambda: probe(from_step=10**9),
    "probe --light": lambda: probe(light=True),
    "probe": probe,
    "probe, on the path for a GPU": with_tape,
    "detect_anomaly": lambda: torch.autograd.set_detect_anomaly(True),
}
LIMITS = {"probe --light": 1.05, "probe": 1.2}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--width", type=int, default=256)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    step = training_step(arguments.width)

    seconds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for _ in range(arguments.rounds):
        for name, variant in VARIANTS.items():
            with contextlib.redirect_stderr(io.StringIO()), variant():
                step()  # A session's first step also names the modules and sorts the operations.
                start = time.process_time()
                step()
                seconds[name].append(time.process_time() - start)

    print(f"torch {torch.__version__}, one thread, {LAYERS} layers of width {arguments.width}, {BATCH}x{LENGTH} tokens")
    over = False
    for name, times in seconds.items():
        ratio = statistics.median(each / plain for each, plain in zip(times, seconds["plain"], strict=True))
        limit = f"  (at most {LIMITS[name]})" if name in LIMITS else ""
        print(f"{name:36} {statistics.median(times) * 1000:7.1f} ms  {ratio:.2f}x{limit}")
        over |= ratio > LIMITS.get(name, ratio)
    return int(over)


def training_step(width: int) -> Callable[[], None]:
    torch.manual_seed(0)
    blocks = (Block(width) for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class Block(nn.Module):
    """With hand-written attention and a -inf mask, which is more work for the probe than a fused kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.mask = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT * q.size(-1) ** -0.5 + self.mask).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


if __name__ == "__main__":
    sys.exit(main())
