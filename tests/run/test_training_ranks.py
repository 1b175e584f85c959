"""The comparison of ranks' weights, for many small jobs in one real torchrun. `# <-` marks the line to change."""

import json
import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("loops")
PRELUDE = f"""{(FOLDER / "prelude.txt").read_text()}
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
rank = dist.get_rank()
X = X + rank
"""
CASES = re.findall(r"^--- (.*)\n((?:(?!--- ).*\n)*)", (FOLDER / "ranks.txt").read_text(), re.MULTILINE)


def test_ranks_that_differ_are_told_at_the_line_to_change(tmp_path):
    paths = [tmp_path / f"case{at}.py" for at in range(len(CASES))]
    expected = []
    for path, (check, code) in zip(paths, CASES, strict=True):
        path.write_text(PRELUDE + code.replace("  # <-", ""))
        lines = enumerate((PRELUDE + code).splitlines(), 1)
        expected.append({(check, number) for number, line in lines if "# <-" in line})
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launcher, Path(__file__).with_name("loop_runner.py"), *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    results = [json.loads((tmp_path / f"results{rank}.json").read_text()) for rank in range(2)]
    assert [error for of_rank in results for each in of_rank for error in each["errors"]] == []
    found = [
        {(each["check"], each["line"]) for one in both for each in one["findings"]}
        for both in zip(*results, strict=True)
    ]
    assert found == expected
