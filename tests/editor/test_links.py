"""Where a report's links lead after the files have changed, through a real LSP client."""

import json

import pytest
from pygls.exceptions import JsonRpcException

from editor import programs
from editor.client import extension_in
from lsp.helpers import ATTENTION, HALVED

pytestmark = pytest.mark.asyncio

FAILING = "        return self.head(self.conv(x).flatten(1))\n"


async def test_a_link_follows_its_line_or_says_that_it_is_gone(tmp_path):
    net, log, model = tmp_path / "net.py", tmp_path / "job.log", tmp_path / "model.py"
    net.write_text(programs.NARROW_HEAD)
    log.write_text(programs.NARROW_HEAD_ERROR)
    model.write_text(ATTENTION + HALVED)
    async with extension_in(tmp_path) as editor:
        diagnosis = await editor.ask("diagnose", paths=[log])
        click = {"action": "open", "path": "/srv/job/net.py", "line": 11}
        twin = f"    def features(self, x):\n{FAILING}\n\n\n    def forward"
        editor.open(net.as_uri(), programs.NARROW_HEAD.replace("\n    def forward", twin))
        assert (await editor.click(diagnosis, click)).open.line == 15
        editor.edit(net.as_uri(), "\n" + programs.NARROW_HEAD.replace("flatten(1)", "flatten(2)"))
        effect = await editor.click(diagnosis, click)
        assert (effect.open.line, effect.message.partition(".")[0]) == (12, "This line has changed")
        editor.edit(net.as_uri(), programs.NARROW_HEAD.replace(FAILING, "        pass\n"))
        with pytest.raises(JsonRpcException, match=r"no longer in net\.py"):
            await editor.click(diagnosis, click)

        [evidence, *_] = await editor.buttons(diagnosis, "evidence")
        log.write_text("one more\n" + programs.NARROW_HEAD_ERROR)
        assert (await editor.click(diagnosis, evidence)).open.line == evidence["line"] + 1
        log.write_text("another run\n" * 20)
        with pytest.raises(JsonRpcException, match=r"no longer in job\.log"):
            await editor.click(diagnosis, evidence)

        diagnosis = await editor.ask("diagnose", text=programs.NAN)
        [suspect] = await editor.buttons(diagnosis, "open")
        model.write_text("\n\n" + ATTENTION + HALVED)
        assert (await editor.click(diagnosis, suspect)).open.line == suspect["line"] + 2
        model.write_text("import torch\n")
        with pytest.raises(JsonRpcException, match=r"no longer in model\.py"):
            await editor.click(diagnosis, suspect)


async def test_a_frame_of_a_cell_leads_to_that_cell(tmp_path):
    notebook, text = tmp_path / "study.ipynb", "\n".join(programs.IPYTHON_TRACEBACK)
    failing = ("torch.ones(2, 3) @ torch.ones(4, 4)", [])
    notebook.write_text(json.dumps(programs.notebook(("import torch", []), failing)))
    click = {"action": "open", "path": "Cell In[2]", "line": 1}
    async with extension_in(tmp_path) as editor:
        pasted = await editor.ask("diagnose", text=text)
        assert (await editor.click(pasted, click)).open == (str(notebook), 1, 2)

        notebook = tmp_path / "twins.ipynb"
        notebook.write_text(json.dumps(programs.notebook(("import torch", []), failing, failing)))
        ran = await editor.ask("diagnose", text=text, name="output", notebook=notebook, executionCounts=[1, None, 2])
        assert (await editor.click(ran, click)).open == (str(notebook), 1, 3)
