"""The linter as an editor drives it: unsaved text, half-typed code and files that come and go."""

import itertools
import threading

import pytest

from lint.project import IMPORTS, MODEL, linter_of, write

HALF = IMPORTS + "Attention().half()(x.half())\n"


@pytest.fixture
def editor(tmp_path):
    linter = linter_of(tmp_path, {"model.py": MODEL, "train.py": HALF})
    linter.set_text(tmp_path / "model.py", MODEL)
    list(linter.index_steps())
    return linter


def severities(editor):
    return [finding.severity for finding in editor.lint_file(editor.project / "model.py").findings]


def test_editing_the_script_updates_the_model(editor, tmp_path):
    assert severities(editor) == ["warning"]
    editor.set_text(tmp_path / "train.py", HALF.replace("half", "bfloat16"))
    assert severities(editor) == []
    editor.set_text(tmp_path / "train.py", "")
    assert severities(editor) == ["hint"]
    editor.forget(tmp_path / "train.py")
    assert severities(editor) == ["warning"]


def test_a_half_typed_script_keeps_the_warning_and_is_not_edited(editor, tmp_path):
    editor.set_text(tmp_path / "train.py", "print(\n" + HALF)
    [finding] = editor.lint_file(tmp_path / "model.py").findings
    assert finding.severity == "warning"
    assert {edit.path for fix in finding.fixes for edit in fix.edits} == {finding.path}


def test_no_prefix_of_a_safe_program_gives_a_warning_or_a_crash(editor, tmp_path):
    source = MODEL + "\n\nwith torch.autocast('cpu', dtype=torch.bfloat16):\n    Attention()(torch.randn(2, 8))\n"
    editor.set_text(tmp_path / "train.py", "")
    for end in range(0, len(source), 2):
        editor.set_text(tmp_path / "model.py", source[:end])
        result = editor.lint_file(tmp_path / "model.py")
        assert all(finding.severity == "hint" for finding in result.findings)
        assert all("does not parse" in skipped.reason for skipped in result.skipped)


def test_files_come_and_go(editor, tmp_path):
    def after(name):
        editor.forget(tmp_path / name)
        list(editor.index_steps())
        return severities(editor)

    (tmp_path / "train.py").unlink()
    assert after("train.py") == ["hint"]
    write(tmp_path, {"run.py": IMPORTS + "from low import DTYPE\nAttention().to(DTYPE)(x.to(DTYPE))"})
    assert after("run.py") == ["hint"]
    write(tmp_path, {"low.py": "import torch\nDTYPE = torch.half"})
    assert after("low.py") == ["warning"]
    write(tmp_path, {".gitignore": "run.py"})
    assert after(".gitignore") == ["hint"]


def test_a_new_module_is_seen_by_code_that_no_entry_point_reaches(tmp_path):
    model = "import torch\nfrom .casts import low\ndef attend(q, k):\n    return (low(q) @ low(k).mT).softmax(-1) @ k\n"
    linter = linter_of(tmp_path, {"net/__init__.py": "", "net/model.py": model})
    linter.set_text(tmp_path / "net/model.py", model)
    casts = tmp_path / "net/casts.py"

    def now():
        linter.forget(casts)
        return [finding.severity for finding in linter.lint_file(tmp_path / "net/model.py").findings]

    for _ in range(2):  # the second time, it is back before the index has seen it go
        assert now() == ["hint"]
        casts.write_text("def low(x):\n    return x.half()")
        assert now() == ["warning"]
        list(linter.index_steps())
        casts.unlink()


ENGINE = """\
class Amp:
    def backward_loss(self, loss):
        self.scaler.scale(loss).backward()
    def optimizer_step(self, optimizer):
        self.scaler.step(optimizer)
"""
LOOP = """\
import torch
def step(runner, model, optimizer):
    runner.engine.backward_loss(runner.loss)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    runner.engine.optimizer_step(optimizer)
"""
AUTO_MODEL = """\
import torch
from transformers import AutoModel
from model import Attention
model = AutoModel.from_pretrained("mine", torch_dtype=torch.float16)
model(torch.load("x"))
"""
MM_SCRIPT = "from mmdet.apis import train_detector\nfrom model import Attention\ntrain_detector(model, data, cfg)\n"


@pytest.mark.parametrize(
    ("shown", "script", "harmless", "harmful"),
    [
        ("train.py", LOOP, "", ENGINE),
        ("train.py", LOOP, ENGINE.replace("scaler", "plain"), ENGINE),
        ("model.py", AUTO_MODEL, "", "from transformers import AutoModel\nAutoModel.register(Config, Mine)\n"),
        ("model.py", MM_SCRIPT, "fp16 = None\n", "fp16 = dict(loss_scale=512.0)\n"),
    ],
    ids=["new method", "changed method", "registration", "configuration in Python"],
)
def test_an_edit_counts_in_a_file_that_only_a_search_finds(tmp_path, shown, script, harmless, harmful):
    files = {"model.py": MODEL, "train.py": script, "other.py": harmless}
    linter = linter_of(tmp_path, files)
    linter.set_text(tmp_path / shown, files[shown])
    for text in (harmless, harmful, harmless):
        linter.set_text(tmp_path / "other.py", text)
        list(linter.index_steps())
        findings = linter.lint_file(tmp_path / shown, with_fixes=False).findings
        assert any(finding.severity == "warning" for finding in findings) == (text == harmful)


def test_a_configuration_file_changes(editor, tmp_path):
    editor.set_text(
        tmp_path / "train.py", IMPORTS + "import accelerate\naccelerate.Accelerator().prepare(Attention())(x)"
    )
    for precision, expected in (("fp16", ["warning"]), ("bf16", [])):
        write(tmp_path, {"accelerate.yaml": f"mixed_precision: {precision}"})
        editor.forget(tmp_path / "accelerate.yaml")
        list(editor.index_steps())
        assert severities(editor) == expected


def test_an_untitled_file_is_linted_and_forgotten(editor, tmp_path):
    editor.set_text(tmp_path / "train.py", "")
    editor.set_text(tmp_path / "Untitled-1", HALF)
    assert severities(editor) == ["warning"]
    editor.forget(tmp_path / "Untitled-1")
    assert severities(editor) == ["hint"]


def test_a_half_typed_cell_keeps_the_warnings_of_the_others(editor, tmp_path):
    path = tmp_path / "a.ipynb"
    for last in ("Attention().half()", "Attention().half(); print("):
        editor.set_notebook(path, ["", MODEL, "Attention().half()", last])
        assert [(f.severity, f.cell) for f in editor.lint_file(path).findings] == [("warning", 2)]


LONG_SCRIPT = HALF + "y = x + x + x + x\n" * 500


def pause_in_long_script(editor):
    """Gives the rest of the steps, once the cast has been followed and the script has not ended."""
    editor.set_text(editor.project / "train.py", LONG_SCRIPT)
    steps = editor.index_steps()
    assert len(list(itertools.islice(steps, 4))) == 4
    assert threads_at_work()
    return steps


def threads_at_work():
    return [thread for thread in threading.enumerate() if thread.name == "firstfault-flow"]


def test_a_long_entry_point_pauses_and_is_finished_when_its_result_is_needed(editor):
    steps = pause_in_long_script(editor)
    assert severities(editor) == ["warning"]
    assert list(steps) == []


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [("train.py", LONG_SCRIPT.replace("half", "bfloat16"), []), ("model.py", "\n\n" + MODEL, ["warning"])],
    ids=["script", "model"],
)
def test_a_paused_entry_point_starts_again_if_what_it_read_changes(editor, tmp_path, name, text, expected):
    steps = pause_in_long_script(editor)
    editor.set_text(tmp_path / name, text)
    list(steps)
    assert severities(editor) == expected
    for thread in threads_at_work():
        thread.join(10)
    assert threads_at_work() == []
