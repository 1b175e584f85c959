"""A job that hangs in a terminal, or is only silent, through a real LSP client."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from editor.client import extension_in, until

pytestmark = pytest.mark.asyncio
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

SECONDS = 0.4
IMPATIENT = f"""
import runpy
from firstfault.lsp.diagnosis import stalls
stalls.STALL_SECONDS = {SECONDS}
runpy.run_module("firstfault", run_name="__main__")
"""
JOB = "torchrun --nproc-per-node 2 train.py"
ONE_RANK_WAITS = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(2, 2).bfloat16()
if dist.get_rank() == 0:
    dist.barrier()
"""
WAITS, SLEEPS, COMPUTES = "import os; os.read(os.pipe()[0], 1)", "import time; time.sleep(600)", "while True: pass"
SLEEPS_AS_IN_3_10 = "import select; select.select([], [], [], 600)"


def steps(first, last):
    return "".join(f"step {step} | loss {1 / step:.4f}\n" for step in range(first, last + 1))


def impatient_editor(folder, set_up=""):
    return extension_in(folder, command=(sys.executable, "-c", set_up + IMPATIENT, "server"))


@contextlib.contextmanager
def shell_with(*programs, world=2):
    """Yields the id of a shell under which each program runs as a rank."""
    ranks = (f'RANK={rank} "$0" -S -c "print(flush=True)\n{program}" &' for rank, program in enumerate(programs))
    sizes = {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(len(programs))}
    command = ["sh", "-c", f"{' '.join(ranks)} wait", sys.executable]
    with subprocess.Popen(command, env=os.environ | sizes, stdout=subprocess.PIPE, start_new_session=True) as shell:
        try:
            assert all(shell.stdout.readline() for _ in programs)
            yield shell.pid
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


async def started(editor, output, command=JOB, **more):
    editor.noticed.clear()
    send = editor.start(command)
    await send("", **more)
    await send(output, **more)
    return send


async def emptied(editor):
    while await editor.ask("history"):
        await asyncio.sleep(0.05)


async def test_silence_alone_is_told_without_a_claim_until_the_job_goes_on_or_is_fixed(tmp_path):
    async with impatient_editor(tmp_path) as editor:
        await editor.start("python alone.py", terminal=2)(steps(1, 200))
        send = await started(editor, steps(1, 200))
        [notice] = await until(lambda: editor.noticed)
        assert notice.message.startswith(f"The job has fallen silent. {JOB} has printed nothing for ")
        assert (notice.level, notice.message.endswith("which may be a long step or a hang.")) == ("info", True)
        assert "stalled" not in (await editor.page(notice)).html
        await send(steps(201, 400))
        await asyncio.wait_for(emptied(editor), 60)

        await until(lambda: editor.noticed[1:])  # a silence that ended well must not use up the telling of a hang
        await send("^CSignalException: Process 7 got signal: 2\n", ended=True, exitCode=1)
        silent = editor.noticed[1]
        assert "does not know the cause" in (await editor.page(silent)).html
        await editor.run(JOB, steps(1, 500), 0)
        assert "does not know the cause" not in (await editor.page(silent)).html
        assert editor.noticed[-1].message.startswith("Fixed: The job has fallen silent")
        assert [row.group for row in await editor.ask("history")] == ["no-failure", "fixed"]


@needs_proc
async def test_the_processes_tell_a_hang_from_silent_work(tmp_path):
    (tmp_path / "train.py").write_text(ONE_RANK_WAITS)
    (tmp_path / "other.py").write_text(ONE_RANK_WAITS)
    async with impatient_editor(tmp_path) as editor:
        with shell_with(WAITS, WAITS) as shell:
            await started(editor, "torch_dtype=torch.bfloat16\n" + steps(1, 200) + "Saving\n", shellPid=shell)
            [notice] = await until(lambda: editor.noticed)
        assert notice.message.startswith("The job has stalled")
        assert (notice.level, notice.message.endswith("and all its ranks are waiting.")) == ("warning", True)
        page = await editor.finished_page(notice)
        assert (page.place.path, page.place.line) == (str(tmp_path / "train.py"), 7)
        assert "rank-dependent-collective" in page.html and "other.py" not in page.html

        with shell_with(COMPUTES, WAITS) as shell:
            await started(editor, steps(1, 200), shellPid=shell)
            await asyncio.sleep(3 * SECONDS)
            assert editor.noticed == []

        # A sleep ends by itself, and a rank on another machine may be at work.
        for programs, world in ((SLEEPS, WAITS), 2), ((SLEEPS_AS_IN_3_10, WAITS), 2), ((WAITS, WAITS), 4):
            with shell_with(*programs, world=world) as shell:
                await started(editor, steps(1, 200), shellPid=shell)
                [notice] = await until(lambda: editor.noticed)
            assert notice.message.startswith("The job has fallen silent (suspect: train.py:7).")
            assert notice.level == "info"


@needs_proc
async def test_the_one_rank_that_keeps_the_others_waiting_is_named_in_the_end(tmp_path):
    sooner = "from firstfault.api.follow import stall_timeout; stall_timeout.SLOW_PHASE_FACTOR = 2"
    async with impatient_editor(tmp_path, sooner) as editor:
        for programs, ending in (
            ((WAITS, COMPUTES), "and only rank 1 is still computing, while the others wait."),
            ((SLEEPS, COMPUTES), "but it is still computing."),
        ):
            with shell_with(*programs) as shell:
                await started(editor, steps(1, 200), shellPid=shell)
                [notice] = await until(lambda: editor.noticed)
            assert (notice.level, notice.message.endswith(ending)) == ("info", True)


async def test_a_silence_is_not_told_that_was_announced_or_ended_well_in_an_earlier_run(tmp_path):
    async with impatient_editor(tmp_path) as editor:
        send = await started(editor, steps(1, 200) + "***** Running Evaluation *****\n  Num examples = 9\n")
        await asyncio.sleep(4 * SECONDS)
        await send(steps(201, 202))
        await asyncio.sleep(SECONDS)
        assert editor.noticed == []

        await started(editor, steps(1, 200), f"{JOB} --lr 0.1")
        await asyncio.sleep(3 * SECONDS)
        assert editor.noticed == []
