"""A NaN's fixes and hypotheses follow the log's evidence, and the job's source."""

import pytest

from advice.helpers import cause_of
from firstfault import diagnose_text
from firstfault.api.history.store import Record
from firstfault.api.history.suspect_search import SuspectSearch
from firstfault.api.session import Session

MLP = '''
"""A small MLP: no attention, no fp16."""
import torch
from layers import build

model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for x, y in torch.load("data.pt"):
    torch.nn.functional.mse_loss(model(x), y).backward()
    # torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
'''
LAYERS = "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))\n"
CLIPPING = MLP.replace("# torch.nn.utils", "torch.nn.utils")


def steps(*losses):
    return "".join(f"step {step} loss {loss}\n" for step, loss in enumerate(losses, 1))


def trainer(*rows):
    lines = (f"{{'loss': {loss}, 'grad_norm': {norm}, 'learning_rate': 1e-05, 'epoch': 0.1}}\n" for loss, norm in rows)
    return "".join(lines)


def terms(name):
    values = [1.2, 1.1, 1.1, "nan", "nan", "nan"]
    return "".join(
        f"iter {step} loss: {value} cls_loss: 0.4 {name}: {value}\n" for step, value in enumerate(values, 50)
    )


CLIMB = steps(2.1, 48, 9e4, 3e12, "inf", "nan", "nan")
SUDDEN = steps(2.5, 2.4, 2.3, 2.3, "nan", "nan", "nan")
SOUND = [(1.2, 0.9), (1.1, 0.8), (1.0, 0.8)]


def advice(cause):
    return repr((cause.fix, cause.hypotheses, cause.snippet)).lower()


@pytest.mark.parametrize(
    ("log", "first", "absent"),
    [
        (CLIMB, "learning rate", "attention mask"),
        (steps(*["nan"] * 5), "fp16", "learning rate"),
        ("$ python train.py --precision 32\n" + steps(*["nan"] * 5), "Check the data", "fp16"),
        (trainer(*SOUND) + "{'eval_loss': nan, 'epoch': 1.0}\n", "validation data", "learning rate"),
        (terms("box_loss"), "annotations", "zero_infinity"),
        (terms("ctc_loss"), "zero_infinity", "annotations"),
        (terms("kl_loss"), "`kl_loss`", "annotations"),
        (trainer(*[(0.0, 0.0)] * 12), "masked labels", "learning rate"),
        (trainer(*[(0.0, "nan")] * 6), "fp16", "masked labels"),
        ("DeepSpeed info: version=0.15.0\n" + trainer((1.04, "nan"), (0.0, "nan")), "overlap_comm", "masked labels"),
        (SUDDEN.replace("\n", " loss_scale 65536\n"), "Switch from fp16 to bf16", "if the run uses"),
        ("Ultralytics 8.3.40\nAMP: checks passed\n" + SUDDEN, "amp=False", "bf16"),
        ("Ultralytics 8.3.40\nengine/trainer: task=detect, amp=False\n" + SUDDEN, "learning rate", "fp16"),
        ("OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 0.0, reducing to 0.0\n", "bf16", "if the run uses"),
    ],
)
def test_the_evidence_chooses_the_first_fix_and_rules_others_out(log, first, absent):
    cause = cause_of(log)
    assert first in cause.fix[0]
    assert absent not in advice(cause)


def test_a_paste_from_the_middle_of_a_run_did_not_fail_from_the_start():
    cause = cause_of("".join(f"step {step} loss nan\n" for step in (5000, 5010, 5020)))
    assert "first value" not in cause.explanation
    assert "learning rate" in cause.fix[1]


def cause_with(folder, log, files, command=None):
    for name, text in {"layers.py": LAYERS, **files}.items():
        (folder / name).write_text(text)
    return diagnose_text(log, source=folder, command=command).cause


@pytest.mark.parametrize("log", [CLIMB, SUDDEN, steps(*["nan"] * 5), steps(2.5, "nan", "nan", "nan")])
def test_an_fp32_mlp_gets_no_fp16_or_attention_advice(tmp_path, log):
    assert "fp16" in advice(cause_of(log))
    cause = cause_with(tmp_path, log, {"train.py": MLP})
    assert len(cause.fix) >= 2
    assert [word for word in ("fp16", "bf16", "attention") if word in advice(cause)] == []


@pytest.mark.parametrize(
    ("script", "is_advised"),
    [(MLP, True), (CLIPPING, False), (MLP.replace("# torch.nn.utils", "if args.clip: torch.nn.utils"), True)],
    ids=["commented-out", "clips", "optional"],
)
def test_a_script_that_clips_is_not_told_to(tmp_path, script, is_advised):
    assert ("clip" in advice(cause_with(tmp_path, CLIMB, {"train.py": script}))) == is_advised


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("model.half()", "fp16"),
        ("context = torch.autocast('cuda')", "fp16"),
        ("model.to(getattr(torch, args.dtype))", "fp16"),
        ("import timm", "fp16"),
        ("import timm", "attention"),
        ("block = torch.nn.TransformerEncoderLayer(8, 2)", "attention"),
        ("mixed = (a @ b.T).softmax(-1) @ c", "attention"),
        ("def broken(:", "fp16"),
    ],
)
def test_advice_stays_where_an_imported_file_may_need_it(tmp_path, line, kept):
    files = {"train.py": MLP, "layers.py": f"import torch\n{LAYERS}{line}\n"}
    assert kept in advice(cause_with(tmp_path, SUDDEN, files, "python train.py"))


def test_only_the_script_that_ran_counts(tmp_path):
    files = {"train.py": MLP, "other.py": MLP + "model.half()\n"}
    assert "fp16" not in advice(cause_with(tmp_path, SUDDEN, files, "python train.py"))
    assert "fp16" in advice(cause_with(tmp_path, SUDDEN, files))
    assert "fp16" in advice(cause_with(tmp_path, SUDDEN, {"other.py": MLP}, "python elsewhere.py"))


def test_the_logs_precision_counts_before_the_sources(tmp_path):
    assert "bf16" in cause_with(tmp_path, "dtype=torch.float16\n" + SUDDEN, {"train.py": MLP}).fix[0]


def test_the_editors_search_narrows_a_stored_report(tmp_path):
    (tmp_path / "train.py").write_text(CLIPPING)
    (tmp_path / "layers.py").write_text(LAYERS)
    record = Record(id="a1", time=0, subject="job", report=diagnose_text(CLIMB))
    search = SuspectSearch(Session([tmp_path], trusted=False), record)
    search.list_files()
    list(search.steps())
    assert [word for word in ("fp16", "attention", "clip") if word in advice(record.report.cause)] == []
    assert "clips its gradients" in record.report.notes[-1]
