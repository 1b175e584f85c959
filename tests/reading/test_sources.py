"""Files and folders: what is read, what is passed over, and what is refused."""

import gzip
import json
import os
import pickle
import random
from pathlib import Path

import pytest

from firstfault_engine.diagnosis.metrics.summary import judge_metrics
from firstfault_engine.errors import Cancelled, InputError
from firstfault_engine.readers.files import folders
from firstfault_engine.readers.files.reading import read_paths, read_text
from reading.helpers import FAILED_RUN, read_files

BINARY = random.Random(0).randbytes(5000)


def names(job, folder):
    return [os.path.relpath(source, folder) for source in job.sources]


def trainer_state(*losses):
    history = [{"epoch": 0.1, "loss": loss, "step": 10 * step} for step, loss in enumerate(losses, 1)]
    return json.dumps({"global_step": 10 * len(losses), "log_history": history}, indent=2)


def test_folder_gives_its_logs_in_natural_order(tmp_path):
    job = read_files(
        tmp_path,
        {
            "rank10.log": "ten\n",
            "rank2.log.gz": gzip.compress(b"two\n"),
            "rank3.log": "",
            "sub dir/events.jsonl": '{"level": "ERROR", "message": "three"}\n',
            "train.py": "raise ValueError('source')\n",
            "README.md": "RuntimeError: an example\n",
            "data.jsonl": '{"text": "RuntimeError: a sample"}\n',
            "core": BINARY,
            ".git/logs/HEAD": "commit\n",
            "env/pyvenv.cfg": "",
            "env/lib/notes.txt": "library\n",
            "wandb/run-1/logs/debug-internal.log": "ERROR retrying\n",
        },
    )
    assert [line.text for line in job.lines] == ["two", "ten", "three"]
    assert "rank3.log" in names(job, tmp_path)
    assert any("binary" in note and "core" in note for note in job.notes)
    assert any("not a log" in note and "README.md" in note for note in job.notes)


@pytest.mark.parametrize(
    "name", ["step_1/0.txt", "iter_3/stderr", "checkpoint-5/logs/a.txt", "wandb/train.log", "agents.log", "vocab.out"]
)
def test_a_log_is_read_whatever_it_or_its_folder_is_named_like(tmp_path, name):
    job = read_files(tmp_path, {name: "hello\n"})
    assert (names(job, tmp_path), job.checkpoints) == ([name], [])


def test_a_checkpoint_that_holds_a_log_is_both(tmp_path):
    job = read_files(tmp_path, {"step_5/model.pt": BINARY, "step_5/eval.log": "hello\n", "step_5/merges.txt": "a b\n"})
    assert (names(job, tmp_path), job.checkpoints) == (["step_5/eval.log"], [tmp_path / "step_5"])


def test_a_folder_has_its_own_name_and_not_that_of_a_link(tmp_path):
    (tmp_path / "latest").symlink_to("run-2")
    assert names(read_files(tmp_path, {"run-2/a.log": "hello\n"}), tmp_path) == ["run-2/a.log"]


def test_dumps_and_checkpoints_are_found_and_not_read(tmp_path):
    dump = {"version": "2.4", "pg_config": {}, "entries": []}
    job = read_files(
        tmp_path,
        {
            "train.log": "step 1 loss 2.5\n",
            "nccl_trace_rank_0": pickle.dumps(dump, protocol=2),
            "trace_1.json": json.dumps(dump),
            "out/checkpoint-500/notes.txt": "ValueError: not a log\n",
            "out/last.ckpt": BINARY,
        },
    )
    assert [path.name for path in job.dumps] == ["nccl_trace_rank_0", "trace_1.json"]
    assert [path.name for path in job.checkpoints] == ["checkpoint-500", "last.ckpt"]
    assert names(job, tmp_path) == ["train.log"]


def test_launcher_configs_arrive_as_lines_and_not_as_metrics(tmp_path):
    config = json.dumps({"fp16": {"loss_scale": 0, "min_loss_scale": 1}, "zero_optimization": {"stage": 2}}, indent=2)
    job = read_files(tmp_path, {"a.log": "hello\n", "ds.json": config, "tokenizer.json": '{\n"a": 1}'})
    assert '    "stage": 2' in [line.text for line in job.lines]
    assert names(job, tmp_path) == ["a.log", "ds.json"]
    assert not job.series


def test_error_json_gives_its_traceback(tmp_path):
    error = {"message": {"message": "KeyError: 1", "extraInfo": {"py_callstack": "Traceback\n  File\nKeyError: 1\n"}}}
    job = read_files(tmp_path, {"attempt_0/2/error.json": json.dumps(error, indent=2)})
    assert [(line.text, line.local_rank) for line in job.lines] == [("Traceback", 2), ("  File", 2), ("KeyError: 1", 2)]


def test_notebook_gives_outputs_and_not_source(tmp_path):
    outputs = [
        {"output_type": "stream", "text": ["step 1 ", "loss 2.5"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "1", "traceback": ["\x1b[31mKeyError\x1b[0m: 1"]},
    ]
    notebook = json.dumps({"cells": [{"cell_type": "markdown"}, {"source": ["raise ValueError"], "outputs": outputs}]})
    assert [line.text for line in read_files(tmp_path, {"a.ipynb": notebook}).lines] == [
        "step 1 loss 2.5",
        "KeyError: 1",
    ]


def test_newest_trainer_state_stands_in_for_missing_metrics(tmp_path):
    newest = trainer_state(2.5, 2.4, float("nan"), float("nan"))
    job = read_files(
        tmp_path,
        {"checkpoint-20/trainer_state.json": trainer_state(2.5, 2.4), "checkpoint-40/trainer_state.json": newest},
    )
    (fault,) = judge_metrics(job).faults
    assert fault.step == 30
    assert "NaN" in newest.splitlines()[fault.line.number + 1]
    assert not judge_metrics(read_files(tmp_path, {"resumed.log": "step 50 loss 2.1\n"})).faults


def test_pipes_loops_and_dead_links_in_a_folder_are_passed_over(tmp_path):
    os.mkfifo(tmp_path / "pipe.log")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.log").symlink_to("self.log")
    (tmp_path / "gone.log").symlink_to("nothing")
    (tmp_path / "latest.log").symlink_to("a.log")
    job = read_files(tmp_path, {"a.log": "hello\n"})
    assert [line.text for line in job.lines] == ["hello"]
    assert "pipe.log" in " ".join(job.notes)
    assert [Path(unread.source).name for unread in job.unread] == ["gone.log", "self.log"]


def test_file_that_vanishes_is_unread(tmp_path):
    for name in ("a.log", "b.log"):
        (tmp_path / name).write_text("hello\n")
    job = read_paths([tmp_path], (), lambda done, total: (tmp_path / "b.log").unlink(missing_ok=True))
    assert names(job, tmp_path) == ["a.log"]
    assert "no such file" in job.unread[0].reason


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.log", None, "no such file"),
        ("a.log", b"", "is empty"),
        ("a.log", b" \n\n", "is empty"),
        ("a.log", BINARY, "binary"),
        ("a.log", b"\0" * 100, "binary"),
        ("a.log", FAILED_RUN.encode("utf-16-be"), "UTF-16 without a byte-order mark"),
        ("a.npy", pickle.dumps({"a": 1}), "binary"),
        ("a.log.gz", gzip.compress(BINARY), "binary"),
        ("a.log.gz", b"\x1f\x8bnot gzip at all", "damaged"),
        ("a.ipynb", b'{"cells": 3}', "not a notebook"),
        ("a.ipynb", b'{"cells": []}', "no saved output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_is_refused_in_one_line(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"^[^\n]*{name}[^\n]*{cause}[^\n]*$"):
        read_paths([tmp_path / name], ())


def test_folder_without_logs_and_empty_text_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"no log to read.*train\.py"):
        read_files(tmp_path, {"train.py": "pass\n"})
    with pytest.raises(InputError, match="selection is empty"):
        read_text("\n", "selection", ())


def test_limits_are_never_passed_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr("firstfault_engine.readers.files.log_text.MAX_DOCUMENT_BYTES", 10)
    with pytest.raises(InputError, match="is larger than"):
        read_text('{"cells": [], "metadata": {}}', "a.ipynb", ())
    monkeypatch.setattr(folders, "MAX_FILES", 2)
    with pytest.raises(InputError, match="more than 2 logs"):
        read_files(tmp_path, {f"{number}.log": "hello\n" for number in range(3)})


def test_a_name_that_the_locale_cannot_decode_keeps_its_accents():
    assert folders.name_of(Path("é".encode().decode("ascii", "surrogateescape") + "t\udce9.log")) == "ét.log"


def test_an_exported_record_keeps_its_rank_and_message():
    [line] = read_text('{"rank": 3.0, "message": "out of memory"},\n', "export.jsonl", ()).lines
    assert (line.rank, line.text) == (3, "out of memory")


def test_progress_is_reported_and_can_cancel(tmp_path):
    (tmp_path / "a.log").write_text("hello\n")
    calls = []
    read_paths([tmp_path], (), lambda *call: calls.append(call))
    assert calls == [(6, 6)]

    def cancel(done, total):
        raise Cancelled

    with pytest.raises(Cancelled):
        read_paths([tmp_path], (), cancel)
