"""A report's fixes, through a real LSP client: what Apply changes, and what the report then says."""

import json
import re
from pathlib import Path

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException

from editor import programs
from editor.client import extension_in
from firstfault.lsp.checked_edits import digest_of
from lsp.helpers import ATTENTION, HALVED

pytestmark = pytest.mark.asyncio


def edited(text, edit):
    """As the extension makes the edit."""
    assert edit.digest == digest_of(text)
    starts = [0, *(found.end() for found in re.finditer("\n", text))]
    for each in reversed([item if isinstance(item, dict) else item._asdict() for item in edit.replacements]):
        line, column, end_line, end = each["range"]
        text = text[: starts[line] + column] + each["text"] + text[starts[end_line] + end :]
    return text


async def notices(editor, diagnosis):
    html = (await editor.page(diagnosis)).html
    return [re.sub("<.*?>", "", notice) for notice in re.findall(r'<p class="notice \w+".*?>(.*?)</p>', html)]


def save(editor, file, text):
    file.write_text(text)
    document = types.TextDocumentIdentifier(file.as_uri())
    editor.client.text_document_did_save(types.DidSaveTextDocumentParams(document))


async def test_the_report_follows_a_fix_into_the_editor_onto_the_disk_and_out_again(tmp_path):
    model, before = tmp_path / "model.py", ATTENTION + HALVED
    model.write_text(before)
    async with extension_in(tmp_path) as editor:
        editor.open(model.as_uri(), before)
        diagnosis = await editor.ask("diagnose", text=programs.NAN)
        [apply] = await editor.buttons(diagnosis, "apply")
        after = edited(before, *(await editor.click(diagnosis, apply)).edit)
        assert await notices(editor, diagnosis) == []  # the editor may yet refuse it

        await editor.news_after(lambda: editor.edit(model.as_uri(), after))
        [notice] = await notices(editor, diagnosis)
        assert re.match(r"Not saved: model.py:6: .* Until you save model.py, a run uses the old code", notice)
        assert (await editor.click(diagnosis, *await editor.buttons(diagnosis, "save"))).save == [str(model)]
        assert not hasattr(await editor.click(diagnosis, apply), "edit")

        await editor.news_after(lambda: save(editor, model, after))
        assert (await notices(editor, diagnosis))[0].startswith("Applied to model.py:6")
        assert await editor.buttons(diagnosis, "apply") == []

        await editor.news_after(lambda: editor.edit(model.as_uri(), before))
        assert (await notices(editor, diagnosis))[0].startswith("Undone, not saved")
        await editor.news_after(lambda: save(editor, model, before))
        assert await notices(editor, diagnosis) == []
        assert edited(before, *(await editor.click(diagnosis, *await editor.buttons(diagnosis, "apply"))).edit) == after


async def test_a_fix_counts_after_formatting_and_a_restart_and_not_after_a_checkout(tmp_path, tmp_path_factory):
    model, before, storage = tmp_path / "model.py", ATTENTION + HALVED, tmp_path_factory.mktemp("storage")
    model.write_text(before)
    async with extension_in(tmp_path, storage) as editor:
        diagnosis = await editor.ask("diagnose", text=programs.NAN)
        effect = await editor.click(diagnosis, *await editor.buttons(diagnosis, "apply"))
    model.write_text("# formatted\n" + edited(before, *effect.edit).replace("(q, k, v", "(\n        q,\n  k,  v"))
    async with extension_in(tmp_path, storage) as editor:
        assert (await notices(editor, diagnosis))[0].startswith("Applied to model.py")
    model.write_text(before)
    async with extension_in(tmp_path, storage) as editor:
        assert (await notices(editor, diagnosis), len(await editor.buttons(diagnosis, "apply"))) == ([], 1)


async def test_applying_one_fix_keeps_the_next_one_usable(tmp_path):
    model = tmp_path / "model.py"
    second = ATTENTION.partition("\n\n\n")[2].replace("attend", "again")
    model.write_text(f"{ATTENTION}\n\n{second}{HALVED}again(x, x, x)\n")
    async with extension_in(tmp_path) as editor:
        diagnosis = await editor.ask("diagnose", text=programs.NAN)
        editor.open(model.as_uri(), model.read_text())
        for left in (2, 1):
            buttons = await editor.buttons(diagnosis, "apply")
            assert len(buttons) == left
            model.write_text(edited(model.read_text(), *(await editor.click(diagnosis, buttons[0])).edit))
            editor.edit(model.as_uri(), model.read_text())
        assert [notice[:10] for notice in await notices(editor, diagnosis)] == ["Applied to"] * 2
        assert "softmax" not in model.read_text()


async def test_a_fix_that_was_taken_out_does_not_come_back_with_its_twin(tmp_path):
    model = tmp_path / "model.py"
    before = ATTENTION + ATTENTION.partition("\n\n")[2].replace("attend", "again") + HALVED + "again(x, x, x)\n"
    model.write_text(before)
    async with extension_in(tmp_path) as editor:
        diagnosis = await editor.ask("diagnose", text=programs.NAN)
        for index in (0, 1):
            model.write_text(before)
            button = (await editor.buttons(diagnosis, "apply"))[index]
            model.write_text(edited(before, *(await editor.click(diagnosis, button)).edit))
            [notice] = await notices(editor, diagnosis)
            assert notice.startswith(f"Applied to model.py:{button['line']}:")


@pytest.mark.parametrize("change", [("** 0.5", "** 0.25"), ("def attend", "# moved\ndef attend")])
async def test_a_fix_other_than_the_one_shown_is_not_applied(tmp_path, change):
    model = tmp_path / "model.py"
    model.write_text(ATTENTION + HALVED)
    async with extension_in(tmp_path) as editor:
        diagnosis = await editor.ask("diagnose", text=programs.NAN)
        [apply] = await editor.buttons(diagnosis, "apply")
        model.write_text(model.read_text().replace(*change))  # and no watcher tells the server
        with pytest.raises(JsonRpcException, match="has changed since this report"):
            await editor.click(diagnosis, apply)


async def test_apply_makes_the_whole_diff_and_takes_the_mark_away(tmp_path):
    model, code = tmp_path / "model.py", 'scores = einsum("bhid,bhjd->bhij", q, k)'
    text = f"import torch\nfrom torch import einsum\ndef attend(q, k, v):\n    {code}\n"
    model.write_text(f"{text}    return scores.softmax(-1) @ v\n{HALVED}")
    record = ["fault: attention-overflow: aten.bmm made +Inf in the forward pass", "  at: model.py:4 in attend"]
    async with extension_in(tmp_path) as editor:
        output = "".join(f"firstfault-probe | {line}\n" for line in record)
        diagnosis = await editor.ask("diagnose", text=output)
        page = await editor.page(diagnosis)
        assert (page.marks[0].line, "- from torch import einsum" in page.html) == (4, True)
        assert "firstfault-probe |" not in page.html
        effect = await editor.click(diagnosis, *await editor.buttons(diagnosis, "apply"))
        model.write_text(edited(model.read_text(), *effect.edit))
        assert "einsum" not in model.read_text()
        assert not hasattr(await editor.page(diagnosis), "mark")


async def test_a_fix_of_which_only_the_title_was_stored_is_not_claimed_to_be_on_disk(tmp_path):
    stored = (Path(__file__).parents[1] / "project" / "stored" / "history-1.json").read_text()
    (tmp_path / "history").mkdir()
    (tmp_path / "history" / f"{json.loads(stored)['id']}.json").write_text(stored)
    async with extension_in(tmp_path, tmp_path) as editor:
        [item] = await editor.ask("history")
        assert await notices(editor, item) == ["A fix was made here earlier: sdpa."]
        assert "In fp16 these attention scores overflow" in (await editor.page(item)).html
