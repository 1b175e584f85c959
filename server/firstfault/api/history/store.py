"""Stores past diagnoses, one file each. One that is damaged, or from a newer version, is skipped and left alone."""

import logging
import os
import tempfile
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Literal

from pydantic import Field, PrivateAttr, ValidationError

from firstfault.api.history.applied_fixes import AppliedFix
from firstfault.api.terminal.invocations import Invocation, invocation_of, is_session, under_run
from firstfault_engine.errors import InputError
from firstfault_engine.model.base import Model
from firstfault_engine.model.report import Cause, Report
from firstfault_engine.privacy.masking import SECRET_PLACEHOLDER, mask_model
from firstfault_engine.privacy.secrets import MASK, Secrets
from firstfault_engine.privacy.texts import texts_of
from firstfault_engine.readers.profile.job_command import other_steps

MAX_RECORDS = 100
MASKING = 2  # raise it when more is masked, and stored records are masked again

logger = logging.getLogger(__name__)


OutcomeKind = Literal[
    "fixed",
    "same",
    "new",  # another failure
    "avoided",  # it passed with other arguments, which may only lead around the failure
    "unproven",  # it shows nothing about the failure
]


class Outcome(Model):
    """What one run of a job showed about the failure of an earlier one."""

    kind: OutcomeKind
    time: float  # of the other run
    note: str = ""
    failure: str = ""  # the earlier one's title, where the later run holds this


class Record(Model):
    """One stored diagnosis."""

    version: Literal[1] = 1
    id: str = Field(pattern=r"^[0-9a-f]+$")
    time: float
    subject: str  # what was diagnosed: a command, a file's name
    report: Report
    command: str | None = None  # the whole line, where it ran in a terminal
    cwd: Path | None = None  # where that was typed
    log: Path | None = None  # the first of the files that were diagnosed
    outcome: Outcome | None = None  # what later runs showed about its failure
    as_rerun: Outcome | None = None  # what it showed about the failure before it
    source: Path | None = None  # its code, where that is not the workspace
    first_line: int | None = None  # of the text that is kept beside the record, for input that was not a file
    fixes: list[AppliedFix] = Field(default=[])  # that were made from this report
    applied: list[str] = Field(default=[])  # likewise, where only their titles were stored
    awaits_search: bool = False  # of the workspace, for its frames and suspects
    masking: int = 0  # the value of MASKING when it and its texts were written
    _secrets: Secrets = PrivateAttr(default_factory=Secrets.of_environment)
    _originals: dict[str, set[str]] = PrivateAttr(default_factory=dict)

    @property
    def is_bad(self) -> bool:
        return self.report.shows_trouble or bool(self.report.warnings) or self.report.state == "stalled"

    @property
    def invocation(self) -> Invocation | None:
        """Its command, taken apart. A record that was stored without one has it as its subject."""
        line = (self.subject if self.command is None else self.command).replace(SECRET_PLACEHOLDER, MASK)
        return invocation_of(line, self.cwd) if self.cwd and line.strip() and not is_session(line) else None

    @property
    def folder(self) -> Path | None:
        """Where the job ran."""
        cwd = self.cwd and self.unmasked_path(self.cwd)
        return invocation_of(self.unmasked(self.command), cwd).folder if cwd and self.command else cwd

    @property
    def job(self) -> tuple[Path | None, str]:
        """What the runs of one job share: a folder and a script, or else what was diagnosed."""
        if invocation := self.invocation:
            return invocation.job
        return (self.log.parent if self.log else self.source), self.subject

    @property
    def rerun_command(self) -> str | None:
        """The command that runs its job under `firstfault run`, with the secrets that are still known."""
        if not (invocation := self.invocation) or (self.command is None and "…" in self.subject):
            return None
        is_deep = "--deep" in invocation.watcher_options or any(map(needs_deep, self.report.causes))
        line = under_run(self.unmasked(self.command or self.subject).replace(SECRET_PLACEHOLDER, MASK), is_deep)
        return line and line.replace(MASK, SECRET_PLACEHOLDER)

    def mask(self) -> None:
        for masked, originals in mask_model(self, self._secrets).items():
            self._originals.setdefault(masked, set()).update(originals)

    def masked_text(self, text: str, command: str = "") -> str:
        """Returns the text masked. Its secrets and the command's are from then on masked in the record too."""
        self._secrets.learn(f"{command}\n{text}")
        return self._secrets.mask(text)

    def unmasked(self, text: str) -> str:
        """Returns one of its texts as it was before masking. That is known only until the server stops."""
        originals = self._originals.get(text, ())
        return next(iter(originals)) if len(originals) == 1 else text

    def unmasked_path(self, path: Path) -> Path:
        return Path(self.unmasked(str(path)))

    def repeated_steps(self, command: str) -> list[str]:
        """Returns what the command would run again of the job's command line, besides the training itself."""
        return [step for step in other_steps(command) if step in other_steps(self.subject)]

    def lost_secret(self, command: str) -> str | None:
        """Returns the placeholder that stands in the command for a secret that is no longer known, if there is one."""
        return SECRET_PLACEHOLDER if SECRET_PLACEHOLDER in self.unmasked(command) else None


class History:
    def __init__(self) -> None:
        self._records: dict[str, Record] = {}
        self._unreadable: set[str] = set()

    @cached_property
    def storage(self) -> Path:
        """The history's folder: a temporary one until `open` is called."""
        self._temporary = tempfile.TemporaryDirectory(prefix="firstfault-")
        return Path(self._temporary.name)

    def open(self, storage: Path) -> None:
        records = {}
        for file in (storage / "history").glob("*.json"):
            try:
                record = Record.model_validate_json(file.read_bytes())
            except (OSError, ValidationError):
                record = None
            if record and record.id == file.stem:
                records[record.id] = record
            else:
                logger.warning("%s is damaged or from a newer firstfault. It is left as it is.", file)
                self._unreadable.add(file.stem)
        self.storage = storage
        for record in records.values():
            if record.masking < MASKING:
                self._mask_stored(record)
        self._records = records

    def newest_first(self) -> list[Record]:
        return sorted(self._records.values(), key=lambda record: -record.time)

    def __contains__(self, record_id: str) -> bool:
        return record_id in self._records

    def get(self, record_id: str) -> Record:
        if record_id not in self._records:
            raise InputError("That diagnosis is no longer in the history.")
        return self._records[record_id]

    def put(self, record: Record, text: str | None = None) -> None:
        """Masks a record, and adds or replaces it. On a full disk it lasts until the server stops."""
        record.mask()
        while record.id in self._unreadable:
            record.id += "0"
        self._records[record.id] = record
        for oldest in self.newest_first()[MAX_RECORDS:]:
            self.delete(oldest.id)
        try:
            if text is not None:
                write_privately(self.file(record.id, ".log"), text)
            write_privately(self.file(record.id, ".json"), record.model_dump_json(by_alias=True))
        except (OSError, ValueError) as error:
            logger.warning("The diagnosis could not be saved: %s", error)

    def _mask_stored(self, record: Record) -> None:
        """Masks a record's files anew. The record goes last, so that work cut short is redone at the next start."""
        record.masked_text("\n".join(texts_of(record)))
        try:
            for file in filter(Path.is_file, (self.file(record.id, ".log"), self.file(record.id, ".md"))):
                text = file.read_bytes().decode(errors="replace")
                if (masked := record.masked_text(text)) != text:
                    write_privately(file, masked)
            record.mask()
            record.masking = MASKING
            write_privately(self.file(record.id, ".json"), record.model_dump_json(by_alias=True))
        except (OSError, ValueError) as error:
            record.mask()
            logger.warning("The secrets in a stored diagnosis could not be masked: %s", error)

    def delete(self, record_id: str) -> None:
        if self._records.pop(record_id, None):
            for suffix in (".json", ".log", ".md"):
                try:
                    self.file(record_id, suffix).unlink(missing_ok=True)
                except OSError as error:
                    logger.warning("The diagnosis could not be deleted from disk: %s", error)

    def file(self, record_id: str, suffix: str) -> Path:
        return self.storage / "history" / f"{record_id}{suffix}"

    def earlier_like(self, record: Record) -> list[Record]:
        """Returns the earlier diagnoses of the same failure in the same job, newest first."""
        failure = _failure(record.report)
        # Pasted texts may be of any job, unless they fail at the same line of code.
        if not (failure and (record.invocation or record.log or failure[1:])):
            return []
        return [other for other in self.earlier_failures(record) if _failure(other.report) == failure]

    def earlier_failures(self, record: Record) -> list[Record]:
        """Returns the earlier runs of the same job that went wrong, newest first."""
        earlier = (other for other in self.newest_first() if other.time < record.time and other.is_bad)
        return [other for other in earlier if other.job == record.job]


def needs_deep(cause: Cause) -> bool:
    """Whether only the checks of `firstfault run --deep` find it."""
    return "firstfault run --deep " in (cause.verify or "")


def write_privately(file: Path, text: str) -> None:
    """Writes a file atomically, readable by its owner only: logs are often confidential, and machines shared."""
    file.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=file.parent, suffix=".tmp")
    try:
        with open(handle, "wb") as stream:
            stream.write(text.encode(errors="replace"))
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)


def _failure(report: Report) -> tuple[str, ...] | None:
    """Returns what stays the same when a failure comes again. Ranks, steps and line numbers move."""
    if not report.causes:
        return None
    cause = report.causes[0]
    if frame := cause.location or cause.origin:
        return cause.id, PureWindowsPath(frame.path).name, (frame.code or str(frame.line)).strip()
    return (cause.id,)
