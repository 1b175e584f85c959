"""Lint that breaks down says so, since silence would read as an all-clear."""

import sys

import pytest

from editor.client import until
from lsp.helpers import ATTENTION, HALVED, editor_in, warned

pytestmark = pytest.mark.asyncio

BROKEN = """
import os, runpy, sys
os.dup2(os.open(sys.argv.pop(1), os.O_WRONLY | os.O_CREAT), 2)
def fail(*_): raise ZeroDivisionError("a fault of ours")
{breaking}
runpy.run_module("firstfault", run_name="__main__")
"""
RULE = """
from firstfault_rules.lint_rules import load_rules
object.__setattr__(next(rule for rule in load_rules() if rule.name == "attention-overflow"), "check", fail)
"""
INTERPRETER = """
from firstfault_engine.analysis.flow import index
index.follow = fail
"""


@pytest.mark.parametrize(
    ("breaking", "reason", "is_open"),
    [(RULE, "attention-overflow failed", True), (RULE, "overflow failed", False), (INTERPRETER, "be followed", True)],
    ids=["a rule", "in a closed file", "the interpreter"],
)
async def test_it_is_said_once_with_the_details_in_the_log(tmp_path, breaking, reason, is_open):
    model, log = tmp_path / "model.py", tmp_path / "server.txt"
    model.write_text(ATTENTION + HALVED)
    command = (sys.executable, "-c", BROKEN.format(breaking=breaking), str(log), "server")
    async with editor_in(tmp_path, command, checkWholeProject=not is_open) as editor:
        if is_open:
            editor.open(model.as_uri(), ATTENTION + HALVED)
            await editor.diagnostics(model.as_uri())
            editor.edit(model.as_uri(), ATTENTION + HALVED + "print(x)\n")
            assert "attention-overflow" not in warned(await editor.diagnostics(model.as_uri()))
        await until(lambda: editor.messages)
    assert editor.messages == [
        "Warnings may be missing, since firstfault could not check all of model.py. Its log says why."
    ]
    [told] = [line for line in log.read_text().splitlines() if reason in line]
    assert str(model) in told and "in fail\nZeroDivisionError: a fault of ours" in log.read_text()
