"""Runs many training scripts in one process, each as `run --deep` watches it, and prints what they found as JSON."""

import contextlib
import gc
import io
import json
import os
import sys
import threading
import traceback
import warnings
from pathlib import Path

import torch

from firstfault_probe.channel import DEEP_VARIABLE, Channel
from firstfault_probe.crash.construction import watch_construction
from firstfault_probe.training import taps
from firstfault_probe.training.findings import Findings
from firstfault_probe.training.inputs.watching import watch_inputs
from firstfault_probe.training.loop import Loop


class Kept(Findings):
    def _send(self, record):
        self.sent.append(record.data())


def execute(path):
    """Returns the script's `result`. In a thread of its own, this file's frames are not taken for the user's."""
    names = {"__name__": "__main__", "__file__": str(path)}
    thread = threading.Thread(target=exec, args=(compile(path.read_text(), str(path), "exec"), names))
    with contextlib.redirect_stdout(io.StringIO()):
        thread.start()
        thread.join()
    return names.get("result")


def watched(path):
    errors = taps.errors = []
    threading.excepthook = lambda failure: errors.append(failure.exc_value)
    channel = path.with_suffix(".jsonl")
    channel.touch()
    findings = Kept(Channel(str(channel)))
    findings.sent = []
    undo, loop = watch_construction(torch), Loop(findings)
    watch_inputs(loop)
    loop.start()
    result = execute(path)
    loop.stop()
    undo()
    shown = ["".join(traceback.format_exception(type(each), each, each.__traceback__)) for each in errors[:2]]
    return {"records": findings.sent, "errors": shown, "is_same": result is None or result == execute(path)}


if __name__ == "__main__":
    os.environ[DEEP_VARIABLE] = "1"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], lr=1)  # which imports the compiler
    gc.freeze()
    print(json.dumps([watched(Path(name)) for name in sys.argv[1:]]))
