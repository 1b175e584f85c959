"""Watches what commands print. A failed PyTorch command notifies, and so does what spoils one meanwhile."""

import asyncio
import time
from collections import deque

from firstfault.api.follow.watch import Watch
from firstfault.api.history.store import Record
from firstfault.api.terminal.command_lines import CommandLine
from firstfault.api.terminal.output import error_start, is_blank, shows_error, shows_finding, shows_interruption
from firstfault.api.terminal.transcript import Transcript
from firstfault.lsp.background import in_thread
from firstfault.lsp.checking import Checker
from firstfault.lsp.diagnosis.diagnoser import Diagnoser, as_diagnosis, as_part_of, new_record
from firstfault.lsp.diagnosis.jobs import Jobs
from firstfault.lsp.diagnosis.messages import CommandOutput, Diagnosis, Input, InTerminal, Span
from firstfault.render.words import shorten
from firstfault_engine.model.report import Cause, Report

SOURCE = "terminal"
_COMMANDS_KEPT = 8  # that have ended, for Diagnose Last Failed Command and for links
_CHECK_SECONDS = 1.0
_CHECK_SHARE = 0.05  # of one core, at most, goes on checking a running command
_NOT_THE_JOBS_FAULT = (126, 127, 130, 148)  # never started; stopped with Ctrl-C or Ctrl-Z
_OVERLAP = 200  # a batch may start in the middle of a line
_ENDING_CHARACTERS = 20_000


class Command:
    def __init__(self, params: CommandOutput, watch: Watch | None) -> None:
        self.params = params
        self.watch = watch  # None for an ordinary command, and after the end
        self.transcript = Transcript()
        self.dropped = 0
        self.record: Record | None = None
        self.has_notified = False  # of its failure; a finding does not use that up
        self.told: set[tuple[str, str]] = set()  # the findings, each by its id and place
        self.checking: asyncio.Task[None] | None = None
        self.lock = asyncio.Lock()  # one thread at a time uses the watch and the transcript

    @property
    def name(self) -> str:
        """The command line, masked before it is shortened, which could cut a secret beyond recognition."""
        return shorten(CommandLine(self.params.command_line).masked, 200) or "The task"

    @property
    def has_failed(self) -> bool:
        if self.record and (self.has_notified or self.params.ended):
            return self.record.report.verdict != "no-failure" or bool(self.record.report.warnings)
        return self.params.exit_code not in (None, 0)

    def read(self, params: CommandOutput) -> None:
        self.params = params.model_copy(update={"text": ""})
        self.dropped += params.dropped
        self.transcript.add(params.text)
        if self.watch and params.text:
            self.watch.feed(SOURCE, params.text.encode())


class Terminals:
    def __init__(self, checker: Checker, diagnoser: Diagnoser, jobs: Jobs) -> None:
        self._checker = checker
        self._diagnoser = diagnoser
        self._jobs = jobs
        self._running: dict[int | None, Command] = {}  # by terminal
        self._ended: deque[Command] = deque(maxlen=_COMMANDS_KEPT)

    async def read(self, params: CommandOutput) -> None:
        """Takes a batch of output. The client sends the next only after this answer, which bounds memory."""
        line = CommandLine(params.command_line)
        command = self._running.get(params.terminal)
        if command is None or command.params.id != params.id:
            command = self._running[params.terminal] = Command(params, None)
            if line.runs_a_job or line.shows_a_live_log:
                session = self._checker.session
                command.watch = await in_thread(lambda: Watch(session.catalogue(), setup=session.setup()))
        async with command.lock:
            await in_thread(command.read, params)
        if line.runs_a_job or line.submits_a_job:
            self._jobs.notice(command.transcript.tail(len(params.text) + _OVERLAP), is_from_sbatch=line.submits_a_job)
        if line.runs_a_job and shows_finding(command.transcript.tail(len(params.text) + _OVERLAP)):
            await self._tell_findings(command)
        if params.ended:
            await self._end(command, line)
        elif command.watch and not command.has_notified and not command.checking:
            command.checking = asyncio.create_task(self._check(command))

    async def close(self, params: InTerminal) -> None:
        self._running.pop(params.terminal, None)

    async def diagnose(self, params: InTerminal) -> Diagnosis | None:
        """Diagnoses the command that printed `line`, or else the last that failed; in the given terminal if any."""
        commands = [*self._running.values(), *reversed(self._ended)]
        commands.sort(key=lambda command: command.params.terminal != params.terminal)
        for command in commands:
            async with command.lock:
                if (
                    command.has_failed
                    if params.line is None
                    else await in_thread(command.transcript.holds, params.line)
                ):
                    # VS Code loses the output of a command that ends at once. The client has other means.
                    is_empty = is_blank(command.transcript.tail(_ENDING_CHARACTERS))
                    return None if is_empty else as_diagnosis(await self._record_of(command))
        if params.line is not None:
            return await self._diagnoser.diagnose(Input(text=params.line, name=SOURCE, at_once=True))
        return None

    async def link(self, params: InTerminal) -> Span | None:
        line = (params.line or "").rstrip()
        if (start := error_start(line)) is None:
            return None
        return Span(start=_utf16_length(line[:start]), length=_utf16_length(line[start:]))

    async def _tell_findings(self, command: Command) -> None:
        async with command.lock:
            if command.watch:
                report = await in_thread(command.watch.finish, None, command.params.command_line)
                if command.record or any(map(_is_finding, report.causes)):
                    self._announce_findings(command, await self._keep(command, report))

    def _announce_findings(self, command: Command, record: Record) -> None:
        for cause in filter(_is_finding, record.report.causes):
            place = cause.origin or cause.location
            key = (cause.id, f"{place.path}:{place.line}" if place else "")
            if key not in command.told:
                command.told.add(key)
                self._diagnoser.announce_finding(record, cause)

    async def _check(self, command: Command) -> None:
        await asyncio.sleep(_CHECK_SECONDS)
        started = time.monotonic()
        async with command.lock:
            watch = command.watch
            report = await in_thread(watch.check) if watch else None
            spent = time.monotonic() - started
            # Other failures end the command soon, and are then reported with all that the ranks had to say.
            if watch and report and report.cause and report.cause.category == "numerics" and not report.cause.traceback:
                if report.state != "stalled":
                    report = await in_thread(watch.finish, None, command.params.command_line)
                record = await self._keep(command, report)
                command.has_notified = True
                self._diagnoser.announce(record, f"{shorten(record.subject, 60)} went wrong while running")
            elif report and report.cause and _is_finding(report.cause):
                self._announce_findings(command, await self._keep(command, report))
            read_so_far = command.params
        await asyncio.sleep(spent / _CHECK_SHARE)
        is_unchecked = command.watch and not command.has_notified and command.params is not read_so_far
        command.checking = asyncio.create_task(self._check(command)) if is_unchecked else None

    async def _end(self, command: Command, line: CommandLine) -> None:
        if self._running.get(command.params.terminal) is command:
            del self._running[command.params.terminal]
        async with command.lock:
            watch, command.watch = command.watch, None
            exit_code, ending = command.params.exit_code, command.transcript.tail(_ENDING_CHARACTERS)
            if exit_code in _NOT_THE_JOBS_FAULT or shows_interruption(ending):
                watch = None  # the user knows
            if exit_code or command.record or shows_error(ending):
                self._ended.append(command)
            if not (watch and line.runs_a_job):
                return
            report = await in_thread(watch.finish, exit_code, command.params.command_line)
            is_news = not command.has_notified and await in_thread(_deserves_notice, command, line, report)
            has_findings = any(map(_is_finding, report.causes))
            if is_news or (command.record.id in self._diagnoser.history if command.record else has_findings):
                record = await self._keep(command, report)
                self._announce_findings(command, record)
                if is_news:
                    lead = f"{shorten(record.subject, 60)} {'failed' if exit_code else 'went wrong'}"
                    self._diagnoser.announce(record, lead)
                if command not in self._ended:
                    self._ended.append(command)

    async def _record_of(self, command: Command) -> Record:
        if command.record and command.record.id in self._diagnoser.history:
            return command.record
        transcript, exit_code, line = command.transcript, command.params.exit_code, command.params.command_line
        report = await in_thread(lambda: self._diagnoser.diagnose_text(transcript.text(), SOURCE, exit_code, line))
        if transcript.first_line > 1:
            report.notes.append(f"Only the output from line {transcript.first_line:,} on was still at hand.")
        report = as_part_of(SOURCE, transcript.first_line, report)
        if command.params.ended:
            return await self._keep(command, report)
        # A look at a running command must not use up its notification.
        return await self._diagnoser.keep(new_record(command.name, report, command.params.cwd), transcript, line)

    async def _keep(self, command: Command, report: Report) -> Record:
        if command.dropped:
            report.notes.append(f"{command.dropped:,} characters of output came too fast to be read.")
        record = new_record(command.name, report, command.params.cwd)
        if command.record:
            record = command.record.model_copy(update={"report": report})
        command.record = await self._diagnoser.keep(record, command.transcript, command.params.command_line)
        return command.record


def _is_finding(cause: Cause) -> bool:
    return cause.category == "training"


def _deserves_notice(command: Command, line: CommandLine, report: Report) -> bool:
    """Whether it failed. Findings have notifications of their own."""
    if report.cause and _is_finding(report.cause) and not command.params.exit_code:
        return False
    # `python train.py | tee log` exits 0 whatever happens, and so does a run whose loss is NaN.
    if report.verdict == "no-failure" or not (command.params.exit_code or report.cause):
        return False
    is_numeric = report.cause is not None and report.cause.category == "numerics"
    return is_numeric or line.used_torch(command.transcript.text(), command.params.cwd)


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
