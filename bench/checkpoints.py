"""Time and memory of `firstfault diagnose` on checkpoints of two sizes, beside reading the same file.

    python bench/checkpoints.py [--megabytes 1024]

Both run as whole processes on a file in the page cache, and times are CPU seconds. Exits 1 if memory grows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from metric_files import measure

MAX_GROWTH_MEGABYTES = 10

# In a process of its own, since a child's peak memory starts from its parent's.
WRITE = """
import sys, torch
from safetensors.torch import save_file
for path, dtype, megabytes, value in zip(*[iter(sys.argv[1:])] * 4):
    dtype = getattr(torch, dtype)
    block = (torch.randn(2**20 // dtype.itemsize) * float(value)).to(dtype)
    state = {f"layers.{index}.weight": block.repeat(int(megabytes) // 8) for index in range(8)}
    (save_file if path.endswith(".safetensors") else torch.save)(state, path)
"""
READ = """
import sys
with open(sys.argv[1], "rb") as file:
    while file.read(256 * 1024):
        pass
"""
CASES = [("safetensors", "bfloat16", "0.02"), ("pt", "float32", "0.02"), ("pt", "float32", "nan")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    large = parser.parse_args().megabytes
    is_flat = True
    print("| File | MB | Read, s | diagnose, s | Ratio | Peak MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix, dtype, value in CASES:
            paths = {size: Path(folder, f"{size}.{suffix}") for size in (large // 8, large)}
            arguments = [str(each) for size, path in paths.items() for each in (path, dtype, size, value)]
            subprocess.run([sys.executable, "-c", WRITE, *arguments], check=True)
            peaks = []
            for size, path in paths.items():
                _, reading, _ = measure("-c", READ, str(path))
                output, seconds, peak = measure("-m", "firstfault", "diagnose", str(path), "--format", "json")
                assert json.loads(output)["checkpoints"][0]["state"] == ("not-finite" if value == "nan" else "clean")
                name = f"{dtype} .{suffix}{', all NaN' if value == 'nan' else ''}"
                print(f"| {name} | {size} | {reading:.2f} | {seconds:.2f} | {seconds / reading:.1f} | {peak:.0f} |")
                peaks.append(peak)
                path.unlink()
            is_flat &= peaks[1] - peaks[0] <= MAX_GROWTH_MEGABYTES
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main())
