"""Handles the clicks in a report. The page is not believed: a click may only name what its report holds."""

import os
import shutil
from pathlib import Path

from firstfault.api.diagnosing import anonymized
from firstfault.api.frames import places
from firstfault.api.history.fix_status import unsaved_files
from firstfault.api.history.store import History, Record
from firstfault.api.terminal.shells import command_line, translated
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.applying import Applying
from firstfault.lsp.diagnosis.diagnoser import evidence_of
from firstfault.lsp.diagnosis.messages import Act, Click, Effect, InFile, Place, Typed
from firstfault.lsp.diagnosis.suspect_search import SuspectSearches
from firstfault.render.brief.report import report_brief
from firstfault.render.html.report import PLACEHOLDER
from firstfault_engine.errors import InputError
from firstfault_engine.model.report import Location, Suspect

_NOT_IN_REPORT = "That is not part of this report."
_QUESTION = "What went wrong in this PyTorch run, and what should I change?"


class ReportActions:
    def __init__(
        self, client: Client, checker: Checker, history: History, searches: SuspectSearches, applying: Applying
    ) -> None:
        self._client = client
        self._checker = checker
        self._history = history
        self._searches = searches
        self._applying = applying

    async def act(self, params: Act) -> Effect:
        record, click = self._history.get(params.id), params.click
        match click.action:
            case "open":
                return Effect(open=await self._code_place(record, click))
            case "evidence":
                return Effect(open=self._evidence_place(record, click))
            case "apply" if click.number is not None:
                if click.number >= len(record.report.causes):
                    raise InputError(_NOT_IN_REPORT)
                return self._applying.repair(record, record.report.causes[click.number])
            case "apply":
                return self._apply(record, click)
            case "save":
                return Effect(save=unsaved_files(self._checker.synced(), record))
            case "verify" if click.path:
                finding = _suspect(record, click).finding
                path = Path(record.unmasked(finding.path))
                where = InFile(path=path, line=finding.line, shell=params.shell, python=params.python)
                return await self.verify_fix(where)
            case "verify":
                return self._verify_report(record, params.shell)
            case "ask":
                await self._searches.complete(record)
                return Effect(chat=f"{_QUESTION}\n\n{report_brief(record.report)}")
            case "copy":
                markdown = report_brief(anonymized(record.report))
                return Effect(
                    clipboard=markdown, message="Copied as Markdown, anonymised. Read it before you share it."
                )

    async def verify_fix(self, params: InFile) -> Effect:
        folder, name = self._split(params.path)
        python = ["--python", params.python] if params.python else []
        words = ["firstfault", "verify", f"{name}:{params.line}", *python]
        return self._type(command_line(words, params.shell), folder)

    async def probe_file(self, params: InFile) -> Effect:
        folder, name = self._split(params.path)
        python = params.python or ("python" if shutil.which("python") else "python3")
        return self._type(command_line(["firstfault", "probe", "--", python, name], params.shell), folder)

    async def fix_project(self, params: InFile) -> Effect:
        """Types `lint --fix`: the command line changes files that are not open all together or not at all."""
        session = self._checker.session
        folder = session.root_of(params.path if params.path.is_dir() else params.path.parent)
        if folder is None:
            raise InputError(f"{params.path.name} belongs to no project. Open its folder first.")
        return self._type(f"firstfault lint . --fix{' --assume-fp16' if session.assume_fp16 else ''}", folder)

    async def _code_place(self, record: Record, click: Click) -> Place:
        for frame in places(record.report):
            if (frame.path, frame.line) == (click.path, click.line) and click.cell in (None, frame.cell):
                if not local_file(frame, record):
                    await self._searches.finish(record.id)
                if path := local_file(frame, record):
                    return Place(path=path, line=max(1, frame.line), cell=frame.cell)
                raise InputError(f"{frame.path} is not on this machine, and no file in the workspace matches it.")
        finding = _suspect(record, click).finding
        return Place(path=Path(record.unmasked(finding.path)), line=finding.line, cell=finding.cell)

    def _evidence_place(self, record: Record, click: Click) -> Place:
        quoted = [item for item in evidence_of(record.report) if (item.source, item.line) == (click.source, click.line)]
        if not quoted:
            raise InputError(_NOT_IN_REPORT)
        path, line = Path(record.unmasked(quoted[0].source)), max(1, quoted[0].line)
        if record.first_line is not None:
            path, line = self._history.file(record.id, ".log"), line - record.first_line + 1
            if line < 1:
                raise InputError(f"Only the output from line {record.first_line:,} on was kept.")
        if not (path.is_absolute() and os.path.isfile(path)):
            raise InputError(f"{quoted[0].source} is not a file that can be opened.")
        return Place(path=path, line=line)

    def _apply(self, record: Record, click: Click) -> Effect:
        try:
            suspect = _suspect(record, click)
            if not (click.rule and click.fix and click.fix in (fix.id for fix in suspect.finding.fixes)):
                raise InputError(_NOT_IN_REPORT)
            return self._applying.apply(record, suspect, click.fix)
        except InputError:
            if self._applying.is_applied(record, (click.path, click.cell, click.line, click.rule)):
                return Effect()  # a second click
            raise

    def _verify_report(self, record: Record, shell: str) -> Effect:
        shown = record.report.cause.verify if record.report.cause else None
        if not shown:
            raise InputError(_NOT_IN_REPORT)
        if repeated := record.repeated_steps(shown):
            return Effect(
                clipboard=shown, message=f"This stored command also runs {repeated[0]}, so it was only copied."
            )
        command = record.unmasked(shown)
        if (line := translated(command, shell)) is None:
            message = "This command cannot be typed safely into your shell, so it was copied."
            return Effect(clipboard=command, message=message)
        folder = record.cwd or record.source
        effect = self._type(line, folder and record.unmasked_path(folder))
        if placeholder := record.lost_secret(shown):
            effect.message = f"Fill in each {placeholder}. firstfault stores none."
        elif PLACEHOLDER.search(command):
            effect.message = "Fill in the part in angle brackets, which the log does not show."
        return effect

    def _type(self, command: str, cwd: Path | None) -> Effect:
        if not self._client.trusted:
            raise InputError("firstfault offers no commands in an untrusted workspace.")
        return Effect(type=Typed(text=command, cwd=cwd if cwd and cwd.is_dir() else None))

    def _split(self, path: Path) -> tuple[Path, str]:
        """Returns the folder to run in, and the file's name from there."""
        folder = self._checker.session.root_of(path.parent) or path.parent
        name = str(path.relative_to(folder))
        return folder, f"./{name}" if name.startswith("-") else name


def local_file(frame: Location, record: Record) -> Path | None:
    """Returns the frame's file in the workspace, or else where the log says, if that is on this machine."""
    path = record.unmasked_path(record.cwd or Path()) / record.unmasked(frame.local_path or frame.path)
    # On Windows, merely looking at `\\host\share` from a log would contact that host.
    is_remote = frame.local_path is None and frame.path.replace("\\", "/").startswith("//")
    return path if not is_remote and path.is_absolute() and os.path.isfile(path) else None


def _suspect(record: Record, click: Click) -> Suspect:
    for suspect in record.report.suspects:
        finding = suspect.finding
        is_there = (finding.path, finding.cell, finding.line) == (click.path, click.cell, click.line)
        if is_there and click.rule in (None, finding.rule):
            return suspect
    raise InputError(_NOT_IN_REPORT)
