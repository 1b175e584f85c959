"""What becomes of a training check's finding: the line in the terminal, the report and the patch."""

import json
import subprocess
import sys
import textwrap
from itertools import takewhile

import pytest

import firstfault
from run.helpers import RUN, run, write

NEVER_CLEARED = "gradients-never-cleared"
DROPOUT = "dropout-in-eval-mode"
METHOD = "import torch.nn.functional as F\ndef forward(self, h):\n    return "
TELLS = f"""
    import os, sys
    from firstfault_probe.channel import Channel
    from firstfault_probe.training.findings import Findings

    findings = Findings(Channel(os.environ["FIRSTFAULT_RUN"]))
    def tell(line):
        findings.tell("{NEVER_CLEARED}", "They pile up.", origin=(tell.__code__, line), is_certain=True)
    silenced = 8  # firstfault: ignore[{NEVER_CLEARED}]
"""


def printed(check, level="mistake", **fields):
    lines = [f"{level}: {check}: Something is wrong.", *(f"  {k.replace('_', ' ')}: {v}" for k, v in fields.items())]
    return "".join(f"firstfault-probe | {line}\n" for line in lines)


def patched(folder, check, code, newline="\n", **facts):
    """The code after the finding's patch, or None without one. `# at NAME` marks each line that the finding names."""
    lines = textwrap.dedent(code).lstrip("\n").splitlines()
    for number, line in enumerate(lines, 1):
        lines[number - 1], _, names = line.partition("  # at ")
        for name in names.split():
            facts |= {name: f"train.py:{number} in forward", f"{name}_code": lines[number - 1].strip()}
    (folder / "train.py").write_bytes(newline.join([*lines, ""]).encode())
    [cause] = firstfault.diagnose_text(printed(check, **facts), source=folder).causes
    if cause.patch is None:
        return None
    subprocess.run(["patch", "-p1", "--binary"], cwd=folder, input=cause.patch.encode(), check=True)
    return (folder / "train.py").read_bytes().decode()


@pytest.mark.parametrize(
    ("check", "code", "result"),
    [
        (NEVER_CLEARED, "if x:\n\tself.o.step()  # go  # at optimizer_step", "()  # go\n\tself.o.zero_grad()\n"),
        (NEVER_CLEARED, "scaler.step(opts[0])  # at optimizer_step", "scaler.step(opts[0])\nopts[0].zero_grad()\n"),
        (NEVER_CLEARED, "o.zero_grad  # at origin\no.step()  # at optimizer_step", "o.zero_grad()\no.step()\n"),
        (NEVER_CLEARED, "if x: o.step()  # at optimizer_step", None),
        (NEVER_CLEARED, "o.step(); s.step()  # at optimizer_step", None),
        (NEVER_CLEARED, "loss = o.step()  # at optimizer_step", None),
        (
            "gradients-cleared-before-step",
            "o.zero_grad()  # at origin\no.step()  # at optimizer_step",
            "o.step()\no.zero_grad()\n",
        ),
        ("ddp-bypassed", "y = f(net.module(x,\n  k=1), z)  # at origin", "y = f(net(x, k=1), z)\n"),
        ("ddp-bypassed", "y = net.module(x,  # why\n  k=1)  # at origin", None),
        ("ddp-bypassed", "y = net.module.encode(x)  # at origin", None),
        ("ddp-bypassed", "y = a.module(x) + b.module(x)  # at origin", None),
        (DROPOUT, f"{METHOD}F.dropout(h, p=0.5)  # at origin", "F.dropout(h, p=0.5, training=self.training)\n"),
        (DROPOUT, f"{METHOD}nn.functional.dropout(h)  # at origin", "functional.dropout(h, training=self.training)\n"),
        (DROPOUT, f"{METHOD}F.dropout2d(self.dropout(h))  # at origin", None),
        (DROPOUT, f"{METHOD.replace('self, ', '')}F.dropout(h)  # at origin", None),
    ],
)
def test_a_patch_is_offered_only_where_it_is_exact(tmp_path, check, code, result):
    found = patched(tmp_path, check, code, can_clear_after_step=True)
    assert found is None if result is None else found.endswith(result)


def test_a_patch_keeps_line_ends_and_needs_the_names_that_it_uses(tmp_path):
    step = "o.step()  # at optimizer_step"
    assert patched(tmp_path, NEVER_CLEARED, step, "\r\n", can_clear_after_step=True) == "o.step()\r\no.zero_grad()\r\n"
    assert patched(tmp_path, NEVER_CLEARED, step) is None
    layers = "self.all = [Block(n) for n in sizes]  # at origin"
    check = {"check": "layers-not-registered", "container": "nn.ModuleList", "fits_container": True}
    assert patched(tmp_path, code=f"import torch\n{layers}", **check) is None
    assert "nn.ModuleList([Block(n) for n in sizes])" in patched(
        tmp_path, code=f"from torch import nn\n{layers}", **check
    )


def test_a_line_that_has_changed_gets_no_patch(tmp_path):
    write(tmp_path, "other.step()\n")
    log = printed(NEVER_CLEARED, optimizer_step="train.py:1 in main", optimizer_step_code="optimizer.step()")
    log += "firstfault-probe |   can clear after step: True\n"
    assert firstfault.diagnose_text(log, source=tmp_path).cause.patch is None


def test_a_mistake_explains_a_divergence_and_hides_no_other_failure():
    mistake = printed(NEVER_CLEARED, origin="train.py:3 in main")
    losses = "".join(f"step {step} | loss {2 if step < 30 else 'nan'}\n" for step in range(40))
    assert firstfault.diagnose_text(mistake + losses).cause.id == NEVER_CLEARED

    crash = "Traceback (most recent call last):\n  File \"train.py\", line 9, in <module>\nKeyError: 'lr'\n"
    for log, exit_code in [(mistake + crash, None), (mistake + "step 1 | loss 2\n", 1)]:
        report = firstfault.diagnose_text(log, exit_code=exit_code)
        assert report.shows_trouble
        assert [warning.id for warning in report.warnings] == [NEVER_CLEARED]


def test_a_withdrawn_finding_is_gone_and_a_plain_rerun_does_not_clear_a_mistake():
    place = {"origin": "train.py:3 in main"}
    told = printed(NEVER_CLEARED, **place)
    assert firstfault.diagnose_text(told + printed(NEVER_CLEARED, "withdrawn", **place)).causes == []
    rerun = firstfault.diagnose_text("step 9 | loss 1\n", exit_code=0, against=firstfault.diagnose_text(told))
    assert rerun.comparison == "not-there-yet"


def test_a_finding_is_told_once_while_the_job_still_runs(tmp_path):
    write(tmp_path, TELLS + "    tell(1); tell(1); tell(8); input()\n")
    command = [*RUN, "--report", "report.json", "--", sys.executable, "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        early = "".join(takewhile(lambda line: "|   data:" not in line, job.stderr))
        assert f"mistake: {NEVER_CLEARED}: They pile up." in early
        assert "origin: train.py:1 in tell" in early
        job.stdin.write("\n")
        job.stdin.close()
        assert "firstfault-probe |" not in job.stderr.read()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (job.returncode, report["verdict"], report["warnings"]) == (0, "failure", [])
    assert report["cause"]["origin"]["path"] == "train.py"


def test_a_check_can_be_ignored_and_a_misspelt_one_is_refused(tmp_path):
    write(tmp_path, TELLS + "    tell(1)\n")

    def ignoring(name):
        command = [*RUN, "--ignore", name, "--", sys.executable, "train.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, done.stderr

    assert ignoring(f"graph-cut,{NEVER_CLEARED}") == (0, "")
    status, said = ignoring("gradients-never-clear")
    assert (status, f"did you mean {NEVER_CLEARED}?" in said) == (2, True)


def test_the_patch_of_a_real_job_cures_it(tmp_path):
    write(
        tmp_path,
        """
        import torch

        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(12):
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        """,
    )
    _, report = run(tmp_path, sys.executable, "train.py")
    subprocess.run(["patch", "-p1"], cwd=tmp_path, input=report["cause"]["patch"].encode(), check=True)
    done, report = run(tmp_path, sys.executable, "train.py")
    assert (done.stderr, report["verdict"], report["warnings"]) == ("", "no-failure", [])
