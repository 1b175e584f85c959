"""Turns whatever the editor hands over into a report, and keeps it."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from firstfault.api.follow.loop import follow
from firstfault.api.history.cells import place_in_notebook
from firstfault.api.history.store import MASKING, History, Record
from firstfault.api.reports import report_on_files, report_on_text
from firstfault.api.slurm import report_on_job
from firstfault.api.terminal.transcript import Transcript
from firstfault.lsp.background import Work, in_thread
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.messages import Diagnosis, Forget, Input, Message, Sample
from firstfault.lsp.diagnosis.suspect_search import SuspectSearches
from firstfault.lsp.documents import path_of
from firstfault.render import words
from firstfault.render.brief.report import report_brief
from firstfault.samples import SAMPLES
from firstfault_engine.errors import InputError
from firstfault_engine.model.lines import file_name
from firstfault_engine.model.report import Cause, Evidence, Report

_SAMPLE_FILES = ("failed_run.log", "model.py", "train.py")
_SEARCH_SECONDS = 2.0  # that a notification waits for the search of the workspace
_WARM_UP_SECONDS = 2.0  # after the first warnings are out


class Diagnoser:
    def __init__(self, client: Client, checker: Checker) -> None:
        self.history = History()
        self.searches = SuspectSearches(client, checker, self.history)
        self._client = client
        self._checker = checker

    async def diagnose(self, params: Input) -> Diagnosis:
        transcript, paths = None, []
        if params.text is not None:
            subject, identity = params.subject or params.name, [params.text]
            report, transcript = await self._client.with_progress("Diagnosing", lambda _: self._read_text(params))
        elif params.job is not None:
            subject, identity = f"Slurm job {params.job}", []
            report = await self._read_job(params.job)
        else:
            paths = self._paths(params)
            subject, identity = _describe(paths), [_stamp(path) for path in paths]
            report = await self._client.with_progress(f"Diagnosing {subject}", lambda work: self._read(paths, work))
        # The same input gets the same id, so that looking twice does not count as failing twice.
        record_id = hashlib.sha256(repr([subject, identity]).encode()).hexdigest()[:16]
        record = Record(id=record_id, time=time.time(), subject=subject, report=report, source=params.source)
        record.log = paths[0] if paths else None
        await self.keep(record, transcript)
        if not params.at_once:
            await self.searches.finish(record.id)
        return as_diagnosis(record)

    async def follow(self, params: Input) -> Diagnosis:
        """Answers, and notifies, when the growing logs show a failure, a stall or a clean finish."""
        paths, session = self._paths(params), self._checker.session
        subject = _describe(paths)
        report = await self._client.with_progress(
            f"Following {subject}",
            lambda work: follow(paths, session.catalogue(), work.stop.is_set, setup=session.setup(paths[0])),
        )
        record = await self.keep(new_record(subject, report).model_copy(update={"log": paths[0]}))
        self.announce(record)
        return as_diagnosis(record)

    async def _read_job(self, job_id: str) -> Report:
        if not self._client.trusted:
            raise InputError("firstfault runs no Slurm commands in an untrusted workspace.")
        session = self._checker.session
        return await self._client.with_progress(
            f"Diagnosing Slurm job {job_id}",
            lambda work: report_on_job(
                job_id, session.catalogue(), work.progress, session.folders, setup=session.setup()
            ),
        )

    async def keep(self, record: Record, transcript: Transcript | None = None, command: str = "") -> Record:
        """Puts the record in the history, with the text that its evidence points into, and starts its search."""
        record.awaits_search, record.masking = bool(record.report.causes) or record.report.state == "stalled", MASKING
        text = None
        if transcript:
            record.first_line, text = transcript.first_line, await in_thread(transcript.clean_text)
            text = await in_thread(record.masked_text, text, command)
        self.history.put(record, text)
        self.searches.stop(record.id)  # for the report that this one replaces
        self.searches.start(record)
        self._client.history_changed(record.id)
        return record

    async def announce_when_searched(self, record: Record, ending: str, is_bad: bool = True) -> None:
        """Waits a moment for the search of the workspace, so as to name the line that the report will."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.searches.finish(record.id), _SEARCH_SECONDS)
        self.announce(record, ending, is_bad)

    def announce(self, record: Record, ending: str = "", is_bad: bool = True) -> None:
        """Shows a notification of one line on the record. It leads with the cause, since its end may be cut off."""
        cause, subject = words.leading_cause(record.report), words.shorten(record.subject, 60)
        facts = [*_file_and_line(cause), *words.who_and_when(cause)] if cause else []
        if not cause:
            facts = [
                f"suspect: {Path(each.finding.path).name}:{each.finding.line}" for each in record.report.suspects[:1]
            ]
        elif cause.confidence != "confirmed" and not words.is_cause_unknown(record.report):
            facts.insert(0, cause.confidence)
        message = words.shorten(words.plain_headline(record.report), 160) + (f" ({', '.join(facts)})" if facts else "")
        message += f". {subject} {ending}." if ending else f", in {subject}."
        self._client.notice(words.printable(message + self._recurrence(record)), is_bad and record.is_bad, record.id)

    def announce_finding(self, record: Record, cause: Cause) -> None:
        """Shows a notification on one thing that spoils the record's run."""
        where = "".join(f" ({place})" for place in _file_and_line(cause))
        message = f"{cause.title.replace('`', '')}{where}, in {words.shorten(record.subject, 60)}."
        again = self._recurrence(record) if cause is words.leading_cause(record.report) else ""
        self._client.notice(words.printable(message + again), True, record.id)

    def _recurrence(self, record: Record) -> str:
        kind = record.as_rerun and record.as_rerun.kind
        if kind == "same":
            return " It is the same failure as before."
        if self.history.earlier_like(record):
            return " It has failed this way before."
        return " It is a new failure." if kind == "new" else ""

    async def forget(self, params: Forget) -> None:
        for record_id in [params.id] if params.id else [record.id for record in self.history.newest_first()]:
            self.searches.stop(record_id)
            self.history.delete(record_id)
        self._client.history_changed(params.id, is_deleted=True)

    async def open_storage(self, storage: Path) -> None:
        await in_thread(self.history.open, storage)
        asyncio.get_running_loop().call_later(_WARM_UP_SECONDS, in_thread, self._warm_up)

    async def sample(self, params: Message) -> Sample:
        """Returns an untouched copy of the sample project. A copy that the user has changed stays theirs."""
        originals = {name: (SAMPLES / name).read_bytes() for name in _SAMPLE_FILES}
        for number in itertools.count(1):
            folder = self.history.storage / "samples" / str(number)
            if not folder.exists():
                shutil.copytree(SAMPLES, folder, ignore=shutil.ignore_patterns("__pycache__"))
                (folder / "pyproject.toml").touch()  # makes it a project of its own
            with contextlib.suppress(OSError):
                if all((folder / name).read_bytes() == data for name, data in originals.items()):
                    break
        return Sample(log=folder / "failed_run.log", model=folder / "model.py", folder=folder)

    def _read(self, paths: Sequence[Path], work: Work) -> Report:
        session = self._checker.session
        return report_on_files(paths, session.catalogue(), work.progress, setup=session.setup(paths[0]))

    def _read_text(self, params: Input) -> tuple[Report, Transcript | None]:
        text = params.text or ""
        if not text.strip():
            raise InputError(f"There is nothing to diagnose: the {params.name} is empty.")
        session = self._checker.session
        setup = session.setup(params.origin.path if params.origin else params.notebook)
        report = report_on_text(text, params.name, session.catalogue(), setup=setup)
        if params.notebook:
            place_in_notebook(report, params.notebook, params.execution_counts)
        if params.origin:
            return as_part_of(str(params.origin.path), params.origin.line, report), None
        transcript = Transcript()
        transcript.add(text)
        return report, transcript

    def _paths(self, params: Input) -> list[Path]:
        if not params.paths:
            raise InputError("Give text, paths or a job to diagnose.")
        base = next(iter(self._checker.session.folders), Path.cwd())
        return [path_of(path) or base / os.path.expanduser(path) for path in params.paths]

    def _warm_up(self) -> None:
        """Loads the catalogue and compiles its patterns, so that the first real diagnosis is quick."""
        with contextlib.suppress(InputError):  # a project's broken entry is reported when it matters
            self._read([SAMPLES / "failed_run.log"], Work())


def new_record(subject: str, report: Report, cwd: Path | None = None) -> Record:
    return Record(id=uuid.uuid4().hex[:16], time=time.time(), subject=subject, report=report, cwd=cwd)


def as_diagnosis(record: Record) -> Diagnosis:
    return Diagnosis(id=record.id, report=record.report, markdown=report_brief(record.report))


def evidence_of(report: Report) -> list[Evidence]:
    of_ranks = [group.evidence for group in report.timeline if group.evidence]
    return [*(report.cause.evidence if report.cause else []), *of_ranks]


def as_part_of(source: str, first_line: int, report: Report) -> Report:
    """Points the evidence of a report on an excerpt into the whole text, and returns the report."""
    for evidence in {id(each): each for each in evidence_of(report)}.values():  # one may be listed twice
        evidence.source, evidence.line = source, evidence.line + first_line - 1
    for file in report.excerpt.files if report.excerpt else ():
        file.source = source
        for quoted in file.lines:
            quoted.line += first_line - 1
    return report


def _file_and_line(cause: Cause) -> list[str]:
    place = cause.origin or cause.location
    return [f"{file_name(place.path)}:{place.line}"] if place else []


def _describe(paths: Sequence[Path]) -> str:
    return paths[0].name + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")


def _stamp(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):  # the reader words the refusal
        return f"{path} {path.stat().st_mtime_ns}"
    return str(path)
