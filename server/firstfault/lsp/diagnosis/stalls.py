"""Tells when a job of several ranks hangs or falls silent in a terminal, and takes that back if it goes on."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from firstfault.api.follow.stall import duration
from firstfault.api.follow.stall_timeout import LONGEST_GAPS, SLOW_PHASE_FACTOR
from firstfault.api.follow.watch import Watch
from firstfault.api.terminal.processes import Activity, RankProcesses, Ranks
from firstfault.lsp.background import in_thread
from firstfault.lsp.diagnosis.command import Command
from firstfault.lsp.diagnosis.diagnoser import Diagnoser
from firstfault.lsp.diagnosis.messages import Forget
from firstfault_engine.model.report import RankGroup

STALL_SECONDS = 120.0  # longer than for a log that is followed, since nobody asked
_LOOKS = 24  # in that time
_SEEN = {
    "blocked": "and all its ranks are waiting",
    "working": "but it is still computing",
    "unknown": "which may be a long step or a hang",
}


class Stalls:
    def __init__(self, diagnoser: Diagnoser) -> None:
        self._diagnoser = diagnoser
        self._survived: dict[tuple[Path, str], dict[Activity, float]] = {}  # each job's longest silences before a step

    async def watch(self, command: Command, is_running: Callable[[], bool]) -> None:
        pause, steps = STALL_SECONDS / _LOOKS, 0
        processes = RankProcesses(command.params.shell_pid, _LOOKS)
        survived = self._survived.setdefault(command.invocation.job, {})
        silences: dict[Activity, float] = {}  # since the last step
        while is_running() and not command.has_notified:
            async with command.lock:
                if (watch := command.watch) is None:
                    return
                if watch.steps > steps:
                    survived |= {kind: max(each, survived.get(kind, 0)) for kind, each in silences.items()}
                    steps, silences = watch.steps, {}
                    await self.withdraw(command)
                if (silence := watch.silence) > pause:
                    ranks = await in_thread(processes.look, silence)
                    silences[ranks.activity] = max(silence, silences.get(ranks.activity, 0))
                    least = STALL_SECONDS * (SLOW_PHASE_FACTOR if ranks.activity == "working" else 1)
                    if not command.stall and silence >= max(least, LONGEST_GAPS * survived.get(ranks.activity, 0)):
                        await self._tell(command, watch, ranks)
            await asyncio.sleep(pause)

    async def withdraw(self, command: Command) -> None:
        stall, command.stall = command.stall, None
        if stall and stall.id in self._diagnoser.history:
            await self._diagnoser.forget(Forget(id=stall.id))

    async def _tell(self, command: Command, watch: Watch, ranks: Ranks) -> None:
        """Ranks that are all blocked hang, whatever the log says. Otherwise its pace and its last lines decide."""
        line, is_blocked, silence = command.params.command_line, ranks.activity == "blocked", watch.silence
        if (report := await in_thread(watch.stalled if is_blocked else watch.check_stalled, line)) is None:
            return
        if is_blocked and not report.timeline:
            title = "Waiting, with no use of the CPU or of files."
            report.timeline = [RankGroup(ranks=ranks.numbers, role="silent", title=title)]
        command.stall = await self._diagnoser.keep(command.new_record(report), command.transcript, line)
        seen = _SEEN[ranks.activity]
        if ranks.alone_at_work is not None:  # a busy loop and a long evaluation look the same from outside
            seen = f"and only rank {ranks.alone_at_work} is still computing, while the others wait"
        ending = f"has printed nothing for {duration(silence)}, {seen}"
        await self._diagnoser.announce_when_searched(command.stall, ending, is_bad=is_blocked or bool(report.cause))
