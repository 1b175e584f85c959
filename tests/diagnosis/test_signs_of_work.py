"""An all-clear needs work or an end. Without either, the report says that there is too little to judge."""

import pytest

from diagnosis.helpers import OUT_OF_MEMORY, report_of, report_of_folder, steps, traceback
from firstfault import diagnose_text
from firstfault.render.words import headline
from firstfault_engine.diagnosis.compare_runs import compared

START_UP = "2026-03-01 10:00:00,120 INFO: Model [Net] is created.\n2026-03-01 10:00:04,500 INFO: Start training"


@pytest.mark.parametrize(
    "text",
    [
        START_UP,
        "We were handed a schedule twice, by flag and by file.",
        "Loading the model\nexpected four heads, got 3",
        "The tokenizer was loaded successfully",
        "Finished loading the data",
        "The handshake was not completed",
        "Waiting for rank 1 to complete",
        "Logs are written to out/log.txt",
        "lr: 0.001\nmomentum: 0.9",
        "Namespace(lr=0.1, precision=16, dropout=0.1)",
        "Net(\n" + "".join(f"  (fc{n}): Linear(in_features=8, out_features=8)\n" for n in range(120)) + ")\nStart",
        "\n".join(f"=======\n{heading}" for heading in ("Data", "Model", "Loss", "Optimizer", "Start training")),
        "Das Modell wird vorbereitet",
        "Loading shards: 100%|##########| 2/2 [00:03<00:00,  1.5s/it]\n  0%|          | 0/900 [00:00<?, ?it/s]",
        "\n".join(f"[rank{rank}]: joined the group as member {rank}" for rank in range(128)),
    ],
    ids=lambda text: text[:30],
)
def test_a_log_with_no_work_and_no_end_is_too_little_to_judge(text):
    report = diagnose_text(f"{text}\n")
    assert (report.verdict, report.state, headline(report)) == ("inconclusive", "running", "Too little to judge")
    assert report.stops_at.line == len(text.splitlines())
    assert "--exit-code" in report.missing[0]
    assert diagnose_text(f"{text}\n", exit_code=0).verdict == "no-failure"


@pytest.mark.parametrize(
    "work",
    [
        "step 1 loss 2.0\nstep 2 loss 1.9\nThe network has three heads",
        " 40%|####      | 40/100 [00:04<00:06,  9.9it/s]",
        "Training finished",
        "Predictions saved to out/test.csv",
        "Inference completed successfully!",
        "\n".join(f"scored image_{number}.png" for number in range(6)),
        "\n".join(f"2026-03-01 10:0{number}:00,000 INFO: request {number} served" for number in range(1, 4)),
        "\n".join(f"compiling {'ab' * number}.cu" for number in range(120)),
        "".join(f"  copying {number}.h\n" for number in range(1200)) + "BUILD=1",
    ],
    ids=["steps", "bar", "finish", "result", "last-words", "repeats", "timed-loop", "long", "indented"],
)
def test_work_or_an_end_earns_the_all_clear(work):
    assert diagnose_text(f"{START_UP}\n{work}\n").verdict == "no-failure"


@pytest.mark.parametrize(
    "text",
    [
        "Accuracy of the network on the 10000 test images: 54 %",
        "precision: 0.91\nrecall: 0.88\nf1: 0.895",
        "Set5 PSNR: 32.46 dB SSIM: 0.8968",
        "|hellaswag|      1|none  |     0|acc     |0.5712|",
        "batch 64: 1410.9 img/s",
        "Processed 12000 files in 34.2s",
        "Saved 5000 examples to data/train.jsonl",
        "Model saved to /data/downloads/model.pt",
        "Wrote config.json",
        "===== 3 passed in 0.52s =====",
        'INFO:     127.0.0.1:5012 - "POST /predict HTTP/1.1" 200 OK',
        "Running on local URL:  http://127.0.0.1:7860\n\nTo create a public link, set `share=True` in `launch()`.",
        "\n".join(f"[rank{number % 2}]: generated sample {number}/40" for number in range(1, 13)),
    ],
    ids=lambda text: text[:30],
)
def test_so_do_scripts_that_train_nothing(text):
    assert diagnose_text(f"{text}\n").verdict == "no-failure"


def test_standard_error_need_not_show_the_work(tmp_path):
    files = {"train.err": "Some weights were newly initialized"}
    assert report_of_folder(tmp_path, files).verdict == "no-failure"
    assert report_of_folder(tmp_path, files | {"train.out": START_UP}).stops_at.source.endswith("train.out")


def test_a_task_that_only_started_does_not_hide_one_that_failed(tmp_path):
    files = {"slurm-4100_0.out": START_UP, "slurm-4100_1.out": traceback(OUT_OF_MEMORY), "slurm-4100_2.out": START_UP}
    assert report_of_folder(tmp_path, files).cause.category == "gpu-memory"


def test_a_rerun_that_is_starting_has_not_failed_anew():
    earlier = report_of(steps(1, 5), traceback(OUT_OF_MEMORY))
    assert compared(report_of(START_UP), earlier).comparison == "not-there-yet"
