"""Real jobs of several ranks on gloo."""

import fcntl
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import firstfault as api
from probe.versions import needs_half

JOBS = Path(__file__).with_name("jobs")
TORCHRUN = ["torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
WRAPPERS = ["ddp", "fsdp"] if torch.__version__ < (2, 13) else ["ddp", "fsdp", "fully_shard"]
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}


def shell(command, folder):
    environment = {**os.environ, **ENVIRONMENT}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, **output)


def report_on(log, folder):
    (folder / "run.log").write_text(log)
    return json.loads(shell("firstfault diagnose run.log --source . --format json", folder).stdout)


@needs_half
def test_from_a_nan_loss_to_a_job_that_trains(tmp_path):
    script = Path(shutil.copy(JOBS / "attention_job.py", tmp_path / "train.py"))
    shutil.copy(JOBS / "gloo.py", tmp_path)
    (tmp_path / "pyproject.toml").write_text("")
    line = script.read_text().splitlines().index("        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))") + 1
    training = shlex.join([*TORCHRUN, "train.py"])

    failed = shell(training, tmp_path)
    assert failed.returncode == 0, "nothing but the loss shows that this job has failed"
    cause = report_on(failed.stdout, tmp_path)["cause"]
    assert (cause["id"], cause["step"], cause["rank"]) == ("nan-loss", 5, 1)
    assert cause["confidence"] != "confirmed"

    probed = shell(cause["verify"].replace("<your training command>", training), tmp_path)
    assert probed.returncode != 0
    report = report_on(probed.stdout, tmp_path)
    cause, suspect = report["cause"], report["suspects"][0]
    assert (cause["id"], cause["confidence"]) == ("probe-attention-overflow", "confirmed")
    assert (cause["rank"], cause["step"], cause["location"]["line"]) == (1, 5, line)
    assert (suspect["finding"]["rule"], suspect["proven"]) == ("attention-overflow", True)

    verified = shell(f"firstfault verify train.py:{line}", tmp_path)
    assert verified.returncode == 0, verified.stdout
    assert "Fixed 1 warning" in shell("firstfault lint train.py --fix", tmp_path).stdout

    rerun = shell(cause["verify"], tmp_path)
    assert rerun.returncode == 0, rerun.stdout
    assert "firstfault" not in rerun.stdout
    losses = [float(loss) for loss in re.findall(r"\[rank 1\] step \d+ loss=(\S+)", rerun.stdout)]
    assert len(losses) == 30
    assert all(loss < 100 for loss in losses)
    assert max(losses[-5:]) < losses[0] / 5


@pytest.fixture(scope="module")
def wrapped_job(tmp_path_factory):
    if torch.__version__ < (2, 6):
        pytest.skip("this torch has no public fully_shard")
    folder = tmp_path_factory.mktemp("wrapped")
    done = shell(shlex.join([*TORCHRUN, str(JOBS / "wrapped_job.py")]), folder)
    assert done.returncode == 0, done.stdout
    return folder, done.stdout


def test_a_healthy_job_is_quiet_and_bit_for_bit_the_same_under_every_wrapper(wrapped_job):
    _, output = wrapped_job
    ranks = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [list(rank.values()) for rank in ranks] == [[True] * 2 * len(WRAPPERS)] * 2
    assert "firstfault-probe" not in output


@pytest.mark.parametrize("mode", ["full", "light"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_rank_where_the_value_was_born_is_named(wrapped_job, wrapper, mode):
    logs = sorted(wrapped_job[0].glob(f"{wrapper}-{mode}-*.log"))
    assert all("| fault: " in log.read_text() for log in logs), "both ranks end up with NaN"
    cause = api.diagnose(logs).cause
    assert (cause.rank, cause.step) == (1, 2)
    if mode == "full":
        assert (cause.id, cause.location.code) == ("probe-division-by-zero", "return self.linear(x).abs().sqrt()")
        alone = api.diagnose(logs[:1]).cause
        assert (alone.id, alone.rank, alone.confidence) == ("probe-received", None, "possible")


def test_under_loss_scaling_too(wrapped_job):
    cause = api.diagnose(sorted(wrapped_job[0].glob("scaler-*.log"))).cause
    assert (cause.id, cause.rank) == ("probe-division-by-zero", 1)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="DeepSpeed is installed only beside the current torch")
def test_deepspeed_s_zero_trains_the_same_and_each_of_its_steps_counts_once(tmp_path):
    done = shell(f"DS_ACCELERATOR=cpu {shlex.join([*TORCHRUN, str(JOBS / 'zero_job.py')])}", tmp_path)
    assert done.returncode == 0, done.stdout
    ranks = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert [len(runs) for runs in ranks] == [8, 8]
    for name, run in [each for runs in ranks for each in runs.items()]:
        assert (run.pop("skipped") > 1) == ("fp16" in name), name
        assert run == {"same": True, "steps": 8, "records": 0, "first fault": ["bad-input", 6]}, name


def test_a_stuck_job_gives_every_rank_s_stack_and_goes_on(firstfault, tmp_path):
    environment = {"TMPDIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "firstfault", "probe", "--light", "--"]
    command += [sys.executable, str(JOBS / "stuck_job.py"), str(tmp_path / "store"), str(tmp_path / "lock")]
    lock = (tmp_path / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True) as job, lock:
        assert "stuck\n" in job.stdout
        for _ in range(20):  # The others may not have reached the barrier yet.
            stacks = firstfault("probe", "--stacks", env=environment).stdout.split("Stack of ")[1:]
            if sum("in barrier" in stack for stack in stacks) == 2:
                break
        assert job.poll() is None
        lock.close()
        assert job.wait() == 0
    assert [stack.partition(" (")[0] for stack in stacks] == ["rank 0", "rank 1", "rank 2"]
    assert [("in load_batch" in stack, "in barrier" in stack) for stack in stacks] == [
        (False, True),
        (True, False),
        (False, True),
    ]
    assert firstfault("probe", "--stacks", env=environment).returncode == 2
