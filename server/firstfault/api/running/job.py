"""Runs the user's command with the probe's hooks in it, as if nothing stood between it and the shell."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstfault.api.probing.interpreter import probe_environment
from firstfault.api.probing.signals import forwarding_signals
from firstfault.api.probing.starting import KILLED_BY_SIGNAL, start
from firstfault.api.running.checks import Checks
from firstfault.api.running.live_findings import LiveFindings
from firstfault.api.running.relay import Relay
from firstfault.api.running.transcript import Transcript
from firstfault_probe.channel import CHANNEL_VARIABLE, Channel

if TYPE_CHECKING:
    from firstfault_engine.model.report import Report

INTERRUPT_SECONDS = 60  # a launcher gives its ranks up to half of this to end
SWITCH_SECONDS = 0.0005  # the longest that the job's output waits while the diagnosis has the interpreter


@dataclass(frozen=True)
class EndedJob:
    command: str  # as a shell is given it
    source: Path
    status: int  # the negative of a signal that killed it
    was_interrupted: bool  # by Ctrl-C, shortly before its end
    relay: Relay
    transcript: Transcript
    records: list[dict[str, Any]]

    @property
    def exit_code(self) -> int:
        """As a shell reports it."""
        return KILLED_BY_SIGNAL - self.status if self.status < 0 else self.status

    def diagnose(self) -> Report:
        log = self.transcript.finish()
        log.streams = "together" if self.relay.is_shared else "apart"

        from firstfault.api.running.reporting import report_with_records

        report = report_with_records(log, self.records, self.source, self.exit_code, self.command)
        if self.status and report.cause is None:
            report.notes.insert(0, f"The command exited with status {self.exit_code}.")
        return report

    def is_worth_showing(self, report: Report) -> bool:
        """Whether the job failed or has a warning. To be stopped by Ctrl-C or by a closed pipe is not to fail."""
        cause = report.cause
        has_crashed = bool(cause and cause.crash_state and cause.crash_state.frames)  # as after Ctrl-C in a debugger
        was_stopped = self.relay.has_lost_reader or (self.was_interrupted and not has_crashed)
        return bool(report.warnings) or (not was_stopped and (self.status != 0 or cause is not None))


def run_job(command: Sequence[str], checks: Checks, say: Callable[[str], None]) -> EndedJob:
    """Returns once the job has ended. `say` gets each finding meanwhile. Raises InputError if it cannot start."""
    source = Path.cwd()
    transcript = Transcript(source)
    relay = Relay(transcript.add)
    sys.setswitchinterval(SWITCH_SECONDS)
    with _channel() as channel:
        environment = {**probe_environment(), CHANNEL_VARIABLE: channel} if channel else dict(os.environ)
        environment |= checks.environment
        live = LiveFindings(Channel(channel or os.devnull), source, say)
        process = start(command, relay.environment | environment, relay.stdout, relay.stderr)
        with forwarding_signals(process, command) as arrivals, _terminal_signals(relay):
            relay.start()
            transcript.start()
            live.start()
            status = process.wait()
        with contextlib.suppress(KeyboardInterrupt):  # The reader of the output may have stopped reading.
            relay.finish()
            live.finish()
        records = list(Channel(channel or os.devnull).read_new())
    was_interrupted = time.monotonic() - arrivals.get(signal.SIGINT, -float("inf")) < INTERRUPT_SECONDS
    return EndedJob(command_line(command), source, status, was_interrupted, relay, transcript, records)


def command_line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def end_like(job: EndedJob) -> None:
    """Dies of the signal that killed the job, if one did. A shell's loop stops at that, and not at an exit status."""
    if job.status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-job.status, signal.SIG_DFL)
        signal.raise_signal(-job.status)


@contextlib.contextmanager
def _channel() -> Iterator[str | None]:
    """The path of the file for the job's records, which only this user can read. Without room for it, none."""
    try:
        descriptor, name = tempfile.mkstemp(prefix="firstfault-", suffix=".jsonl")
    except OSError:
        yield None
        return
    os.close(descriptor)
    try:
        yield name
    finally:
        with contextlib.suppress(OSError):
            os.unlink(name)


@contextlib.contextmanager
def _terminal_signals(relay: Relay) -> Iterator[None]:
    """Outlives Ctrl-\\, and follows the window's size.

    Within `forwarding_signals`, the job is told of a new size once more, by when its terminal has it.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform != "win32":
            undo.callback(signal.signal, signal.SIGQUIT, signal.signal(signal.SIGQUIT, lambda *_: None))
            undo.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, lambda *_: relay.copy_size()))
        yield
