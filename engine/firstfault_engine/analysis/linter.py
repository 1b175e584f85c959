"""Runs rules over a project: once from the command line, or after every edit in an editor."""

import difflib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.discovery import SOURCE_SUFFIXES, patterns
from firstfault_engine.analysis.documents import Texts
from firstfault_engine.analysis.flow.core.cooperative import Pause, in_turns, never_pause
from firstfault_engine.analysis.flow.core.recording import Recording
from firstfault_engine.analysis.flow.index import Index
from firstfault_engine.analysis.flow.results import FlowResults
from firstfault_engine.analysis.gc_tuning import collect_what_is_new, collecting_rarely
from firstfault_engine.analysis.incremental import DraftResults, LastCheck, last_check_of, moved_findings
from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.analysis.versions.releases import Release
from firstfault_engine.analysis.workspace import Workspace
from firstfault_engine.errors import InputError
from firstfault_engine.model.findings import Finding, LintResult, Skipped, merged
from firstfault_engine.settings import Settings


class _Remembered(NamedTuple):
    result: LintResult
    recordings: list[Recording]
    files_read: set[Path]
    has_fixes: bool
    file_set_version: int
    torch_version: Release | None  # that the fixes were written for


class Linter:
    """Lints one project.

    `python` is the interpreter that trains. Raises InputError if the settings name a rule that does not exist.
    """

    def __init__(self, project: Path, rules: Sequence[Rule], settings: Settings, python: Path | None = None) -> None:
        self.project = _absolute(project)
        _check_rule_names(rules, settings)
        selected = [rule for rule in rules if settings.select is None or rule.name in settings.select]
        self.rules = [rule for rule in selected if rule.name not in settings.ignore]
        self._ignored_by_file = [(patterns([pattern]), names) for pattern, names in settings.per_file_ignores.items()]
        self._assume_fp16 = settings.assume_fp16
        self._workspace = Workspace(self.project, settings.exclude, python)
        self._index = Index(self._workspace)
        self._remembered: dict[Path, _Remembered] = {}  # for the files that an editor has open
        self._last_checks: dict[Path, LastCheck] = {}  # likewise, but an edit leaves them
        self._changes = 0

    @collecting_rarely()
    def lint_paths(self, paths: Sequence[Path], progress: Callable[[int, int], None] | None = None) -> LintResult:
        """Indexes the project, and reports on these files and folders. `progress` gets files done and in all."""
        unreadable: dict[Path, str] = {}
        found = self._find(paths, unreadable)
        files = _to_lint(found)
        if self._assume_fp16:
            self._index.leave_out_project()
        for named in (), found:  # the project first: its walk would drop a named file that git ignores
            self._index.include(named)
            for _ in self._index.steps(are_short=False):
                collect_what_is_new()
                if progress:
                    progress(0, len(files))
        results = [LintResult(skipped=[Skipped(path=str(path), reason=reason) for path, reason in unreadable.items()])]
        for done, path in enumerate(files, 1):
            is_imported = self._workspace.is_parsed(path)
            results.append(self.lint_file(path))
            if not is_imported:  # most files never are, and their trees would push out those that all of them use
                self._workspace.drop_tree(path)
            collect_what_is_new()
            if progress:
                progress(done, len(files))
        if reason := self._index.failures.get(self.project):
            results.append(LintResult(skipped=[Skipped(path=str(self.project), reason=reason)]))
        return merged(results)

    @collecting_rarely()
    def lint_file(self, path: Path, with_fixes: bool = True) -> LintResult:
        """Reports on one file, from as much of the project as has been indexed. It is quicker without the fixes."""
        path = _absolute(path)
        for _ in self._index.steps_for(path, are_short=False):
            pass
        return self._check(path, with_fixes, never_pause)

    def draft(self, path: Path) -> list[Finding] | None:
        """Returns what an editor can show for an edited file until `lint_file` has a result. None if that is as soon.

        While the file does not parse, this is what is left of its last findings.
        """
        path = _absolute(path)
        last_check = self._last_checks.get(path)
        text = self._workspace.texts(path).get(None) if last_check else None
        if last_check is None or text is None or text == last_check.text:
            return None
        module = self._workspace.parsed(path).module
        if module is None:
            return moved_findings(last_check, path, text)
        if not last_check.is_slow:
            return None
        findings = moved_findings(last_check, path, text)
        flow = DraftResults(self._workspace, self._index, module, self._assume_fp16, last_check)
        if flow.edited:
            found, _ = self._run_rules(module, flow, False, never_pause)
            newest = {_order(finding): finding for finding in (*findings, *filter(flow.covers, found))}
            findings = sorted(newest.values(), key=_order)
        self._last_checks[path] = last_check._replace(text=text, findings=findings)
        return findings

    def files(self, paths: Sequence[Path]) -> list[Path]:
        """Returns the files that `lint_paths` reports on."""
        return _to_lint(self._find(paths))

    def is_excluded(self, path: Path) -> bool:
        """Whether the file is linted only if it is named."""
        return self._workspace.is_excluded(_absolute(path))

    def is_reached(self, path: Path) -> bool:
        """Whether one of the entry points that have been indexed runs through the file."""
        return bool(self._index.recordings_through(_absolute(path)))

    def index_steps(self) -> Iterator[None]:
        """Indexes the project in short slices. It can be called again at any time, and yields while work is left."""
        steps = self._index.steps(are_short=True)
        while True:
            with collecting_rarely():
                if next(steps, steps) is steps:
                    return
                if not self._index.has_paused:
                    collect_what_is_new()
            yield

    def steps_before(self, path: Path) -> Iterator[None]:
        """Does in short slices what `lint_file` without the fixes would otherwise do at once."""
        path = _absolute(path)
        yield from self._index.steps_for(path, are_short=True)
        if self._workspace.is_unsaved(path):  # no other file's result is remembered
            changes = self._changes
            for _ in in_turns(partial(self._check, path, False)):
                yield
                if self._changes != changes:
                    return

    def set_text(self, path: Path, text: str) -> None:
        self._set(_absolute(path), {None: text.removeprefix("\ufeff")})

    def set_notebook(self, path: Path, cells: Sequence[str]) -> None:
        """Sets a notebook's unsaved cells. A cell that holds no code is given as ""."""
        self._set(_absolute(path), dict(enumerate(cells, 1)))

    def forget(self, path: Path) -> None:
        """Goes back to what is on disk. Also for a file that has been changed, made or deleted there."""
        path = _absolute(path)
        self._workspace.forget(path)
        self._last_checks.pop(path, None)
        self._changed(path)

    def module_of(self, path: Path) -> Module | None:
        """Returns the parsed file, or None if it does not parse."""
        return self._workspace.last_good_module(_absolute(path))

    def texts_of(self, path: Path) -> Texts:
        """Returns a file's text, or that of each cell. Raises InputError, with a reason that lacks the path."""
        return self._workspace.texts(_absolute(path))

    def text_of(self, path: Path, cell: int | None = None) -> str:
        try:
            return self._workspace.texts(_absolute(path))[cell]
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except KeyError as error:
            raise InputError(f"{path}: has no cell {cell}") from error

    def _check(self, path: Path, with_fixes: bool, pause: Pause) -> LintResult:
        module, problems = self._workspace.parsed(path)
        if module is None:
            return LintResult(skipped=[Skipped(path=str(path), reason=reason) for reason in problems])
        flow = self._results_of(module, pause)
        if (
            (remembered := self._remembered.get(path))
            and remembered.recordings == flow.basis
            and remembered.has_fixes >= with_fixes
            and remembered.file_set_version == self._workspace.file_set_version
            and (not with_fixes or remembered.torch_version == self._workspace.torch_version(path))
        ):
            return remembered.result
        findings, failures = self._run_rules(module, flow, with_fixes, pause)
        problems = [*problems, *filter(None, [self._index.failures.get(path)]), *failures]
        skipped = [Skipped(path=str(path), reason=reason) for reason in problems]
        result = LintResult(findings=findings, skipped=skipped, files=1)
        if self._workspace.is_unsaved(path):
            edited = {Path(edit.path) for finding in findings for fix in finding.fixes for edit in fix.edits}
            self._remembered[path] = _Remembered(
                result,
                flow.basis,
                {path, *flow.files_read, *edited},
                with_fixes,
                self._workspace.file_set_version,
                self._workspace.torch_version(path) if with_fixes else None,
            )
            self._last_checks[path] = last_check_of(module, findings, flow, self._assume_fp16)
        return result

    def _run_rules(
        self, module: Module, flow: FlowResults, with_fixes: bool, pause: Pause
    ) -> tuple[list[Finding], list[str]]:
        """The findings, and why a rule gave none."""
        findings, failures = [], []
        for rule in self._rules_for(module):
            context = Context(rule, module, flow, self._workspace, partial(self._results_of, pause=pause))
            context.wants_fixes = with_fixes
            try:
                rule.check(context)
            except RecursionError:
                failures.append(f"is nested too deeply for {rule.name}")
            except Exception as error:  # a fault in one rule must cost no more than its own findings
                failures.append(f"{rule.name} failed: {error!r}")
            else:
                findings += context.findings
        return sorted(findings, key=_order), failures

    def _set(self, path: Path, texts: Texts) -> None:
        if self._workspace.set_texts(path, texts):
            self._index.include([path])
            self._changed(path)

    def _changed(self, path: Path) -> None:
        self._changes += 1
        self._index.changed(path)
        if self._workspace.features.changed(path) | self._workspace.attribute_writes.changed(path):
            self._remembered = {file: kept for file, kept in self._remembered.items() if not kept.has_fixes}
        self._remembered = {file: kept for file, kept in self._remembered.items() if path not in kept.files_read}

    def _results_of(self, module: Module, pause: Pause) -> FlowResults:
        return FlowResults(self._workspace, self._index, module, self._assume_fp16, pause)

    def _find(self, paths: Sequence[Path], unreadable: dict[Path, str] | None = None) -> dict[Path, bool]:
        """The source and configuration files under these paths, and whether each was named itself."""
        found: dict[Path, bool] = {}
        for given in paths:
            path = _absolute(given)
            if os.path.isdir(path):
                inside = sorted(file for files in self._workspace.walk(path, unreadable) for file in files)
                found |= {file: False for file in inside if file not in found}
            elif os.path.lexists(path) or self._workspace.is_unsaved(path):
                found[path] = True
            else:
                raise InputError(f"{given}: no such file or folder")
        return found

    def _rules_for(self, module: Module) -> list[Rule]:
        path = module.path
        relative = path.relative_to(self.project) if path.is_relative_to(self.project) else path
        ignored = {name for spec, names in self._ignored_by_file if spec.match_file(relative) for name in names}
        rules = (rule for rule in self.rules if rule.name not in ignored)
        return [rule for rule in rules if not rule.needles or any(needle in module.text for needle in rule.needles)]


def _to_lint(found: dict[Path, bool]) -> list[Path]:
    return [path for path, is_named in found.items() if is_named or path.suffix in SOURCE_SUFFIXES]


def _order(finding: Finding) -> tuple[int, int, int, str]:
    return finding.cell or 0, finding.line, finding.column, finding.rule


def _absolute(path: Path) -> Path:
    """Returns the path without `..`, but with links kept: findings are reported under the name that the user gave."""
    return Path(os.path.abspath(path))


def _check_rule_names(rules: Sequence[Rule], settings: Settings) -> None:
    known = [rule.name for rule in rules]
    by_file = (name for names in settings.per_file_ignores.values() for name in names)
    for name in (*(settings.select or ()), *settings.ignore, *by_file):
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the rules are {', '.join(known)}"
            raise InputError(f"there is no rule {name!r}; {advice}")
