"""A paste that lost its line breaks gives the cause of the clean log, and is never called healthy."""

import json

import pytest

from reading.helpers import FAILED_RUN, falling, lines_of, report_of, steps

TRACEBACK = """\
Traceback (most recent call last):
  File "/home/jo/data.py", line 12, in load
    return table[key]
           ~~~~~^^^^^
KeyError: 'labels'

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "/home/jo/train.py", line 88, in <module>
    main()
  File "/home/jo/train.py", line 61, in main
    loss.backward()
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
"""
LOGS = {
    "ranks": FAILED_RUN,
    "chain": "Loading the data\n" + steps(falling(30)) + TRACEBACK,
    "nan": steps([*falling(20), "nan", "nan", "nan"], "Epoch 1 step {step} loss {value}"),
    "trainer": steps([*falling(20), "nan", "nan", "nan"], "{{'loss': {value}, 'epoch': 0.{step}}}"),
    "killed": steps(falling(30)) + "Killed\n",
    "long": steps(falling(900)) + TRACEBACK,
}
FORMS = {
    "spaces": lambda text: text.replace("\n", " "),
    "one space": lambda text: " ".join(text.split()),
    "nothing": lambda text: text.replace("\n", ""),
    "spelled out": lambda text: text.replace("\n", "\\n"),
    "repr": lambda text: repr(text.encode()),
    "json": lambda text: json.dumps({"output": text.replace("\n", "\r\n")}),
    "json twice": lambda text: json.dumps(json.dumps(text)),
    "tags": lambda text: text.replace("\n", "<br>"),
    "in a question": lambda text: f"Hello,\n\nmy run ends so:\n{' '.join(text.split())}\n\nAny idea?\n",
}


def essence(report):
    cause = report.cause
    return report.verdict, cause and (cause.title, cause.rank, cause.step, cause.location and cause.location.line)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("log", LOGS)
def test_it_gives_the_cause_of_the_clean_log(log, form):
    assert essence(report_of(FORMS[form](LOGS[log]))) == essence(report_of(LOGS[log]))


def test_where_the_breaks_were_guessed_no_failure_is_not_claimed():
    text = steps(falling(30))
    assert report_of(FORMS["spaces"](text)).verdict == "inconclusive"
    assert report_of(FORMS["spelled out"](text)).verdict == "no-failure"


@pytest.mark.parametrize(
    "text",
    [
        "Loading the data set from the disk and building the model. Starting to train RuntimeError: it went wrong",
        "Loading the data set from the disk and building the model. Starting to train Killed",
        "Loading a shard of the data set. " * 20 + "File <string>:268, in loop(self) it took 3 arguments",
    ],
)
def test_one_line_that_cannot_be_taken_apart_is_not_healthy(text):
    assert report_of(text).shows_trouble


@pytest.mark.parametrize(
    "text",
    [
        steps(falling(3)) + f"sample: {TRACEBACK!r}\n",
        "saving to C:\\new\\runs\\nightly\\checkpoints\\model-with-a-long-name\\weights\n",
        "the first step 1 of the plan is to train the model for a long while, and then to see\n",
    ],
)
def test_other_long_lines_stay_whole(text):
    assert lines_of(text)[-1].text == text.splitlines()[-1]


def test_one_sound_line_has_not_lost_its_line_breaks():
    report = report_of(
        "#30 175.9 ERROR: Could not install packages due to an OSError: [Errno 28] No space left on device"
    )
    assert report.cause.category == "storage"
    assert "line breaks" not in report.model_dump_json()


def test_one_long_exception_has_lost_no_line_break():
    message = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB." + " Some of it is in use." * 20
    report = report_of(message)
    assert (report.cause.id, report.unread) == ("cuda-out-of-memory", [])
