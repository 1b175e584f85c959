"""A crash's patch, in the report and as a quick fix, through a real LSP client."""

import pytest
from pygls.exceptions import JsonRpcException

from editor import programs
from editor.client import extension_in
from lsp.helpers import applied, span

pytestmark = pytest.mark.asyncio

MENDED = programs.NARROW_HEAD.replace("256", "144")


@pytest.fixture
def net(tmp_path):
    (tmp_path / "use_net.py").write_text(programs.USES_NET)
    (tmp_path / "net.py").write_text(programs.NARROW_HEAD)
    return tmp_path / "net.py"


async def test_the_quick_fix_is_on_the_origins_line_for_as_long_as_the_text_is_the_same(net):
    async with extension_in(net.parent) as editor:
        diagnosis = await editor.ask("diagnose", text=programs.NARROW_HEAD_ERROR)
        assert (await editor.page(diagnosis)).marks[0].line == 8
        editor.open(net.as_uri(), programs.NARROW_HEAD)
        assert await editor.actions(net.as_uri(), span(10, 0)) == []
        [action] = await editor.actions(net.as_uri(), span(7, 0))
        assert applied(programs.NARROW_HEAD, action) == MENDED

        editor.edit(net.as_uri(), MENDED)
        assert await editor.actions(net.as_uri(), span(7, 0)) == []
        assert "Not saved: net.py:8" in (await editor.page(diagnosis)).html


async def test_apply_works_after_a_restart_and_refuses_changed_code(net, tmp_path_factory):
    storage = tmp_path_factory.mktemp("storage")
    async with extension_in(net.parent, storage) as editor:
        diagnosis = await editor.ask("diagnose", text=programs.NARROW_HEAD_ERROR)
    async with extension_in(net.parent, storage) as editor:
        [apply] = await editor.buttons(diagnosis, "apply")
        click = {"action": "apply", "number": int(apply["number"])}
        assert "144" in str((await editor.click(diagnosis, click)).edit)
        with pytest.raises(JsonRpcException, match="not part of this report"):
            await editor.click(diagnosis, {**click, "number": 1})

        editor.open(net.as_uri(), f"# moved down\n{programs.NARROW_HEAD}")
        assert await editor.buttons(diagnosis, "apply") == []
        with pytest.raises(JsonRpcException, match="has changed since"):
            await editor.click(diagnosis, click)
