"""A job that hangs in a terminal, through a real LSP client."""

import asyncio
import sys

import pytest

from editor.client import extension_in, until

pytestmark = pytest.mark.asyncio

IMPATIENT = """
import runpy
from firstfault.lsp.diagnosis import stalls
stalls.STALL_SECONDS = 0.3
runpy.run_module("firstfault", run_name="__main__")
"""
JOB = "torchrun --nproc-per-node 2 train.py"


def steps(first, last):
    return "".join(f"step {step} | loss {1 / step:.4f}\n" for step in range(first, last + 1))


async def test_a_silent_job_of_ranks_is_told_of_until_it_goes_on_or_is_fixed(tmp_path):
    async with extension_in(tmp_path, command=(sys.executable, "-c", IMPATIENT, "server")) as editor:
        await editor.start("python alone.py", terminal=2)(steps(1, 200))

        async def stall():
            editor.noticed.clear()
            send = editor.start(JOB)
            await send("")
            await send(steps(1, 200))
            [notice] = await until(lambda: editor.noticed)
            assert notice.message == f"The job has stalled. {JOB} has fallen silent, and may hang."
            return send

        send = await stall()
        await send(steps(201, 400))
        await asyncio.wait_for(emptied(editor), 60)
        await send("", ended=True, exitCode=0)
        assert (len(editor.noticed), await editor.ask("history")) == (1, [])

        send = await stall()
        await send("^CSignalException: Process 7 got signal: 2\n", ended=True, exitCode=1)
        stalled = editor.noticed[0]
        assert "does not know the cause" in (await editor.page(stalled)).html
        await editor.run(JOB, steps(1, 400), 0)
        assert "does not know the cause" not in (await editor.page(stalled)).html
        assert editor.noticed[-1].message.startswith("Fixed: The job has stalled")
        assert [row.group for row in await editor.ask("history")] == ["no-failure", "fixed"]


async def emptied(editor):
    while await editor.ask("history"):
        await asyncio.sleep(0.05)
