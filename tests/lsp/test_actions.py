import pytest
from lsprotocol import types

from lsp.helpers import ATTENTION, HALVED, applied, editor_in, span, warned

pytestmark = pytest.mark.asyncio


@pytest.mark.parametrize(
    "text",
    [
        ATTENTION + HALVED,
        (ATTENTION + HALVED).replace("\n", "\r\n"),
        "# \x0c \u2028 é\n" + ATTENTION.replace("/ q.size", '/ len("🔥é") * 2 / q.size') + HALVED,
    ],
    ids=["plain", "crlf", "emoji-and-form-feed"],
)
async def test_every_offered_edit_removes_the_warning(tmp_path, text):
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path) as editor:
        editor.open(uri, text)
        [warning] = await editor.diagnostics(uri)
        actions = await editor.actions(uri, warning.range)
        assert "scaled_dot_product_attention" in applied(text, actions[0])
        assert [action.is_preferred for action in actions[:2]] == [True, False]
        assert "# firstfault: ignore[attention-overflow]" in applied(text, actions[-2])
        assert actions[-1].kind == "source.fixAll.firstfault"
        for action in actions:
            fixed = applied(text, action)
            compile(fixed, "model.py", "exec")
            editor.edit(uri, fixed)
            assert warned(await editor.diagnostics(uri)) == [], action.title


async def test_columns_count_utf16_units_and_a_form_feed_ends_no_line(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    text = "# \x0c\n" + ATTENTION + HALVED
    async with editor_in(tmp_path) as editor:
        editor.open(uri, text)
        [before] = await editor.diagnostics(uri)
        editor.edit(uri, '"🔥é"; ', at=span(6, 4))
        [after] = await editor.diagnostics(uri)
        assert (after.range.start.line, after.range.start.character) == (6, before.range.start.character + 7)


async def test_an_edit_names_the_version_that_it_was_made_for(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path) as editor:
        editor.open(uri, ATTENTION + HALVED)
        editor.edit(uri, "\n\n", at=span(0, 0))
        sdpa, *_ = await editor.actions(uri, span(7, 4))
        assert sdpa.edit.document_changes[0].text_document.version == 2
        assert "q @ k" not in applied("\n\n" + ATTENTION + HALVED, sdpa)


async def test_only_safe_fixes_run_on_save(tmp_path):
    uri = (tmp_path / "model.py").as_uri()
    async with editor_in(tmp_path) as editor:
        editor.open(uri, ATTENTION + HALVED)
        [action] = await editor.actions(uri, span(0, 0), only=[types.CodeActionKind.SourceFixAll])
        fixed = applied(ATTENTION + HALVED, action)
        assert "scaled_dot_product_attention" not in fixed
        editor.edit(uri, fixed)
        assert await editor.diagnostics(uri) == []

        editor.edit(uri, ATTENTION)  # a hint: the precision is unknown
        assert await editor.actions(uri, span(0, 0), only=[types.CodeActionKind.SourceFixAll]) == []


EINSUM = """\
import torch
from torch import einsum, nn


def attend(q, k, v):
    scores = einsum("bhid,bhjd->bhij", q, k) / q.size(-1) ** 0.5
    return scores.softmax(dim=-1) @ v
"""


async def test_a_fix_takes_the_imports_that_it_frees_unless_another_file_needs_them(tmp_path):
    uri, other = (tmp_path / "model.py").as_uri(), tmp_path / "other.py"
    other.write_text("from model import attend\n")
    async with editor_in(tmp_path) as editor:
        editor.open(uri, EINSUM + HALVED)
        sdpa, fp32, *_ = await editor.actions(uri, span(5, 14))
        assert applied(EINSUM + HALVED, sdpa).startswith("import torch\nfrom torch import nn\n")
        assert "import einsum, nn" in applied(EINSUM + HALVED, fp32)

        editor.open(other.as_uri(), "from model import attend, einsum\n")  # not saved yet
        sdpa, *_ = await editor.actions(uri, span(5, 14))
        assert "import einsum, nn" in applied(EINSUM + HALVED, sdpa)


async def test_a_client_that_runs_commands_is_offered_verify_and_probe(tmp_path):
    path = tmp_path / "model.py"
    async with editor_in(tmp_path, clientCommands=True) as editor:
        editor.open(path.as_uri(), ATTENTION + HALVED)
        actions = await editor.actions(path.as_uri(), span(5, 0))
        assert [(action.command.command, list(action.command.arguments)) for action in actions if action.command] == [
            ("firstfault.verifyFix", [str(path), 6]),
            ("firstfault.turnOffRule", ["attention-overflow", str(path)]),
            ("firstfault.probeFile", [str(path)]),
        ]


async def test_the_probe_is_offered_only_for_scripts(tmp_path):
    model, train = tmp_path / "model.py", tmp_path / "train.py"
    called = "def main():\n    x = torch.randn(1, 2, 4, 8).half()\n    return attend(x, x, x)\n"
    endings = {
        "": False,
        "SIZES = dict(small=1)\n": False,
        "main()\n": True,
        "run = main\nresult = run()\n": True,
        'if __name__ == "__main__":\n    result = main()\n': True,
        'from . import data\nif __name__ == "__main__":\n    main()\n': False,
    }

    async def offered():
        actions = await editor.actions(model.as_uri(), span(5, 0))
        assert actions
        return [action.title for action in actions if "probe" in action.title]

    async with editor_in(tmp_path, clientCommands=True) as editor:
        editor.open(model.as_uri(), "")
        for ending, is_script in endings.items():
            editor.edit(model.as_uri(), f"{ATTENTION}torch.manual_seed(0)\n{called}{ending}")
            assert await offered() == ["Run this file under the probe"] * is_script, ending

        model.write_text(ATTENTION)
        editor.edit(model.as_uri(), ATTENTION)
        editor.open(train.as_uri(), "import torch\nfrom model import attend" + HALVED)
        await editor.diagnostics(model.as_uri(), warned)
        assert await offered() == ["Run train.py under the probe"]
