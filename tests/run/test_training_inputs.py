"""The checks of the loss, the data, loading and `--deep`. In inputs/, `# <- CHECK` marks the line to change."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from firstfault.api.catalogue import project_catalogue
from run.helpers import RUN, line_of, write

FOLDER = Path(__file__).with_name("inputs")
PRELUDE = (FOLDER / "prelude.txt").read_text()
MARK = re.compile(r"  # <- (\S+)")
CASES = {
    name: PRELUDE + code
    for path in sorted(FOLDER.glob("*.txt"))
    for name, code in re.findall(r"^=== (.*)\n((?:(?!=== ).*\n)*)", path.read_text(), re.MULTILINE)
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("inputs")
    items = [item for item in request.session.items if item.path == Path(__file__) and hasattr(item, "callspec")]
    names = list(dict.fromkeys(item.callspec.params["name"] for item in items))
    paths = [folder / f"case{at}.py" for at in range(len(names))]
    for name, path in zip(names, paths, strict=True):
        path.write_text(MARK.sub("", CASES[name]))
    command = [sys.executable, Path(__file__).with_name("inputs_runner.py"), *paths]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    return dict(zip(names, json.loads(done.stdout), strict=True))


def standing(records):
    """Each finding that was not withdrawn, with the line of its origin."""
    found = []
    for record in records:
        line = next((each["value"]["line"] for each in record["fields"] if each["name"] == "origin"), None)
        (found.remove if record["level"] == "withdrawn" else found.append)((record["kind"], line))
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_job_gets_its_one_finding_at_the_line_to_change(name, results):
    lines = enumerate(CASES[name].splitlines(), 1)
    expected = [(found[1], number) for number, line in lines if (found := MARK.search(line))]
    result = results[name]
    assert bool(expected) != name.startswith("quiet: ")
    assert not result["errors"], "\n".join(result["errors"])
    assert standing(result["records"]) == expected
    assert result["is_same"]


@pytest.mark.parametrize(
    ("name", "level"),
    [("a broadcast with a weight for each sample", "mistake"), ("a broadcast in one term of several", "warning")],
)
def test_only_the_whole_loss_is_a_certain_mistake(name, level, results):
    assert [each["level"] for each in results[name]["records"]] == [level]


def test_each_check_has_a_catalogue_entry():
    checks = {check for code in CASES.values() for check in MARK.findall(code)}
    assert checks <= {entry.id for entry in project_catalogue().entries}


def test_ranks_with_the_same_batches_are_told_so_and_a_copy_sends_nothing(tmp_path):
    code = """
        import torch
        import torch.distributed as dist
        from torch import nn

        class Net(nn.Linear):
            def forward(self, x):
                if dist.get_rank() == 0 and not self.training:
                    dist.all_reduce(torch.zeros(1))  # A copy that ran this would wait for ever.
                return super().forward(x)

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        rows = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
        loader = torch.utils.data.DataLoader(rows, batch_size=8, shuffle=True)
        model = nn.parallel.DistributedDataParallel(Net(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        head = nn.parallel.DistributedDataParallel(nn.Linear(4, 3))
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        labels = torch.full((8,), 0 if dist.get_rank() else -100)  # as where the ranks split each sequence
        for _ in range(8):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(x), labels, reduction="sum").backward()
            optimizer.step()
        dist.barrier()
        dist.destroy_process_group()
    """
    script = write(tmp_path, code)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*RUN, "--deep", "--report", "report.json", "--", *torchrun, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    assert "labels-all-ignored" not in done.stderr
    [warning] = json.loads((tmp_path / "report.json").read_text())["warnings"]
    assert warning["origin"]["line"] == line_of(script, "loader = ")
    assert "DistributedSampler" in warning["fix"][0]
