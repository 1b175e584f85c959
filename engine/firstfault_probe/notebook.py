"""`%load_ext firstfault_probe`: diagnoses the error that ends a cell, and runs the training checks.

The diagnosis is made by firstfault as a program of its own, so that the kernel imports none of its libraries.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from typing import Any

from firstfault_probe.channel import Channel
from firstfault_probe.files import cell_name
from firstfault_probe.watching import Watch

DIAGNOSIS_SECONDS = 30

_START = "import sys; sys.path[:] = filter(None, sys.path); from firstfault.__main__ import main; main()"
_FRAME = re.compile(r'File "([^"\n]+)", line')
_loaded = contextlib.ExitStack()


def watch_cells(shell: Any) -> None:
    _loaded.close()
    descriptor, path = tempfile.mkstemp(prefix="firstfault-", suffix=".jsonl")
    os.close(descriptor)
    _loaded.callback(_remove, path, os.getpid())
    watch = Watch(Channel(path, is_followed=False))
    watch.start()
    _loaded.callback(watch.stop)

    def after_cell(result: Any) -> None:
        with contextlib.suppress(Exception, KeyboardInterrupt):
            if isinstance(error := result.error_in_exec, Exception) and not _is_for_the_shell(error):
                records = watch.catcher.record(error, is_uncaught=True)
                print(_diagnosis(error, path) or _recorded_facts(records), end="")
            # The next cell's errors are others, even at the same lines.
            os.truncate(path, 0)
            watch.catcher.forget()

    shell.events.register("post_run_cell", after_cell)
    _loaded.callback(shell.events.unregister, "post_run_cell", after_cell)
    atexit.register(_loaded.close)


def stop_watching() -> None:
    _loaded.close()


def _is_for_the_shell(error: Exception) -> bool:
    """Such as a misspelt magic, or the end of a debugger."""
    return type(error).__module__.partition(".")[0] in ("IPython", "bdb")


def _diagnosis(error: Exception, records: str) -> str:
    """The report as text, or nothing if firstfault is not installed or gave none."""
    if importlib.util.find_spec("firstfault"):
        # With `-m`, a file beside the notebook could stand in for one of our libraries.
        program = [sys.executable, "-c", _START]
    elif found := shutil.which("firstfault"):
        program = [found]
    else:
        return ""
    try:
        done = subprocess.run(
            [*program, "report-on-failed-notebook-cell", records],
            input=_printed(error),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
            timeout=DIAGNOSIS_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""


def _printed(error: Exception) -> str:
    """The traceback as plain Python prints it, from the cell on, and with cells under their names."""
    first = error.__traceback__
    while first is not None and first.tb_next is not None and first.tb_frame.f_code.co_name != "<module>":
        first = first.tb_next
    text = "".join(traceback.format_exception(type(error), error, first))
    return _FRAME.sub(lambda found: f'File "{cell_name(found[1]) or found[1]}", line', text)


def _recorded_facts(records: list[dict[str, Any]]) -> str:
    sentences = dict.fromkeys(sentence for record in records for sentence in record.get("observations", ()))
    lines = [*sentences, "For the diagnosis, `firstfault` must be installed in this kernel or be on PATH."]
    return "".join(f"firstfault: {line}\n" for line in lines) if sentences else ""


def _remove(path: str, owner: int) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() == owner:
            os.unlink(path)
