"""Handles the clicks in a report. The page is not believed: a click may only name what its report holds."""

import shutil
from pathlib import Path

from firstfault.api.diagnosing import anonymized
from firstfault.api.frames import places
from firstfault.api.history.fix_status import unsaved_files
from firstfault.api.history.store import History, Record
from firstfault.api.terminal.shells import command_line, translated
from firstfault.lsp.background import in_thread
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.lsp.diagnosis.applying import Applying
from firstfault.lsp.diagnosis.diagnoser import evidence_of
from firstfault.lsp.diagnosis.messages import Act, Click, Effect, InFile, Place, Typed
from firstfault.lsp.diagnosis.places import code_now, evidence_now, local_file
from firstfault.lsp.diagnosis.suspect_search import SuspectSearches
from firstfault.render.brief.report import report_brief
from firstfault_engine.errors import InputError
from firstfault_engine.model.findings import Finding
from firstfault_engine.model.report import PLACEHOLDER, Location, Suspect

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
                return await self._open_code(record, click)
            case "evidence":
                return Effect(open=await self._evidence_place(record, click))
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
            case "rerun":
                if (command := record.rerun_command) is None:
                    raise InputError("The command of this job is not known.")
                return self._type_for(record, command, params.shell)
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
        settings = session.settings_for(params.path)
        flags = ["--assume-fp16"] * settings.assume_fp16 + [f"--ignore {rule}" for rule in settings.ignore]
        return self._type(" ".join(["firstfault lint . --fix", *flags]), folder)

    async def _open_code(self, record: Record, click: Click) -> Effect:
        def clicked() -> Location | None:
            at_line = (each for each in places(record.report) if (each.path, each.line) == (click.path, click.line))
            return next((each for each in at_line if click.cell in (None, each.cell)), None)

        if (frame := clicked()) and not local_file(frame, record):
            await self._searches.finish(record.id)
            frame = clicked() or frame
        if frame is None:
            return Effect(open=self._suspect_place(record, _suspect(record, click).finding))
        place, is_edited = code_now(self._checker.synced(), record, frame)
        return Effect(open=place, message=f"This line has changed. It was: {frame.code}" if is_edited else None)

    def _suspect_place(self, record: Record, shown: Finding) -> Place:
        """Returns where lint finds it now."""
        path = Path(record.unmasked(shown.path))
        if self._checker.session.is_excluded(path):
            return Place(path=path, line=shown.line, cell=shown.cell)
        found = [each for each in self._checker.findings_to_fix(path) if each.rule == shown.rule]
        if not found:
            raise InputError(f"That code is no longer in {path.name}.")
        now = min(found, key=lambda at: (at.column != shown.column, at.cell != shown.cell, abs(at.line - shown.line)))
        return Place(path=path, line=now.line, cell=now.cell)

    async def _evidence_place(self, record: Record, click: Click) -> Place:
        quoted = [item for item in evidence_of(record.report) if (item.source, item.line) == (click.source, click.line)]
        if not quoted:
            raise InputError(_NOT_IN_REPORT)
        return await in_thread(evidence_now, self._history, record, quoted[0])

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
        return self._type_for(record, record.unmasked(shown), shell)

    def _type_for(self, record: Record, command: str, shell: str) -> Effect:
        """Types a command in the folder in which the record's own was typed."""
        if (line := translated(command, shell)) is None:
            message = "This command cannot be typed safely into your shell, so it was copied."
            return Effect(clipboard=command, message=message)
        folder = record.cwd or record.source
        effect = self._type(line, folder and record.unmasked_path(folder))
        if placeholder := record.lost_secret(command):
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


def _suspect(record: Record, click: Click) -> Suspect:
    for suspect in record.report.suspects:
        finding = suspect.finding
        is_there = (finding.path, finding.cell, finding.line) == (click.path, click.cell, click.line)
        if is_there and click.rule in (None, finding.rule):
            return suspect
    raise InputError(_NOT_IN_REPORT)
