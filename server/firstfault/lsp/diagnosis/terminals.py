"""Watches what commands print. A failed PyTorch command notifies, and so does what spoils one meanwhile."""

import asyncio
import time
from collections import deque

from firstfault.api.follow.watch import Watch
from firstfault.api.history.reruns import Rerun
from firstfault.api.history.store import Record
from firstfault.api.reports import report_on_text
from firstfault.api.terminal.output import (
    error_start,
    is_blank,
    shows_ctrl_c,
    shows_error,
    shows_finding,
    shows_interruption,
)
from firstfault.api.terminal.run_reports import report_of_run
from firstfault.lsp.background import in_thread
from firstfault.lsp.checking import Checker
from firstfault.lsp.diagnosis.command import TERMINAL, Command
from firstfault.lsp.diagnosis.diagnoser import Diagnoser, as_diagnosis, as_part_of
from firstfault.lsp.diagnosis.jobs import Jobs
from firstfault.lsp.diagnosis.messages import CommandOutput, Diagnosis, Input, InTerminal, Span
from firstfault.lsp.diagnosis.reruns import Reruns
from firstfault.lsp.diagnosis.stalls import STALL_SECONDS, Stalls
from firstfault_engine.model.report import Cause, Report

_COMMANDS_KEPT = 8  # that have ended, for Diagnose Last Failed Command and for links
_CHECK_SECONDS = 1.0
_CHECK_SHARE = 0.05  # of one core, at most, goes on checking a running command
_SILENT_SECONDS = 86_400  # after which a job in the background is taken to have ended
_NOT_THE_JOBS_FAULT = (126, 127, 130, 148)  # never started; stopped with Ctrl-C or Ctrl-Z
_OVERLAP = 200  # a batch may start in the middle of a line
_ENDING_CHARACTERS = 20_000


class Terminals:
    def __init__(self, checker: Checker, diagnoser: Diagnoser, jobs: Jobs, reruns: Reruns) -> None:
        self._checker = checker
        self._diagnoser = diagnoser
        self._jobs = jobs
        self._reruns = reruns
        self._stalls = Stalls(diagnoser)
        self._running: dict[int | None, Command] = {}  # by terminal
        self._in_background: set[Command] = set()
        self._ended: deque[Command] = deque(maxlen=_COMMANDS_KEPT)

    async def read(self, params: CommandOutput) -> None:
        """Takes a batch of output. The client sends the next only after this answer, which bounds memory."""
        command = self._running.get(params.terminal)
        # VS Code may correct the line that it gave as the command started.
        is_corrected = command and command.params.command_line != params.command_line and not command.lines
        if command is None or command.params.id != params.id or is_corrected:
            command = await self._start(params)
        async with command.lock:
            count = await in_thread(command.read, params)
        await self._look_at(command, count)
        if params.ended:
            await self._end(command)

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
            return await self._diagnoser.diagnose(Input(text=params.line, name=TERMINAL, at_once=True))
        return None

    async def link(self, params: InTerminal) -> Span | None:
        line = (params.line or "").rstrip()
        if (start := error_start(line)) is None:
            return None
        return Span(start=_utf16_length(line[:start]), length=_utf16_length(line[start:]))

    async def _start(self, params: CommandOutput) -> Command:
        command = self._running[params.terminal] = Command(params)
        # What is written to a file from now on is this command's.
        patterns = {file.target.pattern for file in command.files}
        self._in_background = {
            other for other in self._in_background if patterns.isdisjoint(each.target.pattern for each in other.files)
        }
        if command.line.runs_a_job or command.line.shows_a_live_log:
            session = self._checker.session
            setup = session.setup(command.folder)
            command.watch = await in_thread(
                lambda: Watch(
                    session.catalogue(), stall_after=STALL_SECONDS, setup=setup, is_live=command.line.starts_ranks
                )
            )
        if command.line.starts_ranks:
            stall = self._stalls.watch(command, lambda: command in self._running.values())
            command.awaiting_stall = asyncio.create_task(stall)
        if command.files:
            command.following = asyncio.create_task(self._follow_files(command))
        return command

    async def _look_at(self, command: Command, count: int) -> None:
        """Looks at the last `count` characters of the output, which are new."""
        line, news = command.line, command.transcript.tail(count + _OVERLAP)
        if line.runs_a_job or line.submits_a_job:
            self._jobs.notice(news, is_from_sbatch=line.submits_a_job)
        if line.runs_a_job and shows_finding(news):
            await self._tell_findings(command)
        if command.watch and not (command.params.ended or command.has_notified or command.checking):
            command.checking = asyncio.create_task(self._check(command))

    async def _follow_files(self, command: Command) -> None:
        last_output, pause = time.monotonic(), _CHECK_SECONDS
        while command in self._in_background or command in self._running.values():
            await asyncio.sleep(pause)
            started = time.monotonic()
            async with command.lock:
                count = await in_thread(command.read_files) if command.watch else 0
            if count:
                last_output = started
                await self._look_at(command, count)
            if command in self._in_background:
                is_over = started - last_output > _SILENT_SECONDS or any(file.is_replaced for file in command.files)
                if is_over or await self._has_ended_in_background(command):
                    self._in_background.discard(command)
            pause = max(_CHECK_SECONDS, min(30.0, (time.monotonic() - started) / _CHECK_SHARE))

    async def _has_ended_in_background(self, command: Command) -> bool:
        """Whether the job's output shows its end, which has then been reported. No exit status tells of it."""
        async with command.lock:
            if (watch := command.watch) is None:
                return True
            seen = await in_thread(lambda: watch.check_ended() or watch.check())
            is_spoiled = seen and seen.cause and _is_finding(seen.cause) and seen.state != "finished"
            if seen is None or seen.state == "stalled" or is_spoiled:
                return False
            command.watch = None
            report = await in_thread(watch.finish, None, command.params.command_line, command.shows_errors)
            await self._conclude(command, report, has_ended=True)
            return True

    async def _tell_findings(self, command: Command) -> None:
        async with command.lock:
            if command.watch:
                report = await in_thread(command.watch.finish, None, command.params.command_line, command.shows_errors)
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
                    report = await in_thread(watch.finish, None, command.params.command_line, command.shows_errors)
                record = await self._keep(command, report)
                command.has_notified = True
                self._diagnoser.announce(record, "went wrong while running")
            elif report and report.cause and _is_finding(report.cause):
                self._announce_findings(command, await self._keep(command, report))
            read_so_far = command.params, command.lines
        await asyncio.sleep(spent / _CHECK_SHARE)
        has_more = command.params is not read_so_far[0] or command.lines > read_so_far[1]
        is_unchecked = command.watch and not command.has_notified and has_more
        command.checking = asyncio.create_task(self._check(command)) if is_unchecked else None

    async def _end(self, command: Command) -> None:
        invocation = command.invocation
        if self._running.get(command.params.terminal) is command:
            del self._running[command.params.terminal]
        if invocation.is_in_background and command.files:
            self._in_background.add(command)
            return
        async with command.lock:
            watch, command.watch = command.watch, None
            exit_code, ending = command.params.exit_code, command.transcript.tail(_ENDING_CHARACTERS)
            if exit_code in _NOT_THE_JOBS_FAULT or shows_interruption(ending):
                watch = None  # the user knows
            if exit_code or command.record or shows_error(ending):
                self._ended.append(command)
            if not (watch and command.line.runs_a_job):
                return
            if not shows_ctrl_c(command.last_words):
                await self._stalls.withdraw(command)  # its end says more
            line = command.params.command_line
            report = await in_thread(watch.finish, exit_code, line, command.shows_errors)
            has_ended = exit_code is not None and not (invocation.is_in_background or shows_ctrl_c(command.last_words))
            storage = self._diagnoser.history.storage
            if richer := await in_thread(report_of_run, storage, invocation, command.started, report, exit_code):
                report = richer
            elif exit_code == 0 and not invocation.has_own_status and report.verdict == "no-failure":
                unsure = await in_thread(watch.finish, None, line, command.shows_errors)
                report.progress, report.state = unsure.progress, unsure.state
            await self._conclude(command, report, has_ended)

    async def _conclude(self, command: Command, report: Report, has_ended: bool) -> None:
        """Keeps and announces the report on a command that is over, if it failed or answers an earlier failure."""
        command.report = report
        draft = command.new_record(Report(verdict=report.verdict))
        draft.mask()
        draft.report = report
        is_known = self._reruns.has_open_failure(draft)
        is_news = not command.has_notified and await in_thread(_deserves_notice, command, report, is_known)
        if command.record:
            is_kept = command.record.id in self._diagnoser.history
        else:
            is_kept = any(map(_is_finding, report.causes)) or (
                is_known and self._reruns.has_news(_rerun(command, draft, has_ended))
            )
        if is_news or is_kept:
            record = await self._keep(command, report, has_ended)
            self._announce_findings(command, record)
            if is_news:
                await self._diagnoser.announce_when_searched(
                    record, "failed" if command.params.exit_code else "went wrong"
                )
            if command not in self._ended:
                self._ended.append(command)

    async def _record_of(self, command: Command) -> Record:
        if command.record and command.record.id in self._diagnoser.history:
            return command.record
        if command.report:
            return await self._keep(command, command.report)
        transcript, exit_code, line = command.transcript, command.params.exit_code, command.params.command_line
        session = self._checker.session
        setup = session.setup(command.folder)
        report = await in_thread(
            lambda: report_on_text(
                transcript.text(), TERMINAL, session.catalogue(), exit_code, line, setup, command.shows_errors
            )
        )
        if transcript.first_line > 1:
            report.notes.append(f"Only the output from line {transcript.first_line:,} on was still at hand.")
        report = as_part_of(command.source, transcript.first_line, report)
        if command.params.ended:
            return await self._keep(command, report)
        # A look at a running command must not use up its notification.
        return await self._diagnoser.keep(command.new_record(report), transcript, line)

    async def _keep(self, command: Command, report: Report, has_ended: bool = False) -> Record:
        notes = [f"The job's output was read from {file.path}." for file in command.files if file.path]
        if command.dropped:
            notes.append(f"{command.dropped:,} characters of output came too fast to be read.")
        report.notes = list(dict.fromkeys([*report.notes, *notes]))
        record = command.record.model_copy(update={"report": report}) if command.record else command.new_record(report)
        command.record = await self._diagnoser.keep(record, command.transcript, command.params.command_line)
        self._reruns.settle(_rerun(command, command.record, has_ended))
        return command.record


def _rerun(command: Command, record: Record, has_ended: bool) -> Rerun:
    return Rerun(record, command.started, has_ended, command.lines if command.shows_errors else 0)


def _is_finding(cause: Cause) -> bool:
    return cause.category == "training"


def _deserves_notice(command: Command, report: Report, is_known: bool) -> bool:
    """Whether it failed. Findings have notifications of their own. A job that `is_known` has failed before."""
    if report.cause and _is_finding(report.cause) and not command.params.exit_code:
        return False
    # `python train.py | tee log` exits 0 whatever happens, and so does a run whose loss is NaN.
    if report.verdict == "no-failure" or not (command.params.exit_code or report.cause):
        return False
    is_numeric = report.cause is not None and report.cause.category == "numerics"
    return is_known or is_numeric or command.line.used_torch(command.transcript.text(), command.params.cwd)


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
