"""Runs rules over a project: once from the command line, or after every edit in an editor."""

import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from firstfault_engine.analysis.call_stack import with_room_to_recurse
from firstfault_engine.analysis.discovery import SOURCE_SUFFIXES, patterns
from firstfault_engine.analysis.documents import Texts
from firstfault_engine.analysis.flow.core.cooperative import Pause, in_turns, never_pause
from firstfault_engine.analysis.flow.core.recording import Recording
from firstfault_engine.analysis.flow.index import Index
from firstfault_engine.analysis.flow.results import FlowResults, Followed
from firstfault_engine.analysis.forking import in_processes
from firstfault_engine.analysis.gc_tuning import collect_what_is_new, collecting_rarely
from firstfault_engine.analysis.incremental import DraftResults, LastCheck, is_same_code, last_check_of, moved_findings
from firstfault_engine.analysis.inputs import note_unrepeatable
from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.rule import ALL_FIXES, NO_FIXES, Context, Rule, WantedFixes
from firstfault_engine.analysis.versions.releases import Release
from firstfault_engine.analysis.workspace import Workspace
from firstfault_engine.errors import InputError, OnFailure
from firstfault_engine.model.findings import Finding, LintResult, Skipped, merged
from firstfault_engine.settings import Settings, no_such

MAX_FILES_TO_COUNT_HINTS = 1000  # in more, the search takes most of the time, and their number tells nothing


class _Remembered(NamedTuple):
    result: LintResult
    flow: FlowResults
    files_read: set[Path]
    has_fixes: bool
    file_set_version: int
    torch_version: Release | None  # that the fixes were written for


class _Saved(NamedTuple):
    """The last check of a closed file. It keeps no tree, since there is one for each file of the project."""

    findings: list[Finding]
    basis: list[Recording]
    files_read: set[Path]


class Linter:
    """Lints one project.

    `python` is the interpreter that trains. Raises InputError if the settings name a rule that does not exist.
    """

    def __init__(
        self,
        project: Path,
        rules: Sequence[Rule],
        settings: Settings,
        python: Path | None = None,
        on_failure: OnFailure | None = None,
    ) -> None:
        self.project = _absolute(project)
        _check_rule_names(rules, settings)
        selected = [rule for rule in rules if settings.select is None or rule.name in settings.select]
        self.rules = [rule for rule in selected if rule.name not in settings.ignore]
        self._ignored_by_file = [(patterns([pattern]), names) for pattern, names in settings.per_file_ignores.items()]
        self._assume_fp16 = settings.assume_fp16
        self._workspace = Workspace(self.project, settings.exclude, python)
        self._on_failure: OnFailure = on_failure or (lambda path, reason, error: None)
        self._index = Index(self._workspace, self._on_failure)
        self._remembered: dict[Path, _Remembered] = {}  # for the files that an editor has open
        self._last_checks: dict[Path, LastCheck] = {}  # likewise, but an edit leaves them
        self._saved: dict[Path, _Saved] = {}
        self._changes = 0
        self._followed: Followed = WeakKeyDictionary()
        self._followed_since = 0  # the version of the set of files

    @collecting_rarely()
    def lint_paths(
        self,
        paths: Sequence[Path],
        progress: Callable[[int, int], None] | None = None,
        fixes: WantedFixes = ALL_FIXES,
        processes: int = 1,
        lists_hints: bool = True,
    ) -> LintResult:
        """Indexes the project, and reports on these files and folders. `progress` gets files done and in all.

        With more than one of `processes` a long run forks, which only a program of our own may allow.
        Without `lists_hints`, a large run looks for no hints about 16 bits in the files that none are seen to reach.
        """
        start = time.process_time()
        unreadable: dict[Path, str] = {}
        found = self._find(paths, unreadable)
        files = _to_lint(found)
        if self._assume_fp16:
            self._index.leave_out_project()
        for _ in self._index.steps_for_all(found, processes):
            collect_what_is_new()
            if progress:
                progress(0, len(files))
        results = [LintResult(skipped=[Skipped(path=str(path), reason=reason) for path, reason in unreadable.items()])]
        if any(path.suffix not in SOURCE_SUFFIXES for path in files):
            processes = 1  # such a file is indexed only as it is checked, which bears on the files after it
        seeks_hints = lists_hints or len(files) <= MAX_FILES_TO_COUNT_HINTS
        check = partial(self._lint_once, fixes=fixes, seeks_hints=seeks_hints)
        checks = in_processes(check, files, processes if files[1:] else 1, start)
        for done, result in enumerate(checks, 1):
            results.append(result)
            if progress:
                progress(done, len(files))
        if reason := self._index.failures.get(self.project):
            results.append(LintResult(skipped=[Skipped(path=str(self.project), reason=reason)]))
        return merged(results)

    @collecting_rarely()
    def lint_file(self, path: Path, with_fixes: bool = True) -> LintResult:
        """Reports on one file, from as much of the project as has been indexed. It is quicker without the fixes."""
        return self._lint(_absolute(path), ALL_FIXES if with_fixes else NO_FIXES)

    @collecting_rarely()
    def findings_with(self, path: Path, fixes: WantedFixes) -> list[Finding]:
        """Returns those of a file's findings whose fixes are wanted, with them. Only their rules run again."""
        path = _absolute(path)
        wanted = list(filter(fixes.of, self._lint(path, NO_FIXES).findings))
        module = self._workspace.parsed(path).module
        if not (wanted and module):
            return []
        flow = self._results_of(module, never_pause)
        if remembered := self._remembered.get(path):
            flow.go_on_from(remembered.flow)
        rules = [rule for rule in self.rules if any(finding.rule == rule.name for finding in wanted)]
        found = {_order(finding): finding for finding in self._run_rules(rules, module, flow, fixes, never_pause)[0]}
        return [found.get(_order(finding), finding) for finding in wanted]

    def likely_findings(self, path: Path) -> list[Finding] | None:
        """Returns the latest findings or draft of a file that is slow to check. None for any other."""
        path = _absolute(path)
        draft, last_check = self.draft(path), self._last_checks.get(path)
        if draft is None and last_check and last_check.is_slow and self._workspace.texts(path).get(None):
            return last_check.findings
        return draft

    def draft(self, path: Path) -> list[Finding] | None:
        """Returns what an editor can show for an edited file until `lint_file` has a result. None if that is as soon.

        While the file does not parse, this is what is left of its last findings.
        """
        path = _absolute(path)
        last_check = self._last_checks.get(path)
        text = self._workspace.texts(path).get(None) if last_check else None
        if last_check is None or text is None or text == last_check.text:
            return None
        findings = moved_findings(last_check, path, text)
        if last_check.is_slow and len(findings) == len(last_check.findings) and is_same_code(last_check.text, text):
            self._last_checks[path] = last_check._replace(text=text, findings=findings)
            return findings
        module = self._workspace.parsed(path).module
        if module is None:
            return findings
        if not last_check.is_slow:
            return None
        flow = DraftResults(self._workspace, self._index, module, self._assume_fp16, last_check)
        if flow.edited:
            found, _ = self._run_rules(self._rules_for(module), flow.surroundings(), flow, NO_FIXES, never_pause)
            # A draft does not ask whether the project runs the code, so a hint that 16 bits reach stays one.
            held = (finding for finding in findings if finding.severity == "hint" and finding.related)
            newest = {_order(finding): finding for finding in (*findings, *filter(flow.covers, found), *held)}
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
            for _ in in_turns(partial(self._check, path, NO_FIXES)):
                yield
                if self._changes != changes:
                    return

    def saved_file_steps(self, path: Path) -> Generator[None, None, list[Finding] | None]:
        """Returns a closed file's findings, without fixes, in short steps. None if a change has come in between.

        The file is checked again only if something that its last check read has changed.
        """
        changes = self._changes
        for _ in self._saved_file_steps(path):
            yield
            if self._changes != changes:
                return None
        return self._saved[path].findings

    def walk(self, folder: Path) -> Iterator[list[Path]]:
        """Yields the files that `lint_paths` reports on, a few at a time."""
        return (_to_lint(dict.fromkeys(files, False)) for files in self._workspace.walk(folder))

    def forget_saved_findings(self) -> None:
        """For when a file has come or gone, which may change what any import stands for."""
        self._saved.clear()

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

    def _lint_once(self, path: Path, fixes: WantedFixes, seeks_hints: bool) -> LintResult:
        is_imported = self._workspace.is_parsed(path)
        result = self._lint(path, fixes, seeks_hints)
        if not is_imported:  # most files never are, and their trees would push out those that all of them use
            self._workspace.drop_tree(path)
        collect_what_is_new()
        return result

    def _lint(self, path: Path, fixes: WantedFixes, seeks_hints: bool = True) -> LintResult:
        for _ in self._index.steps_for(path, are_short=False):
            pass
        return self._check(path, fixes, never_pause, seeks_hints)

    def _check(self, path: Path, fixes: WantedFixes, pause: Pause, seeks_hints: bool = True) -> LintResult:
        with_fixes = fixes is not NO_FIXES
        module, problems = self._workspace.parsed(path)
        if module is None:
            return LintResult(skipped=[Skipped(path=str(path), reason=reason) for reason in problems])
        flow = self._results_of(module, pause)
        if (
            (remembered := self._remembered.get(path))
            and remembered.flow.basis == flow.basis
            and remembered.has_fixes >= with_fixes
            and remembered.file_set_version == self._workspace.file_set_version
            and (not with_fixes or remembered.torch_version == self._workspace.torch_version(path))
        ):
            return remembered.result
        is_judged = seeks_hints or flow.meets_16_bits or self._index.imports_a_source_of_16_bits(module)
        findings, failures = self._run_rules(self._rules_for(module, is_judged), module, flow, fixes, pause, is_judged)
        problems = [*problems, *filter(None, [self._index.failures.get(path)]), *failures]
        skipped = [Skipped(path=str(path), reason=reason) for reason in problems]
        result = LintResult(findings=findings, skipped=skipped, files=1, has_all_hints=is_judged)
        if self._workspace.is_unsaved(path):
            edited = {Path(edit.path) for finding in findings for fix in finding.fixes for edit in fix.edits}
            self._remembered[path] = _Remembered(
                result,
                flow,
                {path, *flow.files_read, *edited},
                fixes is ALL_FIXES,
                self._workspace.file_set_version,
                self._workspace.torch_version(path) if with_fixes else None,
            )
            self._last_checks[path] = last_check_of(module, findings, flow, self._assume_fp16)
        return result

    def _saved_file_steps(self, path: Path) -> Iterator[None]:
        is_imported = self._workspace.is_parsed(path)
        yield from self._index.steps_for(path, are_short=True)
        basis = [*self._index.recordings_through(path), *self._index.runs_with_unseen_models().values()]
        if path in self._saved and self._saved[path].basis == basis:
            return
        findings: list[Finding] = []
        files_read = {path}

        def check(pause: Pause) -> None:
            if module := self._workspace.parsed(path).module:
                flow = self._results_of(module, pause)
                findings.extend(self._run_rules(self._rules_for(module), module, flow, NO_FIXES, pause)[0])
                files_read.update(flow.files_read)

        yield from in_turns(check)
        self._saved[path] = _Saved(findings, basis, files_read)
        if not is_imported:
            self._workspace.drop_tree(path)
        if not self._index.has_paused:
            collect_what_is_new()

    @with_room_to_recurse
    def _run_rules(
        self,
        rules: Sequence[Rule],
        module: Module,
        flow: FlowResults,
        fixes: WantedFixes,
        pause: Pause,
        judges_16_bits: bool = True,
    ) -> tuple[list[Finding], list[str]]:
        """The findings, and why a rule gave none."""
        findings, failures = [], []
        for rule in rules:
            pause()
            context = Context(rule, module, flow, self._workspace, partial(self._results_of, pause=pause))
            context.wanted_fixes, context.judges_16_bits = fixes, judges_16_bits
            try:
                rule.check(context)
            except RecursionError as error:
                failures.append(f"is nested too deeply for {rule.name}")
                self._on_failure(module.path, failures[-1], error)
            except Exception as error:  # a fault in one rule must cost no more than its own findings
                note_unrepeatable()
                failures.append(f"{rule.name} failed: {error!r}")
                self._on_failure(module.path, failures[-1], error)
            else:
                findings += context.findings
        return sorted(findings, key=_order), failures

    def _set(self, path: Path, texts: Texts) -> None:
        if self._workspace.set_texts(path, texts):
            self._index.include([path])
            self._changed(path)

    def _changed(self, path: Path) -> None:
        self._changes += 1
        self._followed = WeakKeyDictionary()
        self._index.changed(path)
        if self._workspace.mentions.alters_a_search(path):
            self._index.drop_all()
            self._saved, self._remembered = {}, {}
        self._saved = {file: kept for file, kept in self._saved.items() if path not in kept.files_read}
        if self._workspace.features.changed(path) | self._workspace.attribute_writes.changed(path):
            self._remembered = {file: kept for file, kept in self._remembered.items() if not kept.has_fixes}
        self._remembered = {file: kept for file, kept in self._remembered.items() if path not in kept.files_read}

    def _results_of(self, module: Module, pause: Pause) -> FlowResults:
        if self._followed_since != self._workspace.file_set_version:
            self._followed, self._followed_since = WeakKeyDictionary(), self._workspace.file_set_version
        return FlowResults(self._workspace, self._index, module, self._assume_fp16, pause, self._followed)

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

    def _rules_for(self, module: Module, judges_16_bits: bool = True) -> list[Rule]:
        path = module.path
        relative = path.relative_to(self.project) if path.is_relative_to(self.project) else path
        ignored = {name for spec, names in self._ignored_by_file if spec.match_file(relative) for name in names}
        rules = (rule for rule in self.rules if rule.name not in ignored and (judges_16_bits or not rule.needs_16_bits))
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
            raise InputError(no_such("rule", name, known))
