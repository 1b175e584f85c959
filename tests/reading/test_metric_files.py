"""Metric files as their real writers make them, and which of several belong to the run."""

import csv
import gzip
import json
import math
import os
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import firstfault
from reading.helpers import falling, steps

GOING_BAD = [*falling(62), *[math.nan] * 38]
HEALTHY = falling(100)
DAY = 86400


def diagnose(*paths):
    return firstfault.diagnose([str(path) for path in paths])


def first_bad_step(*paths):
    report = diagnose(*paths)
    assert report.cause and report.cause.id == "nan-loss", report
    return report.cause.step


def is_clear(*paths):
    return diagnose(*paths).verdict == "no-failure"


def write_events(folder, losses, tag="train/loss", start=0, suffix="", **style):
    from torch.utils.tensorboard import SummaryWriter

    before = set(folder.glob("events*"))
    with SummaryWriter(str(folder), filename_suffix=suffix) as writer:
        for step, loss in enumerate(losses, start):
            writer.add_scalar(tag, loss, step, **style)
    (path,) = set(folder.glob("events*")) - before
    return path


def write(path, text, age=0, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    os.utime(path, (time.time() - age,) * 2)
    return path


def table(losses):
    return "step,loss\n" + steps(losses, "{step},{value}", start=0)


@pytest.mark.parametrize("style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_events_give_the_step_the_record_and_the_plot(tmp_path, style):
    path = write_events(tmp_path, GOING_BAD, **style)
    report = diagnose(tmp_path)
    evidence = report.cause.evidence[0]
    assert (report.cause.step, evidence.line, evidence.text) == (62, 64, "step=62 train/loss=nan")
    assert evidence.source.endswith(path.name)
    assert (report.last_step, report.metrics[0].first_bad_step) == (99, 62)
    assert report.metrics[0].points[:62] == [(step, pytest.approx(loss)) for step, loss in enumerate(GOING_BAD[:62])]


@pytest.mark.parametrize("tag", ["loss", "Loss/train", "Training Loss", "Train/Samples/train_loss", "train/mse"])
def test_usual_tags(tmp_path, tag):
    assert first_bad_step(write_events(tmp_path, GOING_BAD, tag)) == 62


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_add_scalars_writes_one_run_to_several_folders(tmp_path, module):
    import importlib

    import numpy

    with importlib.import_module(module).SummaryWriter(str(tmp_path)) as writer:
        writer.add_text("notes", "loss: nan")
        writer.add_histogram("loss", numpy.arange(9))
        writer.add_text("large", "x" * 2_000_000)
        for step, loss in enumerate(GOING_BAD):
            writer.add_scalars("Loss", {"train": loss, "val": 1.0}, step)
    assert first_bad_step(tmp_path) == 62


def test_lightning_prints_no_loss_and_its_loggers_have_it(tmp_path):
    import lightning
    import torch
    from lightning.pytorch import callbacks, loggers

    class Model(lightning.LightningModule):
        def __init__(self, first_bad):
            super().__init__()
            self.layer, self.first_bad = torch.nn.Linear(2, 1), first_bad

        def training_step(self, batch):
            loss = self.layer(batch).pow(2).mean() * (math.nan if self.global_step >= self.first_bad else 1)
            self.log("train_loss", loss, on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.layer(batch).pow(2).mean())

        def test_step(self, batch):
            self.log("test_accuracy", 0.5, on_step=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(first_bad):
        torch.manual_seed(0)
        data, model = torch.utils.data.DataLoader(torch.randn(10, 2)), Model(first_bad)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=4,
            log_every_n_steps=1,
            logger=[loggers.CSVLogger(tmp_path / "csv"), loggers.TensorBoardLogger(tmp_path / "events")],
            callbacks=[callbacks.LearningRateMonitor()],
            barebones=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, data, data)
        trainer.test(model, data, verbose=False)

    fit(23)
    assert [first_bad_step(folder) for folder in (tmp_path / "csv", tmp_path / "events", tmp_path)] == [23] * 3
    fit(math.inf)
    assert all(map(is_clear, (tmp_path / "csv", tmp_path / "events", tmp_path)))


def test_the_trainers_events(tmp_path, monkeypatch):
    import torch
    import transformers

    class Model(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return {"loss": super().forward(x).pow(2).mean() * (math.nan if self.calls > 5 else 1)}

    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "runs"))
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=12, logging_steps=1, report_to="tensorboard", save_strategy="no", use_cpu=True
    )
    transformers.Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 16).train()
    cause = diagnose(tmp_path).cause
    assert (cause.category, cause.step) == ("numerics", 6)


WANDB_JOB = """
import math, sys, wandb
run = wandb.init(dir=sys.argv[1], mode="offline")
for step in range(400):
    loss = math.nan if step >= int(sys.argv[2]) else 2 / (1 + step / 50)
    run.log({"train": {"loss": loss}, "train/global_step": 10 * step, "note": "x" * (70_000 if step == 9 else 1)})
run.finish(exit_code=int(sys.argv[3]))
"""


def run_wandb(folder, first_bad, exit_code=0):
    homes = {f"WANDB_{name}_DIR": str(folder / ".home") for name in ("CONFIG", "CACHE", "DATA")}
    environment = {**os.environ, **homes, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command = [sys.executable, "-c", WANDB_JOB, str(folder), str(first_bad), str(exit_code)]
    subprocess.run(command, env=environment, check=True, capture_output=True, timeout=120)
    return max(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)


def test_wandb_run_folder(tmp_path):
    path = run_wandb(tmp_path, 300)
    assert first_bad_step(tmp_path) == 3000
    data = path.read_bytes()
    path.write_bytes(data[:-5000])
    assert first_bad_step(path.parent) == 3000
    path.write_bytes(data[:40_000] + b"?" + data[40_001:])
    assert diagnose(path.parent).verdict == "inconclusive"
    run_wandb(tmp_path, 400)
    assert is_clear(tmp_path)


def test_wandb_run_that_exited_with_an_error_is_not_clear(tmp_path):
    assert not is_clear(run_wandb(tmp_path, 400, exit_code=1))


def test_last_event_may_be_cut_off_anywhere(tmp_path):
    path = write_events(tmp_path, HEALTHY)
    data = path.read_bytes()
    for missing in range(5, 45, 3):
        path.write_bytes(data[:-missing])
        report = diagnose(path)
        assert (report.verdict, report.last_step) == ("no-failure", 98)


def test_damaged_events_are_not_counted_as_healthy(tmp_path):
    path = write_events(tmp_path, GOING_BAD)
    data = path.read_bytes()
    path.write_bytes(data[:1000] + b"\xff" * 100 + data[1100:])
    report = diagnose(tmp_path)
    assert report.verdict == "inconclusive"
    assert path.name in " ".join(report.missing + report.notes)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.binary(max_size=80), st.sampled_from(["events.out.tfevents.1", "run-a.wandb", "m.csv", "metrics.jsonl"]))
def test_any_bytes_after_a_good_start_give_a_report(tmp_path_factory, tail, name):
    starts = {"csv": b"step,loss\n1,2.0\n", "jsonl": b'{"step": 1, "loss": 2}\n', "wandb": b":W&B\xe1\xbe\0"}
    path = tmp_path_factory.mktemp("job") / name
    path.write_bytes(starts.get(name.rpartition(".")[2], b"\0") + tail)
    assert diagnose(path).cause is None


@pytest.mark.parametrize(
    ("losses", "start", "step"),
    [(HEALTHY[50:], 50, None), (HEALTHY, 0, None), (GOING_BAD[80:], 80, 62), ([], 0, 62)],
    ids=["resumed from before the NaN", "run again", "resumed from after it", "only opened"],
)
def test_second_event_file_in_one_folder(tmp_path, losses, start, step):
    write_events(tmp_path, GOING_BAD)
    write_events(tmp_path, losses, start=start)
    report = diagnose(tmp_path)
    assert (report.cause and report.cause.step, len(report.metrics[0].points)) == (step, 100)


def test_highest_version_counts_even_before_it_has_a_loss(tmp_path):
    write_events(tmp_path / "version_10", [])
    for version in range(20, -1, -1):
        write_events(
            tmp_path / f"other/version_{version}" if version > 9 else tmp_path / f"version_{version}", GOING_BAD
        )
    assert is_clear(*tmp_path.glob("version_*"))
    assert first_bad_step(tmp_path / "other") == 62


@pytest.mark.parametrize(("older", "newer"), [("train", "train2"), ("exp9", "exp10")])
def test_of_runs_copied_together_the_higher_number_counts(tmp_path, older, newer):
    write(tmp_path / newer / "results.csv", table(HEALTHY))
    write(tmp_path / older / "results.csv", table(GOING_BAD))
    assert is_clear(tmp_path)


def test_of_named_runs_the_last_changed_counts(tmp_path):
    write(tmp_path / "baseline/metrics.csv", table(GOING_BAD))
    write(tmp_path / "wide/metrics.csv", table(HEALTHY), age=DAY)
    assert first_bad_step(tmp_path) == 62


@pytest.mark.parametrize(
    ("log", "age"),
    [
        ("GPU available: True, used: True\n", DAY),
        (steps(HEALTHY), 0),
        ("Epoch 9: 100%|##| 50/50 [00:10<00:00,  5.00it/s, v_num=1]\n", 0),
    ],
    ids=["older", "the log has a loss of its own", "the log went further"],
)
def test_earlier_runs_file_beside_a_log_raises_no_alarm(tmp_path, log, age):
    write(tmp_path / "train.log", log)
    write(tmp_path / "metrics.csv", "epoch,step,loss\n" + steps(GOING_BAD, "0,{step},{value}"), age)
    report = diagnose(tmp_path)
    assert not report.shows_trouble
    assert any("other runs" in note for note in report.notes)


def test_file_that_goes_on_where_a_buffered_log_ends(tmp_path):
    write(tmp_path / "train.log", steps(GOING_BAD[:40], start=0))
    write(tmp_path / "metrics.csv", table(GOING_BAD))
    assert first_bad_step(tmp_path) == 62


def test_named_file_is_judged_whatever_its_age(tmp_path):
    log, old = write(tmp_path / "train.log", "GPU available\n"), write(tmp_path / "m.csv", table(GOING_BAD), age=DAY)
    assert first_bad_step(log, old) == 62


def test_compressed_file(tmp_path):
    (tmp_path / "metrics.csv.gz").write_bytes(gzip.compress(table(GOING_BAD).encode()))
    assert first_bad_step(tmp_path) == first_bad_step(tmp_path / "metrics.csv.gz") == 62


def test_folder_of_hyperparameters_is_no_newer_run(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    write_events(tmp_path, GOING_BAD)
    with SummaryWriter(str(tmp_path)) as writer:
        for trial in range(20):
            writer.add_hparams({"lr": 0.1}, {"hparam/accuracy": 0.1}, run_name=f"trial{trial}")
    assert first_bad_step(tmp_path) == 62


@pytest.mark.parametrize(("column", "age"), [("val_loss", 0), ("val_loss", DAY), ("critic_loss", 0)])
def test_file_of_another_loss_hides_none(tmp_path, column, age):
    write(tmp_path / "a.csv", table(GOING_BAD), age)
    write(tmp_path / "b.csv", table(falling(300)).replace("loss", column))
    assert first_bad_step(tmp_path) == 62


def test_file_gives_the_step_where_a_log_has_only_a_bars_last_frame(tmp_path):
    write(tmp_path / "train.log", "Epoch 4/4 20/20 47.64it/s v_num: 0\n      train_loss: nan\n")
    write(tmp_path / "metrics.csv", table(GOING_BAD))
    assert first_bad_step(tmp_path) == 62


def test_file_that_turns_nan_after_a_log_with_other_values_is_not_clear(tmp_path):
    write(tmp_path / "train.log", steps([value + 0.2 for value in HEALTHY[:40]]))
    write(tmp_path / "metrics.csv", table(GOING_BAD))
    assert diagnose(tmp_path).verdict == "inconclusive"
    write(tmp_path / "metrics.csv", table(GOING_BAD), age=60)
    assert is_clear(tmp_path)


def rows(form, header):
    return header + "\n" + steps(GOING_BAD, form, start=0)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (table(GOING_BAD).replace("\n", "\r\n"), "utf-8-sig"),
        (table(GOING_BAD).replace(",", "\t"), "utf-16"),
        (table(GOING_BAD).replace(",", ";").replace(".", ",").replace("nan", "#NUM!"), "utf-8"),
        (table(GOING_BAD).replace("nan", ""), "utf-8"),
        (table(GOING_BAD).rstrip(), "utf-8"),
        (rows('"{step}.0","{value}"', '"Step","Training Loss"'), "utf-8"),
        (rows("{step},{step},tensor({value})", ",iteration,loss"), "utf-8"),
        (rows("{step},train,{value}\n{step},val,1.0", "step,split,loss"), "utf-8"),
        (rows("{step},loss,{value}\n{step},accuracy,0.5", "step,metric,value"), "utf-8"),
    ],
    ids=["mark", "UTF-16", "decimal comma", "pandas' NaN", "no last line end", "quoted", "tensors", "phases", "long"],
)
def test_csv_as_people_and_spreadsheets_write_it(tmp_path, text, encoding):
    write(tmp_path / "run.csv", text, encoding=encoding)
    assert first_bad_step(tmp_path) == 62


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("epoch,accuracy,loss,val_accuracy,val_loss", "{step},0.5,{value},NA,NA"),
        ("   epoch,  train/box_loss,  metrics/mAP50(B),  val/box_loss,  lr/pg0", "  {step},  {value},  0,  1.2,  0.01"),
        (",loss,accuracy", "{step},{value},0.5"),
    ],
    ids=["Keras", "Ultralytics", "a history saved by pandas"],
)
def test_one_row_for_each_epoch(tmp_path, header, row):
    path = write(tmp_path / "history.csv", rows(row, header))
    report = diagnose(tmp_path)
    assert (report.cause.id, report.cause.evidence[0].line, report.metrics[0].first_bad_step) == ("nan-loss", 64, 64)
    write(path, header + "\n" + steps(HEALTHY, row))
    assert is_clear(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "step,loss,val_loss\n" + "".join(f"{n},1.5,{'nan' if n % 40 else 1.6}\n" for n in range(100)),
        "step,loss,lr\n" + "".join(f"{n},{'' if n % 40 else 1.5},0.1\n" for n in range(100)),
        "step,loss,reward\n" + steps([*falling(30), *[7.5] * 20], "{step},{value},3"),
        "step,loss,grad_norm\n" + steps(HEALTHY, "{step},{value},1") + "101,0.",
        table(HEALTHY) + ",\n" * 20,
    ],
    ids=["NaN between evaluations", "loss seldom logged", "reinforcement", "row cut off", "empty rows"],
)
def test_healthy_csv(tmp_path, text):
    assert is_clear(write(tmp_path / "metrics.csv", text))


def test_data_set_with_a_column_of_losses_is_not_judged(tmp_path):
    write(tmp_path / "train.log", "loading the data\n")
    with (tmp_path / "claims.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "age", "loss"), *((n, 30, loss) for n, loss in enumerate(GOING_BAD))])
    assert not diagnose(tmp_path).shows_trouble


@pytest.mark.parametrize(
    ("name", "record"),
    [
        (
            "vis_data/scalars.json",
            lambda step, loss: {"lr": 0.02, "loss": loss, "epoch": 1, "iter": step, "step": step},
        ),
        ("metrics.jsonl", lambda step, loss: {"step": step, "train": {"loss": None if math.isnan(loss) else loss}}),
        ("metrics.json", lambda step, loss: {"iteration": step, "loss_cls": 0.1, "total_loss": loss}),
        ("log.txt", lambda step, loss: {"train_lr": 1e-4, "train_loss": loss, "test_loss": loss, "step": step}),
    ],
    ids=["mmengine", "nested, with null", "Detectron2", "DETR"],
)
def test_json_lines(tmp_path, name, record):
    write(tmp_path / name, "".join(json.dumps(record(*each)) + "\n" for each in enumerate(GOING_BAD)) + '{"lr": 0.')
    assert first_bad_step(tmp_path) == 62
