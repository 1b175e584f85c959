"""Remembers the jobs that `sbatch` submitted, across restarts, and reports those that fail."""

import asyncio
import contextlib
import time
from pathlib import Path

from firstfault.api.slurm import job_status
from firstfault.api.terminal.output import submitted_jobs
from firstfault.lsp.background import in_thread
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.diagnoser import Diagnoser
from firstfault.lsp.diagnosis.messages import Input
from firstfault_engine.errors import Cancelled, InputError

_FIRST_POLL_SECONDS = 2.0
_SLOWEST_POLL_SECONDS = 120.0  # the controller is shared by a whole cluster
_BETWEEN_JOBS_SECONDS = 0.5  # a sweep submits hundreds
_GIVE_UP_SECONDS = 30 * 86_400


class Jobs:
    """The jobs that are awaited. Each is stored as an empty file, named by its id."""

    def __init__(self, client: Client, diagnoser: Diagnoser) -> None:
        self._client = client
        self._diagnoser = diagnoser
        self._folder: Path | None = None
        self._awaited: dict[str, float] = {}  # since when
        self._seen: set[str] = set()
        self._polling: asyncio.Task[None] | None = None
        self._has_news = asyncio.Event()

    def resume(self, folder: Path) -> None:
        self._folder = folder
        for file in folder.glob("[0-9]*"):
            with contextlib.suppress(OSError):
                self._await(file.name, file.stat().st_mtime)

    def notice(self, output: str, is_from_sbatch: bool) -> None:
        for job_id in submitted_jobs(output, is_from_sbatch):
            if job_id not in self._seen:
                self._await(job_id, time.time())
                if self._folder:
                    with contextlib.suppress(OSError):  # it is then awaited until the server stops
                        self._folder.mkdir(parents=True, exist_ok=True)
                        (self._folder / job_id).touch()

    def _await(self, job_id: str, since: float) -> None:
        self._seen.add(job_id)
        self._awaited[job_id] = since
        self._has_news.set()
        if self._client.trusted and (self._polling is None or self._polling.done()):
            self._polling = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        """Asks after the jobs: often at first, since many fail within seconds, and then ever more seldom."""
        pause = _FIRST_POLL_SECONDS
        while self._awaited:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), pause)
            pause = _FIRST_POLL_SECONDS if self._has_news.is_set() else min(1.5 * pause, _SLOWEST_POLL_SECONDS)
            self._has_news.clear()
            for job_id, since in list(self._awaited.items()):
                await asyncio.sleep(_BETWEEN_JOBS_SECONDS)
                if await self._settle(job_id) or time.time() - since > _GIVE_UP_SECONDS:
                    del self._awaited[job_id]
                    if self._folder:
                        with contextlib.suppress(OSError):
                            (self._folder / job_id).unlink()

    async def _settle(self, job_id: str) -> bool:
        """Whether the job has ended. If it failed, that has then been reported."""
        status = await in_thread(job_status, job_id)
        if status == "failed":
            try:
                diagnosis = await self._diagnoser.diagnose(Input(job=job_id, at_once=True))
                self._diagnoser.announce(self._diagnoser.history.get(diagnosis.id), "failed")
            except InputError as error:
                self._client.notice(f"Slurm job {job_id} failed: {error}", is_bad=True)
            except Cancelled:
                pass
        return status in ("failed", "completed", "cancelled")
