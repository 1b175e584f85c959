"""Offers quick fixes and the other code actions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from lsprotocol import types

from firstfault.api.edits import by_text, has_safe_fix, local_safe_edits, silence_edit
from firstfault.api.ignoring import ignore_edit
from firstfault.api.scripts import does_work_when_run
from firstfault.lsp.checked_edits import DocumentEdit, Replacement, digest_of
from firstfault.lsp.checking import Checker
from firstfault.lsp.client import Client
from firstfault.render.findings import short_title
from firstfault_engine.errors import InputError
from firstfault_engine.model.findings import Finding, Fix, TextEdit

FIX_ALL = "source.fixAll.firstfault"
_QUICK_FIX = types.CodeActionKind.QuickFix.value
KINDS = [_QUICK_FIX, FIX_ALL]

RepairsAt = Callable[[Path, int | None, range], Iterable[tuple[str, Sequence[TextEdit]]]]


class Actions:
    def __init__(self, client: Client, checker: Checker, versioned_edits: bool, run_commands: bool) -> None:
        self._client = client
        self._checker = checker
        self._versioned_edits = versioned_edits
        self._run_commands = run_commands
        self.repairs_at: RepairsAt = lambda file, cell, lines: ()  # diagnosis sets it

    def offer(self, params: types.CodeActionParams) -> list[types.CodeAction]:
        uri = params.text_document.uri
        is_unasked = params.context.trigger_kind == types.CodeActionTriggerKind.Automatic and not params.context.only
        if is_unasked and not self._checker.shows_warning_at(uri, params.range):
            return self._repairs(params)
        warnings = cache(partial(self._checker.warnings_to_fix_safely, uri))
        actions = self._repairs(params)
        if _is_wanted(_QUICK_FIX, params.context.only):
            here = self._checker.located(uri, params.range)
            here.sort(key=lambda pair: _distance(pair[0], pair[1], params.range.start))
            actions += self._for_findings(here, uri, not is_unasked)
            if here and sum(map(has_safe_fix, warnings())) > 1:
                actions += self._fix_all(warnings(), _QUICK_FIX, not is_unasked)
            if here and self._can_run(uri):
                actions += self._probes(here[0][0])
        if _is_wanted(FIX_ALL, params.context.only):
            actions += self._fix_all(warnings(), FIX_ALL, not is_unasked)
        return actions

    def notebook_fixes(self, uri: str) -> list[DocumentEdit]:
        """Returns the safe fixes of all of an open notebook's cells, as one edit for its save."""
        file, _ = self._checker.documents.find(uri)
        if file is None:
            return []
        warnings = self._checker.findings_to_fix(file.path, lambda item: item.severity == "warning", only_safe=True)
        edits = local_safe_edits(warnings, across_cells=True)
        return self.checked_edit(self._checker.synced().with_import_removals(edits)) or []

    def checked_edit(self, edits: Sequence[TextEdit]) -> list[DocumentEdit] | None:
        """Returns the edits by document, each with a digest. None for a closed notebook: no URI names a cell."""
        documents = self._checker.documents
        checked = []
        for (name, cell), group in by_text(edits).items():
            path = Path(name)
            if cell is not None and path not in documents.files:
                return None
            text = self._checker.synced().text_of(path, cell)
            positions = self._client.positions(text)
            replacements = []
            for edit in sorted(group, key=lambda edit: (edit.start, edit.end)):
                at = positions.of_offsets(edit.start, edit.end)
                span = (at.start.line, at.start.character, at.end.line, at.end.character)
                replacements.append(Replacement(range=span, text=edit.new_text))
            checked.append(
                DocumentEdit(uri=documents.uri_of(name, cell), digest=digest_of(text), replacements=replacements)
            )
        return checked

    def _repairs(self, params: types.CodeActionParams) -> list[types.CodeAction]:
        """Returns the quick fix for a crash whose origin is here."""
        file, cell = self._checker.documents.find(params.text_document.uri)
        if not (file and _is_wanted(_QUICK_FIX, params.context.only)):
            return []
        lines = range(params.range.start.line + 1, params.range.end.line + 2)
        offered = self.repairs_at(file.path, cell, lines)
        return [action for title, edits in offered if (action := self._action(title, _QUICK_FIX, edits, True))]

    def _action(self, title: str, kind: str, edits: Sequence[TextEdit], is_asked: bool) -> types.CodeAction | None:
        """Returns a code action. Unasked, it reads no other files; the extension asks again on a click."""
        checked = self.checked_edit(self._checker.synced().with_import_removals(edits) if is_asked else edits)
        return None if checked is None else self._checked_action(title, kind, checked, has_data=is_asked)

    def _checked_action(self, title: str, kind: str, checked: list[DocumentEdit], has_data: bool) -> types.CodeAction:
        data = [document.model_dump() for document in checked] if has_data else None
        return types.CodeAction(title, kind, edit=self._workspace_edit(checked), data=data)

    def _workspace_edit(self, checked: list[DocumentEdit]) -> types.WorkspaceEdit:
        changes = {document.uri: list(map(_text_edit, document.replacements)) for document in checked}
        if not self._versioned_edits:
            return types.WorkspaceEdit(changes=changes)
        # With its version, a client can refuse an edit that was made for older text.
        version = self._checker.documents.version
        return types.WorkspaceEdit(
            document_changes=[
                types.TextDocumentEdit(types.OptionalVersionedTextDocumentIdentifier(uri, version(uri)), group)
                for uri, group in changes.items()
            ]
        )

    def _for_findings(
        self, here: list[tuple[Finding, types.Diagnostic]], uri: str, is_asked: bool
    ) -> Iterator[types.CodeAction]:
        """Yields each finding's actions together. VS Code keeps that order if they all name a diagnostic."""
        offered: list[object] = []
        for finding, diagnostic in here:
            for action in self._for_finding(finding, uri, is_asked):
                if (effect := (action.edit, action.command)) not in offered:  # one change of dtype may cure several
                    # It also lifts each preferred one to the top, so there is only one.
                    action.diagnostics, action.is_preferred = [diagnostic], not offered and bool(finding.fixes)
                    offered.append(effect)
                    yield action

    def _for_finding(self, finding: Finding, uri: str, is_asked: bool) -> Iterator[types.CodeAction]:
        for fix in finding.fixes:
            if action := self._action(_title(finding, fix), _QUICK_FIX, fix.edits, is_asked):
                yield action
        if self._can_run(uri) and any(fix.proof for fix in finding.fixes):
            yield _command("Verify this warning's fix", "verifyFix", finding.path, finding.line)
        silence = silence_edit(finding, self._checker.documents.text(uri))
        if action := self._action(f"Silence {finding.rule} on this line", _QUICK_FIX, [silence], is_asked):
            yield action
        if action := self._turn_off(finding):
            yield action

    def _turn_off(self, finding: Finding) -> types.CodeAction | None:
        """Returns the action that turns the rule off in the project's pyproject.toml, or else in the editor."""
        if not self._client.trusted:  # neither would be read
            return None
        root = self._checker.session.root_of(Path(finding.path).parent)
        title = f"Turn off {finding.rule} in"
        # None is made where there is none: that would change how pip builds the project.
        with contextlib.suppress(InputError):
            path = root and root / "pyproject.toml"
            edit = path and ignore_edit(path, self._checker.session.text_of(path, None), finding.rule)
            if edit and (checked := self.checked_edit([edit])):
                return self._checked_action(f"{title} pyproject.toml", _QUICK_FIX, checked, has_data=True)
        if self._run_commands:
            return _command(f"{title} the settings", "turnOffRule", finding.rule, finding.path)
        return None

    def _fix_all(self, findings: list[Finding], kind: str, is_asked: bool) -> Iterator[types.CodeAction]:
        edits = local_safe_edits(findings)
        if edits and (action := self._action("Apply all safe firstfault fixes", kind, edits, is_asked)):
            yield action

    def _probes(self, finding: Finding) -> Iterator[types.CodeAction]:
        # A model's file seldom runs by itself. The script that switches fp16 on does.
        for path in dict.fromkeys([*(step.path for step in finding.related[:1]), finding.path]):
            if does_work_when_run(self._checker.synced(), Path(path)):
                name = "this file" if path == finding.path else Path(path).name
                yield _command(f"Run {name} under the probe", "probeFile", path)

    def _can_run(self, uri: str) -> bool:
        file, _ = self._checker.documents.find(uri)
        return bool(self._run_commands and file and file.is_on_disk and not file.is_notebook)


def _command(title: str, name: str, *arguments: object) -> types.CodeAction:
    command = types.Command(title, f"firstfault.{name}", arguments=list(arguments))
    return types.CodeAction(title, _QUICK_FIX, command=command)


def _text_edit(replacement: Replacement) -> types.TextEdit:
    start, end = types.Position(*replacement.range[:2]), types.Position(*replacement.range[2:])
    return types.TextEdit(types.Range(start, end), replacement.text)


def _title(finding: Finding, fix: Fix) -> str:
    others = sorted({Path(edit.path).name for edit in fix.edits if edit.path != finding.path})
    title = fix.title if short_title(fix) == fix.title else f"{short_title(fix)} (see hover)"
    if not others:
        return title
    return f"{title} · changes {others[0] if len(others) == 1 else f'{len(others)} other files'}"


def _distance(finding: Finding, diagnostic: types.Diagnostic, cursor: types.Position) -> tuple[bool, bool]:
    """Sorts warnings before hints, and the one under the cursor first."""
    return finding.severity != "warning", not diagnostic.range.start <= cursor <= diagnostic.range.end


def _is_wanted(kind: str, only: Sequence[str] | None) -> bool:
    return not only or any(kind == wanted or kind.startswith(wanted + ".") for wanted in only)
