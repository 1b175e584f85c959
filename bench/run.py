"""What `firstfault run` costs, with all default checks on.

It measures the time of a training step, the checks' read-backs from the device and the tensors that they keep, the time
added to a job, and memory over much output.

    python bench/run.py [--rounds N] [--megabytes N]

Plain and watched jobs take turns, and each is compared with the other of its round. Exits 1 if a figure is over its
limit, or if the watched job's losses or weights differ in any bit.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = [sys.executable, "-m", "firstfault", "run", "--"]
MAX_STEP_RATIO, MAX_ADDED_SECONDS, MAX_MEMORY_RATIO = 1.05, 1.0, 1.2
MAX_READ_BACKS, MAX_KEPT_SHARE = 2, 0.05  # in any one step; of the model's size

SMALL_STEP = ("300", "4", "32")  # steps, batch and length
USUAL_STEP = ("40", "8", "128")  # the batch of bench/probe.py

# Steps, each with a line of output and a module made anew, so that whatever is paid for each step shows.
# A shared machine's speed drifts by half within seconds, so each step is measured against plain Python beside it.
TRAINING = """
import hashlib, statistics, sys, time, torch
from torch import nn
torch.set_num_threads(1)
torch.manual_seed(0)
block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(block, 2), nn.Linear(64, 100))
optimizer, digest, costs = torch.optim.AdamW(model.parameters()), hashlib.sha256(), []
steps, batch, length = map(int, sys.argv[1:])
for step in range(steps):
    start = time.perf_counter()
    tokens = torch.randint(100, (batch, length + 1))
    loss = nn.CrossEntropyLoss()(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    paused = time.perf_counter()
    sorted(map(str, range(8000)))
    yardstick = time.perf_counter() - paused
    print(f"step {step} loss {loss.item()}", flush=True)
    costs.append((time.perf_counter() - start - yardstick) / yardstick)
    digest.update(loss.item().hex().encode())
for weights in model.parameters():
    digest.update(bytes(weights.detach().flatten().view(torch.uint8).tolist()))
print(statistics.median(costs), digest.hexdigest())
"""
# The first steps, where the checks do most, with a DataLoader, accumulation and evaluations.
# A dispatch mode would switch the checks off, so the methods that read a tensor's values are counted instead.
COUNTING = """
import collections, gc, sys, torch
from torch import nn
reads, step, is_on_device = collections.Counter(), 0, True
def counted(read):
    def method(*args, **kwargs):
        reads[step] += is_on_device and sys._getframe(1).f_globals["__name__"].startswith("firstfault_probe.")
        return read(*args, **kwargs)
    return method
for name in "tolist item cpu numpy __bool__ __float__ __int__ __index__".split():
    setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
sizes = []
def note_tensors(*_):
    gradients = [each.grad for each in model.parameters()]  # Python sees them only once they are asked for.
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    sizes.append(sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()))
torch.optim.SGD([torch.zeros(1)])
gc.freeze()
torch.manual_seed(0)
block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(block, 2), nn.Linear(64, 100))
optimizer, passes = torch.optim.AdamW(model.parameters()), int(sys.argv[1])
optimizer.register_step_pre_hook(note_tensors)
loader = torch.utils.data.DataLoader(torch.randint(100, (4 * 6 * passes, 9)), 4, shuffle=True)
for epoch in range(3):
    model.train()
    batches = iter(loader)
    for at in range(1, len(loader) + 1):
        is_on_device = False  # A batch is on the host until the loop has it.
        tokens = next(batches)
        is_on_device = True
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        if at % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
            note_tensors()
            step += 1
    model.eval()
    with torch.no_grad():
        model(tokens)
print(max(reads.values(), default=0), sum(each.nbytes for each in model.parameters()), *sizes)
"""
ENDINGS = {"healthy": "print('done')", "failing": "rows = [1, 2]\nrows[2]"}  # too short for our start to overlap
TALKATIVE = r"""
import random, sys
left, step = int(sys.argv[1]) * 10**6, 0
while left > 0:
    step += 1
    left -= sys.stdout.write(f"step {step} loss {2 + random.random():.4f} lr 3e-4 grad_norm {random.random():.3f}\n")
    left -= sys.stderr.write(f"\r{step % 100:3}%|#####     | {step}/1000000000 [00:12<00:12, 41.0it/s]")
    if step % 100 == 0:
        left -= sys.stderr.write(f"\nWARNING: sample {random.getrandbits(64):x} was cut to its maximum length\n")
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--megabytes", type=int, default=1000, help="the most output; the least is a tenth of it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        passed = [steps(arguments.rounds, USUAL_STEP, MAX_STEP_RATIO), steps(arguments.rounds, SMALL_STEP)]
        passed += [footprint(passes) for passes in (1, 8)]
        passed += [added_time(arguments.rounds), memory(arguments.megabytes)]
    return int(not all(passed))


def job(code: str, *arguments: str) -> list[str]:
    Path("job.py").write_text(code)
    return [sys.executable, "job.py", *arguments]


def steps(rounds: int, size: tuple[str, str, str], limit: float | None = None) -> bool:
    command, ratios, digests = job(TRAINING, *size), [], set()
    for _ in range(rounds):
        plain, watched = (subprocess.check_output([*before, *command], text=True).split()[-2:] for before in ([], RUN))
        ratios.append(float(watched[0]) / float(plain[0]))
        digests |= {plain[1], watched[1]}
    ratio = statistics.median(ratios)
    target = f" (at most {limit})" if limit else ""
    print(f"a step on {size[1]}x{size[2]} tokens: {ratio:.3f}x{target}, from {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"losses and weights: {'the same, bit for bit' if len(digests) == 1 else 'DIFFERENT'}")
    return ratio <= (limit or ratio) and len(digests) == 1


def footprint(passes: int) -> bool:
    command = job(COUNTING, str(passes))
    (_, model, *plain), (reads, _, *watched) = (
        map(int, subprocess.check_output([*before, *command], text=True).split()) for before in ([], RUN)
    )
    share = max(ours - theirs for ours, theirs in zip(watched, plain, strict=True)) / model
    print(f"backward passes in a step: {passes}")
    print(f"  most read-backs in one step: {reads} (at most {MAX_READ_BACKS})")
    print(f"  most tensors kept: {share:.1%} of the model's size (at most {MAX_KEPT_SHARE:.0%})")
    return 0 < reads <= MAX_READ_BACKS and share <= MAX_KEPT_SHARE  # With no read-back the checks were off.


def added_time(rounds: int) -> bool:
    added = {}
    for name, code in ENDINGS.items():
        command = job(code)
        added[name] = statistics.median(seconds([*RUN, *command]) - seconds(command) for _ in range(rounds))
        print(f"added to a {name} job: {added[name]:.2f} s (under {MAX_ADDED_SECONDS:g})")
    return max(added.values()) < MAX_ADDED_SECONDS


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, capture_output=True, check=False)
    return time.perf_counter() - start


def memory(megabytes: int) -> bool:
    peaks = []
    for size in (megabytes // 10, megabytes):
        process = subprocess.Popen(
            [*RUN, *job(TALKATIVE, str(size))], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, status
        peaks.append(usage.ru_maxrss / 1024)
        print(f"{size} MB of output: {peaks[-1]:.0f} MB of memory")
    print(f"ten times the output: {peaks[1] / peaks[0]:.2f}x the memory (at most {MAX_MEMORY_RATIO})")
    return peaks[1] <= MAX_MEMORY_RATIO * peaks[0]


if __name__ == "__main__":
    sys.exit(main())
