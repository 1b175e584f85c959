"""Fuzzes the log reader, and the diagnosis and the renderers behind it, with atheris (`pip install atheris`).

    python bench/fuzz_logs.py -max_total_time=120 -artifact_prefix=/tmp/ [CORPUS_FOLDER]

It starts from the catalogue's samples and changes them line by line. Any input must give a one-line refusal, or clean
lines in order and a report that quotes them, whatever way it was saved. Keep each find as a test in tests/reading.
"""

import gzip
import json
import random
import re
import sys
from io import BytesIO

import atheris

with atheris.instrument_imports(include=["firstfault_engine"]):
    # The dossier imports these only when it meets their input, which is too late to follow their coverage.
    from firstfault_engine.catalogue.entries import Catalogue
    from firstfault_engine.errors import InputError
    from firstfault_engine.model.job_log import JobLog
    from firstfault_engine.model.report import Report
    from firstfault_engine.pipeline import diagnose
    from firstfault_engine.privacy.anonymize import anonymize
    from firstfault_engine.privacy.secrets import Secrets
    from firstfault_engine.readers.files.reading import read_stream
    from firstfault_engine.readers.text.budget import Allowance, Budget
    from firstfault_engine.readers.text.line_classifier import LineClassifier
    from firstfault_engine.readers.text.source import SourceReader

from firstfault.render.brief.report import report_brief
from firstfault.render.html.report import report_html
from firstfault.render.terminal import plain
from firstfault.render.text import report_rows
from firstfault_rules.failures import load_catalogue

CATALOGUE = load_catalogue([])
LITERALS = [(match.text or "", entry.id) for entry in CATALOGUE.entries for match in entry.match]
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

BESIDE_THE_LOG = [
    "JobID|State|ExitCode|Elapsed|Timelimit|MaxRSS|ReqMem\n7|TIMEOUT|0:0|01:00:09|01:00:00||8G\n7.0|FAILED|0:9|||9G|",
    "JobID   State   ExitCode\n------- ------- --------\n7_1     FAILED  1:0\n7_2     RUNNING 0:0",
    "JobId=7 JobName=lm\n   JobState=NODE_FAIL Reason=None\n   ExitCode=0:9 RunTime=1-02:00:00 TimeLimit=UNLIMITED",
    'Stack of rank 1\nThread 0x7f (most recent call first):\n  File "/a/train.py", line 9 in step',
    'Process 41: python train.py\nThread 41 (idle): "MainThread"\n    all_reduce (torch/distributed/c10d.py:2)',
    "Saving model checkpoint to out/checkpoint-20\nsave_steps=10,\nsave_total_limit=2,\noutput_dir=out,",
    "torchrun --nnodes 2 --nproc_per_node 8 train.py --fp16 --batch_size 8 --lr 3e-4\nworld_size=16",
    "\n".join(f"step {step} | loss {3 / step:.3f} | grad_norm 1.5 | loss scale 1024" for step in range(1, 14)),
    "\n".join(f" {n}%|█| {n}/99 [00:01<00:19,  1.00it/s]\r{{'loss': 2.{n}, 'epoch': 0.{n}}}" for n in range(1, 9)),
]
SAMPLES = [entry.sample for entry in CATALOGUE.entries]
PREFIXES = [
    "[rank{}]: ", "[default{}]:", "{}: ", "[1,{}]<stderr>:", "node-{}: ", "(Worker pid={}) ", "[pod/lm-{}/x] ", "> ",
    "    ", "E0424 01:17:2{}.433 ", "2025-03-0{} 10:00:00 ",
]  # fmt: skip
NUMBERS = ["0", "1", "-1", "0.0", "nan", "inf", "1e999", "1e-999", "999999", "9" * 30, "9" * 400, "٣", "²", "1,0", "."]
# Coverage does not see inside a regular expression, so it would not come upon these by itself.
PIECES = [
    "\n", "\r", "\t", "\x1b[0m", "\x1b]0;", "\x9b", "\u202e", "\u2028", "\ufeff", "İ", "🙂", "```", "token=", "\\n",
    "\\ud800", "{", "}", "{0}", "%s", "<b>", "'", '"', "Traceback (most recent call last):", "x" * 79, " loss nan",
]  # fmt: skip
SAVED_FORMS = [
    lambda text: text.replace("\n", "\r\n").encode(),
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
    lambda text: gzip.compress(text.encode(), 1),
]
DOCUMENTS = {
    "job.ipynb": lambda text: {"cells": [{"outputs": [{"output_type": "error", "traceback": text.split("\n")}]}]},
    "attempt_0/1/error.json": lambda text: {"message": {"message": "", "extraInfo": {"py_callstack": text}}},
    "job.jsonl": lambda text: {"message": text, "rank": 1, "time": text[:20], "host": text[-9:]},
}


def fuzz(data: bytes) -> None:
    """The first byte chooses the way in, and the rest is the log."""
    mode, log = data[0] if data else 0, data[1:]
    text = log.decode(errors="ignore")
    way, choice = mode % 4, mode // 4
    if way == 0:
        job = sifted(log)
    elif way == 1:
        name, wrap = list(DOCUMENTS.items())[choice % len(DOCUMENTS)]
        job = read(log if text.startswith("{") else json.dumps(wrap(text)).encode(), name)
    else:
        job = read(log)
    if way == 2 and job and text.encode() == log and not (CONTROL.search(text) or text.startswith("\ufeff")):
        saved = read(SAVED_FORMS[choice % len(SAVED_FORMS)](text))
        assert saved and [(x.number, x.raw) for x in saved.lines] == [(x.number, x.raw) for x in job.lines]
    if job:
        check_lines(job)
        check_report(job, choice)


def read(data: bytes, name: str = "job.log") -> JobLog | None:
    try:
        return read_stream(BytesIO(data), name, ["loss"])
    except InputError as error:
        assert "\n" not in str(error)
        return None


def sifted(log: bytes) -> JobLog:
    """With allowances so small that a few lines take the paths of a huge log."""
    source = SourceReader("job.log", LineClassifier(["loss"]), Budget(8000), Allowance(2, 1, 2, 1), Secrets())
    for start in range(0, len(log), 200):
        source.feed(log[start : start + 200])
    source.flush()
    return JobLog(lines=source.lines(), sources=[source.name], series=source.series)


def check_lines(job: JobLog) -> None:
    assert [line.number for line in job.lines] == sorted(line.number for line in job.lines)
    assert all(line.text and not CONTROL.search(line.raw) for line in job.lines)


def check_report(job: JobLog, choice: int) -> None:
    # Most of a small log's time would go into entries that cannot match it.
    text = "\n".join(line.text for line in job.lines)
    wanted = {name for literal, name in LITERALS if literal in text}
    report = diagnose(job, Catalogue([each for each in CATALOGUE.entries if each.id in wanted], CATALOGUE.frameworks))
    assert (report.verdict == "failure") == (report.cause is not None)
    if report.cause:
        assert {evidence.line for evidence in report.cause.evidence} <= {line.number for line in job.lines}
    renderers = [
        lambda: plain(report_rows(report, 80, full=True)),
        lambda: report_brief(anonymize(report)),
        lambda: report_html(report),
        lambda: json.dumps(Report.model_validate(report.model_dump(by_alias=True)).model_dump(), allow_nan=False),
    ]
    assert not CONTROL.search(renderers[choice % len(renderers)]())


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    chance = random.Random(seed)
    if data and chance.random() < 0.2:
        return atheris.Mutate(data, max_size)
    lines = data[1:].decode(errors="surrogateescape").split("\n")
    if len(data) < 20 or chance.random() < 0.1:
        lines = chance.choice(SAMPLES).split("\n")
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(lines) + 1)
        end = start + chance.choice([1, 1, 3, len(lines)])
        lines[start:end] = changed(lines[start:end], chance)
    return (chance.randbytes(1) + "\n".join(lines).encode(errors="surrogateescape"))[:max_size]


def changed(lines: list[str], chance: random.Random) -> list[str]:
    text = "\n".join(lines)
    cut, prefix = chance.randint(0, len(text)), chance.choice(PREFIXES)
    edits = [
        lambda: lines[3:],
        lambda: [text[:cut]],
        lambda: chance.sample(lines, len(lines)),
        lambda: [text[:cut] + chance.choice(PIECES) + text[cut:]],
        lambda: [text[:cut] + re.sub(r"\d[\d.]*", chance.choice(NUMBERS), text[cut:], count=chance.choice([1, 0]))],
        lambda: [re.sub(r"\d+", lambda old: chance.choice([old[0], old[0], *NUMBERS[:2]]), text)],
        lambda: [prefix.format(rank) + line for line in lines for rank in range(cut % 3 + 1)],
        lambda: [*lines, *chance.choice(SAMPLES).split("\n")],
        lambda: [*chance.choice(BESIDE_THE_LOG).split("\n"), *lines],
    ]
    return chance.choice(edits)()


if __name__ == "__main__":
    options = ["-max_len=3000", "-len_control=0", "-timeout=30"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:]], fuzz, custom_mutator=mutate)
    atheris.Fuzz()
