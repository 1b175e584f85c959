"""Diagnoses a job from start to end: reads its logs, compares with an earlier run, adds suspects and masks secrets.

The functions share these keywords, and raise InputError for what cannot be used:

- `source`: the folder of the job's code. Frames are matched to it, and lint findings that fit are added.
- `python`: the job's interpreter, whose environment is read as files. It is never started.
- `progress`: is called with the bytes read so far and their total.
- `exit_code`: the job's own, where the caller saw it end.
- `against`: an earlier run's log, folder, saved report or `Report`. It adds `comparison`.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from firstfault.api.catalogue import project_catalogue
from firstfault.api.mistakes import with_mistake
from firstfault.api.reports import Progress, report_on, report_on_files, report_on_stream, report_on_text
from firstfault_engine.errors import InputError
from firstfault_engine.model.job_log import JobLog
from firstfault_engine.model.report import Report
from firstfault_engine.model.run import Setup
from firstfault_engine.privacy.masking import mask_model
from firstfault_engine.privacy.secrets import Secrets

PathLike = str | os.PathLike[str]


def diagnose(
    paths: Iterable[PathLike],
    *,
    source: PathLike | None = None,
    python: PathLike | None = None,
    progress: Progress | None = None,
    exit_code: int | None = None,
    against: PathLike | Report | None = None,
) -> Report:
    """Returns the report on one job's log files and folders. Raises InputError for what cannot be used.

    `source` is the folder of the job's code, `exit_code` is the job's own, and `against` is an earlier run.
    """
    request = _Request(source, against, python)
    files = [Path(path) for path in ([paths] if isinstance(paths, str) else paths)]
    return request.finish(report_on_files(files, request.catalogue, progress, exit_code, request.setup))


def diagnose_text(
    text: str,
    *,
    name: str = "text",
    source: PathLike | None = None,
    python: PathLike | None = None,
    exit_code: int | None = None,
    command: str | None = None,
    against: PathLike | Report | None = None,
) -> Report:
    """Returns the report on a log held in a string. The command to verify a fix is made from the job's `command`."""
    request = _Request(source, against, python)
    report = report_on_text(text, name, request.catalogue, exit_code, command, request.setup)
    return request.finish(report, f"{command}\n{text}" if command else "")


def diagnose_job(
    job_id: str | int,
    *,
    source: PathLike | None = None,
    python: PathLike | None = None,
    progress: Progress | None = None,
    exit_code: int | None = None,
    against: PathLike | Report | None = None,
) -> Report:
    """Returns the report on a Slurm job, from its logs and accounting record. Raises InputError if there is neither.

    Where Slurm does not say where the logs are, they are looked for in the working directory.
    """
    from firstfault.api.slurm import report_on_job

    request = _Request(source, against, python)
    return request.finish(report_on_job(job_id, request.catalogue, progress, [Path()], exit_code, request.setup))


def diagnose_stdin(
    stdin: BinaryIO,
    *,
    source: PathLike | None = None,
    python: PathLike | None = None,
    progress: Progress | None = None,
    exit_code: int | None = None,
    against: PathLike | Report | None = None,
) -> Report:
    """Returns the report on standard input, which is read to its end."""
    request = _Request(source, against, python)
    return request.finish(report_on_stream(stdin, "stdin", request.catalogue, progress, exit_code, request.setup))


def diagnose_log(
    log: JobLog, *, source: PathLike, python: PathLike | None, exit_code: int | None, command: str | None
) -> Report:
    """Returns the report on a job's output that has been read already, as it came."""
    request = _Request(source, None, python)
    return request.finish(report_on(log, request.catalogue, exit_code, command, request.setup), command or "")


def diagnose_sample(
    entry_id: str,
    *,
    source: PathLike | None = None,
    exit_code: int | None = None,
    against: PathLike | Report | None = None,
) -> Report:
    """Returns the report on a catalogue entry's sample log."""
    request = _Request(source, against)
    entry = request.catalogue.get(entry_id)
    if entry is None:
        raise InputError(f"no failure has the id {entry_id!r}; `firstfault explain` lists them")
    if not entry.sample:
        raise InputError(
            f"{entry_id} has no sample, since no log shows it; `firstfault explain {entry_id}` says what does"
        )
    return request.finish(report_on_text(entry.sample, "sample", request.catalogue, exit_code))


def follow_logs(
    inputs: Sequence[Path] | BinaryIO,
    stall_after: float,
    *,
    source: PathLike | None = None,
    python: PathLike | None = None,
    against: PathLike | Report | None = None,
) -> Report:
    """Returns the report on growing logs or a pipe, once the job fails, stalls, finishes or gets past `against`."""
    from firstfault.api.follow.loop import follow

    request = _Request(source, against, python)
    return request.finish(
        follow(inputs, request.catalogue, stall_after=stall_after, earlier=request.earlier, setup=request.setup)
    )


def follow_job(
    job_id: str | int,
    stall_after: float,
    *,
    source: PathLike | None = None,
    python: PathLike | None = None,
    against: PathLike | Report | None = None,
) -> Report:
    """Like `follow_logs`, for a Slurm job. Waits for it to start."""
    from firstfault.api import slurm

    request = _Request(source, against, python)
    return request.finish(
        slurm.follow_job(job_id, request.catalogue, stall_after, [Path()], request.earlier, request.setup)
    )


def anonymized(report: Report) -> Report:
    """Returns a copy with user names, hosts and addresses replaced."""
    from firstfault_engine.privacy.anonymize import anonymize

    return anonymize(report)


def _interpreter(python: PathLike | None) -> Path | None:
    """Returns an interpreter's path, given that or its name. Links stay, since they lead out of an environment."""
    if python is None:
        return None
    import shutil

    found = python if os.path.lexists(python) else shutil.which(os.fspath(python))
    if found is None:
        raise InputError(f"{os.fspath(python)}: no such interpreter")
    return Path(os.path.abspath(found))


class _Request:
    """What is settled before any log is read, so that a wrong option is refused at once."""

    def __init__(
        self, source: PathLike | None, against: PathLike | Report | None, python: PathLike | None = None
    ) -> None:
        self.setup = Setup(_interpreter(python), None if source is None else Path(os.path.abspath(source)))
        self.catalogue = project_catalogue(source)
        self.earlier = None if against is None else self._failed_run(against)
        self._source = source

    def finish(self, report: Report, inputs: str = "") -> Report:
        """Returns the report as it is given out. The secrets that `inputs` shows are masked in it too."""
        if self.earlier:
            from firstfault_engine.diagnosis.compare_runs import compared

            report = compared(report, self.earlier)
        if self._source is not None and (report.cause or report.state == "stalled"):
            from firstfault.api.suspects import with_suspects

            report = with_suspects(report, Path(os.path.abspath(self._source)))
        if source := self.setup.source:
            report.cause = report.cause and with_mistake(report.cause, source, self.catalogue)
            report.warnings = [with_mistake(warning, source, self.catalogue) for warning in report.warnings]
        secrets = Secrets.of_environment()
        secrets.learn(inputs)
        mask_model(report, secrets)
        return report

    def _failed_run(self, against: PathLike | Report) -> Report:
        from firstfault.api.saved_reports import read_saved_report
        from firstfault_engine.diagnosis.compare_runs import is_only_unread

        if isinstance(against, Report):
            name, earlier = "the earlier report", against
        else:
            name = os.fspath(against)
            earlier = read_saved_report(Path(name)) or report_on_files([Path(name)], self.catalogue)
        if not (earlier.shows_trouble or earlier.warnings):
            raise InputError(f"{name} shows no failure, so there is nothing to get past")
        if is_only_unread(earlier):
            raise InputError(f"{name} shows no failure as far as it could be read: diagnose it by itself first")
        return earlier
