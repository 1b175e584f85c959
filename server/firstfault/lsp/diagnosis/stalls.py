"""Tells when a job of several ranks falls silent in a terminal, and takes that back if it goes on."""

import asyncio
from collections.abc import Callable

from firstfault.lsp.background import in_thread
from firstfault.lsp.diagnosis.command import Command
from firstfault.lsp.diagnosis.diagnoser import Diagnoser, new_record
from firstfault.lsp.diagnosis.messages import Forget

STALL_SECONDS = 120.0  # longer than for a log that is followed, since nobody asked
_LOOKS = 24  # in that time


async def await_stall(command: Command, diagnoser: Diagnoser, is_running: Callable[[], bool]) -> None:
    """Notifies at most once for a command, since each of its evaluations may be as silent as a hang."""
    steps = 0
    while is_running() and not command.has_notified:
        async with command.lock:
            if (watch := command.watch) is None:
                return
            if command.stall and watch.steps > steps:
                await withdraw_stall(command, diagnoser)
                return
            if not command.stall and (report := await in_thread(watch.check_stalled)):
                steps, line = watch.steps, command.params.command_line
                record = new_record(command.name, report, command.params.cwd)
                record.command = line
                command.stall = await diagnoser.keep(record, command.transcript, line)
                diagnoser.announce(command.stall, "has fallen silent, and may hang")
        await asyncio.sleep(STALL_SECONDS / _LOOKS)


async def withdraw_stall(command: Command, diagnoser: Diagnoser) -> None:
    stall, command.stall = command.stall, None
    if stall and stall.id in diagnoser.history:
        await diagnoser.forget(Forget(id=stall.id))
