"""Runs many training scripts in one process, each under the loop's checks, and saves what they found as JSON."""

import contextlib
import gc
import io
import json
import os
import sys
import threading
import traceback
from pathlib import Path

import torch

from firstfault_probe.channel import Channel
from firstfault_probe.crash.construction import watch_construction
from firstfault_probe.training import taps
from firstfault_probe.training.checks import watch_loop
from firstfault_probe.training.findings import Findings
from firstfault_probe.training.loop import Loop


class Kept(Findings):
    def _send(self, record):
        fields = {name: str(value) for name, value in record.fields}
        origin = fields.get("origin")
        line = origin and int(origin.split(" in ")[0].rpartition(":")[2])
        found = {"check": record.kind, "level": record.level, "line": line, "summary": record.summary}
        self.sent.append(found | {"fields": list(fields)})


def execute(path):
    """Returns the script's variables. In a thread of its own, this file's frames are not taken for the user's."""
    names = {"__name__": "__main__"}
    thread = threading.Thread(target=exec, args=(compile(path.read_text(), str(path), "exec"), names))
    with contextlib.redirect_stdout(io.StringIO()):
        thread.start()
        thread.join()
    return names


def watched(path):
    errors = taps.errors = []
    threading.excepthook = lambda failure: errors.append(failure.exc_value)
    path.with_suffix(".jsonl").touch()
    findings = Kept(Channel(str(path.with_suffix(".jsonl"))))
    findings.sent = []
    undo, loop = watch_construction(torch), Loop(findings)
    watch_loop(loop)
    loop.start()
    result = execute(path).get("result")
    loop.end()
    loop.stop()
    undo()
    shown = ["".join(traceback.format_exception(each)) for each in errors[:2]]
    is_same = result is None or result == execute(path)["result"]
    return {"findings": findings.sent, "errors": shown, "is_same": is_same}


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], lr=1)  # which imports the compiler
    gc.freeze()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    paths, results = list(map(Path, sys.argv[1:])), []
    for path in paths:
        results.append(watched(path))
        gc.collect()
    paths[0].with_name(f"results{os.environ.get('RANK', '')}.json").write_text(json.dumps(results))
    if "RANK" in os.environ:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
