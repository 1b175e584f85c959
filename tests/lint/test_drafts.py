"""The quick answer that an editor shows after an edit, held against the full one."""

from itertools import islice

import pytest

from lint.project import IMPORTS, linter_of

MODEL = """\
import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.by_hand = by_hand
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        if self.by_hand:
            pass  # typed here
        return attend(q, k, v)


def attend(q, k, v):
    return (q @ k.mT).softmax(dim=-1) @ v


def unused(q, k, v):
    pass  # or here


def run(model, x):
    return model.to(DTYPE)(x.to(DTYPE))


DTYPE = torch.float16
"""
TYPED = "v = torch.softmax(q @ k.mT, -1) @ v"
LONG_WAIT = "y = x + x + x + x\n" * 300  # makes the full check slow enough for drafts


def opened(folder, model=MODEL, by_hand=True, padding=LONG_WAIT):
    script = IMPORTS.replace("Attention", "Mixer, run") + f"run(Mixer({by_hand}), x)\n" + padding
    linter = linter_of(folder, {"model.py": model, "train.py": script})
    linter.set_text(folder / "model.py", model)
    list(linter.index_steps())
    linter.lint_file(folder / "model.py", with_fixes=False)
    return linter


def draft_and_full(linter, text):
    path = linter.project / "model.py"
    linter.set_text(path, text)
    return linter.draft(path), linter.lint_file(path, with_fixes=False).findings


def places(findings):
    return [(finding.line, finding.severity) for finding in findings]


@pytest.mark.parametrize(
    ("dtype", "by_hand", "marker", "expected"),
    [
        ("float16", True, "typed here", [(14, "warning"), (19, "warning")]),
        ("bfloat16", True, "typed here", []),
        ("float16", False, "typed here", [(19, "warning")]),
        ("float16", True, "or here", [(19, "warning"), (23, "hint")]),
    ],
    ids=["reached by fp16", "reached by bf16", "in a dead branch", "not reached"],
)
def test_typed_attention_is_judged_as_the_full_check_does(tmp_path, dtype, by_hand, marker, expected):
    model = MODEL.replace("float16", dtype)
    draft, full = draft_and_full(opened(tmp_path, model, by_hand), model.replace(f"pass  # {marker}", TYPED))
    assert places(full) == expected
    assert draft == full


def test_findings_and_their_trails_move_with_the_text(tmp_path):
    linter = opened(tmp_path)
    for text in "# é\n\n" + MODEL, MODEL.replace("def run", "\n\ndef run"), MODEL.replace("return (q", "return   (q"):
        draft, full = draft_and_full(linter, text)
        assert draft == full
        assert any(step.path == finding.path for finding in full for step in finding.related)
        draft_and_full(linter, MODEL)


def test_drafts_build_on_one_another_until_the_full_check_ends(tmp_path):
    linter, path = opened(tmp_path), tmp_path / "model.py"
    typed = MODEL.replace("pass  # typed here", TYPED)
    for text in typed, "\n" + typed, "\n" + typed.replace("q, k, v = ", "q, k, v  = "):
        linter.set_text(path, text)
        draft = linter.draft(path)
    assert places(draft) == places(linter.lint_file(path).findings) == [(15, "warning"), (20, "warning")]


def test_a_blank_line_moves_the_findings_without_a_parse(tmp_path):
    linter, path = opened(tmp_path), tmp_path / "model.py"
    linter.set_text(path, MODEL.replace("pass  # typed here", "pass  # typed here\n   "))
    draft = linter.draft(path)
    assert not linter._workspace.is_parsed(path)
    assert draft == linter.lint_file(path, with_fixes=False).findings != []


def test_a_finding_goes_with_its_text(tmp_path):
    assert draft_and_full(opened(tmp_path), MODEL.replace("q @ k.mT", "q")) == ([], [])


def test_a_file_that_is_quick_to_check_has_a_draft_only_while_it_does_not_parse(tmp_path):
    linter = opened(tmp_path, padding="")
    assert draft_and_full(linter, "\n" + MODEL)[0] is None
    draft, full = draft_and_full(linter, "print(\n\n" + MODEL)
    assert (places(draft), full) == ([(21, "warning")], [])


def test_a_check_that_an_edit_interrupts_leaves_nothing_behind(tmp_path):
    linter, path = opened(tmp_path, padding=""), tmp_path / "model.py"
    linter.set_text(path, "\n" + MODEL)
    count = len(list(linter.steps_before(path)))
    for done in range(count):
        linter.set_text(path, "\n" * (done + 2) + MODEL)
        steps = linter.steps_before(path)
        for _ in zip(range(done), steps, strict=False):
            pass
        linter.set_text(path, MODEL)
        list(steps)
        assert places(linter.lint_file(path, with_fixes=False).findings) == [(19, "warning")]


def test_an_interrupted_check_of_code_that_no_entry_point_reaches_is_not_remembered(tmp_path):
    head, long_wait = "import torch\ndef attend(q, k, v):\n", "    q = q + k + k + k\n" * 200
    linter, path = linter_of(tmp_path, {"net/__init__.py": "", "net/model.py": ""}), tmp_path / "net/model.py"
    list(linter.index_steps())
    for done in range(1, 4):
        linter.set_text(path, f"{head}{long_wait}    {TYPED}\n")
        steps = linter.steps_before(path)
        assert len(list(islice(steps, done))) == done
        linter.set_text(path, f"{head}    return v\n")
        list(steps)
        assert linter.lint_file(path, with_fixes=False).findings == []


def test_a_hint_in_a_branch_that_nothing_selects_does_not_flash_as_a_warning(tmp_path):
    model = MODEL.replace("by_hand):", "_, by_hand=False):").replace("pass  # typed here", TYPED)
    linter = opened(tmp_path, model, by_hand="**torch.load('settings.pt')")
    draft, full = draft_and_full(linter, model.replace("dim=-1)\n        if", "dim=2)\n        if"))
    assert [each.severity for each in draft] == [each.severity for each in full] == ["hint", "warning"]
