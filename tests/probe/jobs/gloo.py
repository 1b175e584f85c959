"""Ends a job's process group so that the interpreter can shut down safely."""

import gc
import time
from pathlib import Path

import torch.distributed as dist

# It keeps the default group for good, in default arguments, if it is first imported while there is one.
import torch.distributed.nn  # noqa: F401


def shut_down():
    """Call it once no model, mesh or engine holds the group.

    A gloo worker frees a collective after the caller has gone on, and needs the GIL for the Python objects in it. If
    the interpreter is shutting down by then, the process aborts. The workers are only joined when the group itself is
    freed, which `destroy_process_group` does not do while anything else refers to it.
    """
    gc.collect()
    dist.destroy_process_group()
    gc.collect()
    deadline = time.monotonic() + 10  # The kernel lists a thread for a moment after it was joined.
    while any(map(is_worker, Path("/proc/self/task").glob("*"))):
        assert time.monotonic() < deadline, "something still holds the process group"
        time.sleep(0.01)


def is_worker(thread):
    try:
        return (thread / "comm").read_text() == "pt_gloo_runloop\n"
    except OSError:
        return False
