"""Wrong settings, and turning a rule off."""

import itertools
from pathlib import Path

import pytest
from lsprotocol import types

from editor.client import until
from editor.programs import BOTH_WARNINGS
from firstfault import lint
from firstfault.api.ignoring import ignore_edit
from firstfault_engine.analysis.text_edits import apply_edits
from firstfault_engine.errors import InputError
from lsp.helpers import ATTENTION, CAPABILITIES, HALVED, applied, editor_in, span, warned

TABLE = '[project]\nname = "ignore"\n\n[tool.firstfault]\n'


@pytest.mark.parametrize(
    ("text", "cause", "line"),
    [
        (TABLE + "# asume-fp16\nasume-fp16 = true", "there is no setting 'asume-fp16'; did you mean assume-fp16?", 6),
        (TABLE + "assumeFp16 = true", "there is no setting 'assumeFp16'; did you mean assume-fp16?", 5),
        (TABLE + "zzz = 1", "there is no setting 'zzz'; the settings are select, ignore,", 5),
        (TABLE + "assume-fp16 = 3", "the setting assume-fp16 must be true or false, not 3", 5),
        (TABLE + 'ignore = "x"', 'the setting ignore must be a list of rules, such as ["layernorm-half"], not "x"', 5),
        (TABLE + 'select = [\n"layernorm_half"]', "there is no rule 'layernorm_half'; did you mean layernorm-half?", 6),
        (TABLE + 'per-file-ignores."a/*" = ["mask"]', "there is no rule 'mask'", 5),
        (TABLE + 'exclude = ["!"]', "'!' is not a valid file pattern", 5),
        (TABLE + "ignore = oops\n", "not valid TOML: Invalid value (", 5),
        (TABLE + "ignore = [\n", "not valid TOML", 5),
        ("\n[tool.first-fault]\n", "nothing reads [tool.first-fault]; did you mean [tool.firstfault]?", 2),
        ("[tool]\nfirstfault = 3", "tool.firstfault must be a table", 2),
    ],
)
def test_the_message_starts_with_the_cause_and_ends_with_the_line(tmp_path, text, cause, line):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(InputError) as raised:
        lint([tmp_path])
    assert str(raised.value).startswith(cause)
    assert str(raised.value).endswith(f" ({tmp_path / 'pyproject.toml'}:{line})")


@pytest.mark.asyncio
async def test_a_wrong_setting_is_told_once_opens_its_line_and_costs_no_other(tmp_path):
    settings, uri = tmp_path / "pyproject.toml", (tmp_path / "block.py").as_uri()
    right = TABLE + 'ignore = ["layernorm-half"]\n'
    settings.write_text(right + "exlude = []\n")
    window = types.WindowClientCapabilities(
        show_message=types.ShowMessageRequestClientCapabilities(),
        show_document=types.ShowDocumentClientCapabilities(support=True),
    )
    asked, opened = [], []
    async with editor_in(
        tmp_path, capabilities=types.ClientCapabilities(CAPABILITIES.workspace, window=window)
    ) as editor:
        editor.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)(lambda p: asked.append(p.message) or p.actions[0])
        editor.client.feature(types.WINDOW_SHOW_DOCUMENT)(lambda p: opened.append(p) or types.ShowDocumentResult(True))
        editor.open(uri, BOTH_WARNINGS)
        assert warned(await editor.diagnostics(uri)) == ["attention-overflow"]
        [place] = await until(lambda: opened)
        assert (place.uri, place.selection) == (settings.as_uri(), span(5, 0))
        assert await editor.client.protocol.send_request_async("firstfault/catalogue", {"query": "out of memory"})

        editor.write(settings, right + "\nexlude = []\n")
        await editor.diagnostics(settings.as_uri(), until=lambda found: found[0].range.start.line == 6)
        editor.write(settings, right)
        await editor.diagnostics(settings.as_uri(), until=lambda found: not found)
        [message] = asked
        assert message.startswith("There is no setting 'exlude'; did you mean exclude?")
        assert message.endswith(f"{tmp_path.name}/pyproject.toml:6.")


@pytest.mark.asyncio
async def test_an_untrusted_workspace_still_excludes(tmp_path):
    (tmp_path / "pyproject.toml").write_text(TABLE + 'exclude = ["theirs.py"]')
    async with editor_in(tmp_path, trusted=False) as editor:
        for name, is_ours in [("theirs.py", False), ("ours.py", True)]:
            editor.open(uri := (tmp_path / name).as_uri(), ATTENTION + HALVED)
            assert bool(await editor.diagnostics(uri)) == is_ours
        assert not any("Turn off" in action.title for action in await editor.actions(uri, span(5, 14)))


@pytest.mark.asyncio
async def test_the_light_bulb_keeps_a_warnings_actions_together_and_turns_its_rule_off(tmp_path):
    settings, uri = tmp_path / "pyproject.toml", (tmp_path / "block.py").as_uri()
    settings.write_text(TABLE)
    async with editor_in(tmp_path, clientCommands=True, ignore=["layernorm"]) as editor:
        wrong = []  # as in VS Code, nothing listens until `initialize` has been answered
        editor.client.feature("firstfault/wrongRule")(lambda params: wrong.append(params.cause))
        editor.open(uri, BOTH_WARNINGS)
        found = await editor.diagnostics(uri)
        assert wrong == ["There is no rule 'layernorm'; did you mean layernorm-half?"]
        [warning] = [item for item in found if item.code == "attention-overflow"]
        assert warning.code_description.href == "command:firstfault.explainRule?%22attention-overflow%22"
        page = {"kind": "rule", "id": warning.code, "nonce": "n"}
        assert "Turning it off" in (await editor.client.protocol.send_request_async("firstfault/page", page)).html

        actions = await editor.actions(uri, span(0, 0, 30, 0), only=["quickfix"])
        rules = [action.diagnostics[0].code for action in actions if action.diagnostics]
        assert [rule for rule, _ in itertools.groupby(rules)] == ["layernorm-half", "attention-overflow"]
        assert [action for action in actions if action.is_preferred] == actions[:1]
        titles = [action.title for action in actions]
        assert max(map(len, titles)) <= 60
        assert titles.count("Use bf16 instead of fp16 (see hover)") == 1
        at = types.HoverParams(types.TextDocumentIdentifier(uri), warning.range.start)
        assert "Ampere" in (await editor.client.text_document_hover_async(at)).contents.value

        editor.write(settings, applied(TABLE, actions[titles.index("Turn off attention-overflow in pyproject.toml")]))
        await editor.diagnostics(uri, until=lambda found: warned(found) == ["layernorm-half"])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", '[tool.firstfault]\nignore = ["r"]\n'),
        ("[tool.ruff] # a\r\nb = 1", '[tool.ruff] # a\r\nb = 1\r\n\r\n[tool.firstfault]\r\nignore = ["r"]\r\n'),
        ("[tool.firstfault]\nignore = ['a'] # why\n", "[tool.firstfault]\nignore = ['a', \"r\"] # why\n"),
        (
            '[tool.firstfault]\nignore = [\n  "a",  # why\n]\n',
            '[tool.firstfault]\nignore = [\n  "a",  # why\n  "r",\n]\n',
        ),
        (
            "[tool.firstfault]\n# why\nexclude = []\n\n[b]\n",
            '[tool.firstfault]\n# why\nexclude = []\nignore = ["r"]\n\n[b]\n',
        ),
        (
            '[tool.firstfault.per-file-ignores]\n"a" = [] # why\n',
            '[tool.firstfault]\nignore = ["r"]\n\n[tool.firstfault.per-file-ignores]\n"a" = [] # why\n',
        ),
        ("[tool]\nfirstfault = {ignore = []}\n", '[tool]\nfirstfault = {ignore = ["r"]}\n'),
        ("[tool.firstfault]\nignore = 3\n", None),
        ("tool = 3", None),
        ("[[a]]\nn = 1\n[tool.firstfault]\n# of the second\n[[a]]\nn = 2\n", None),
        ("[[", None),
    ],
)
def test_turning_a_rule_off_keeps_the_rest_of_the_file(before, after):
    edit = ignore_edit(Path("pyproject.toml"), before, "r")
    assert (edit and apply_edits(before, [edit])) == after
