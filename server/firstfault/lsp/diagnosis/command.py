"""One command of a terminal, with what it has printed there or to the files that its line names."""

import asyncio
import os
import time
from pathlib import Path

from firstfault.api.follow.watch import Watch
from firstfault.api.history.store import Record
from firstfault.api.terminal.command_lines import CommandLine
from firstfault.api.terminal.invocations import Invocation, invocation_of
from firstfault.api.terminal.output_files import OutputFile
from firstfault.api.terminal.redirections import redirections_of
from firstfault.api.terminal.transcript import Transcript
from firstfault.lsp.diagnosis.diagnoser import new_record
from firstfault.lsp.diagnosis.messages import CommandOutput
from firstfault.render.words import shorten
from firstfault_engine.model.report import Report

TERMINAL = "terminal"
_MIXED = "output"
_LAST_WORDS = 1_000  # characters


class Command:
    def __init__(self, params: CommandOutput) -> None:
        self.params = params
        self.started = time.time()
        self.watch: Watch | None = None  # None for an ordinary command, and after the end
        self.transcript = Transcript()
        self.lines = 0
        self.last_words = ""  # of the terminal itself
        self.dropped = 0
        self.report: Report | None = None  # on all of its output, kept in the history or not
        self.record: Record | None = None
        self.stall: Record | None = None  # on its silence, until it goes on
        self.has_notified = False  # of its failure; a finding does not use that up
        self.told: set[tuple[str, str]] = set()  # the findings, each by its id and place
        self.checking: asyncio.Task[None] | None = None
        self.following: asyncio.Task[None] | None = None  # its files
        self.awaiting_stall: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # one thread at a time uses the watch and the transcript
        self.redirections = redirections_of(self.invocation)
        self.files = [OutputFile(target) for target in self.redirections.files if params.cwd and self.line.runs_a_job]
        self.source = self._source()  # what evidence calls its output
        self._was_seen_starting = not params.ended

    @property
    def line(self) -> CommandLine:
        return CommandLine(self.params.command_line)

    @property
    def invocation(self) -> Invocation:
        return invocation_of(self.params.command_line, self.params.cwd or Path())

    @property
    def folder(self) -> Path | None:
        """Where the job runs."""
        return self.params.cwd and self.invocation.folder

    @property
    def name(self) -> str:
        """The command line, masked before it is shortened, which could cut a secret beyond recognition."""
        return shorten(self.line.masked, 200) or "The task"

    @property
    def has_failed(self) -> bool:
        if self.record and (self.has_notified or self.params.ended):
            return self.record.is_bad
        return self.params.exit_code not in (None, 0)

    @property
    def shows_errors(self) -> bool:
        """Whether its standard error was read."""
        errors = self.redirections.errors
        return errors == "terminal" or any(
            file.target == errors and (file.path or file.target.is_copy) for file in self.files
        )

    def new_record(self, report: Report) -> Record:
        record = new_record(self.name, report, self.params.cwd)
        record.command = self.params.command_line if self.line.runs_a_job else ""
        return record

    def read(self, params: CommandOutput) -> int:
        """Takes the terminal's next output, and at the end the rest of the files. Returns how many characters."""
        self.params = params.model_copy(update={"text": ""})
        self.dropped += params.dropped
        self.last_words = (self.last_words + params.text)[-_LAST_WORDS:]
        is_last = params.ended and not self.invocation.is_in_background
        count = self.read_files(is_last, is_lost=not self.lines and "\n" not in params.text) if is_last else 0
        # Behind `| tee log | grep loss`, the terminal repeats some of the file.
        is_repeated = self.redirections.is_one_file and self.invocation.pipeline[1:] and self.files
        return count + (0 if is_repeated else self._add(params.text))

    def read_files(self, is_last: bool = False, is_lost: bool = False) -> int:
        """Returns how many characters were new. The file of a `tee` is read only if the terminal's copy `is_lost`."""
        may_be_missed = is_last and (bool(self.params.exit_code) or not self._was_seen_starting)
        files = [file for file in self.files if is_lost or not file.target.is_copy]
        return sum(self._add(text) for file in files for text in file.read(is_last, may_be_missed))

    def _add(self, text: str) -> int:
        self.transcript.add(text)
        self.lines += text.count("\n")
        if self.watch and text:
            self.watch.feed(self.source, text.encode())
        return len(text)

    def _source(self) -> str:
        """A file's name only where the lines count as they do in that file."""
        targets = [file.target for file in self.files if not file.target.is_copy]
        if not targets:
            return TERMINAL
        name = os.path.basename(targets[0].pattern)
        is_whole = self.redirections.is_one_file and not targets[0].is_appended and not {"*", "["} & set(name)
        return name if is_whole else _MIXED
