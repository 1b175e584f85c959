"""Finds a report's suspects: the lint findings that could explain its cause."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from firstfault.api.frames import files_in_command, frames, match_frames
from firstfault.api.job_files import files_of_job
from firstfault.api.linting import linters_for, project_for
from firstfault.api.source_advice import heed_source
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.fixes.fixing import fix_diff
from firstfault_engine.model.findings import Finding
from firstfault_engine.model.report import Cause, Report, Suspect
from firstfault_rules.failures import load_catalogue

MAX_SUSPECTS = 3


def with_suspects(report: Report, source: Path) -> Report:
    """Returns a copy with its frames matched to the code in `source`, its advice put to that code, and its suspects."""
    [(linter, _)] = linters_for([source], default_project=project_for(source, Path.cwd()))
    linters = dict.fromkeys(linter.files([source]), linter)
    report = report.model_copy(deep=True)
    match_frames(report.cause, linters)
    for _step in chain(heed_source(report, linters), add_suspects_of_job(report, linters, source)):
        pass
    return report


def add_suspects_of_job(report: Report, linters: dict[Path, Linter], folder: Path | None) -> Iterator[None]:
    """Like `add_suspects`, from only those of the files that the job runs. `folder` is where its command ran."""
    if may_have_suspects(report):
        yield from add_suspects(report, (yield from files_of_job(_to_explain(report), linters, folder)))


def may_have_suspects(report: Report) -> bool:
    if (cause := _to_explain(report)) is None or not cause.lint_rules:
        return False
    return cause.category == "collective" or report.environment.get("dtype") not in ("bf16", "fp32")


def _to_explain(report: Report) -> Cause | None:
    """Returns the cause. A stall that has none gets the suspects of a rank that stops responding."""
    if report.cause or report.state != "stalled":
        return report.cause
    entries = (entry for entry in load_catalogue().entries if any(each.signal == "rank-silent" for each in entry.match))
    rules, command = [rule for entry in entries for rule in entry.lint_rules], report.excerpt and report.excerpt.command
    return Cause(
        id="", category="collective", title="", explanation="", confidence="possible", lint_rules=rules, command=command
    )


def add_suspects(report: Report, linters: dict[Path, Linter]) -> Iterator[None]:
    """Sets `report.suspects` from these files. Yields after each small piece of work, for an editor's sake."""
    cause = _to_explain(report)
    if cause is None or not may_have_suspects(report):
        return
    for linter in dict.fromkeys(linters.values()):
        yield from linter.index_steps()
    findings = []
    for files in _likeliest_first(linters, cause):
        for file in files:
            if rules := _rules_in_question(file, cause, linters[file]):
                found = linters[file].lint_file(file, with_fixes=False).findings
                findings += [finding for finding in found if finding.rule in rules]
            yield
        if any(finding.severity == "warning" for finding in findings):
            break
    report.suspects = [
        suspect for found in _best(findings, cause) for suspect in _suspect_at(found, cause, linters[Path(found.path)])
    ]


def _likeliest_first(linters: dict[Path, Linter], cause: Cause) -> list[list[Path]]:
    """Splits the files into those that an entry point or a frame reaches, and the rest, which is the most."""
    likely = {file for file, linter in linters.items() if _is_frame_file(str(file), cause) or linter.is_reached(file)}
    return [[file for file in linters if file in likely], [file for file in linters if file not in likely]]


def _rules_in_question(file: Path, cause: Cause, linter: Linter) -> Sequence[str]:
    """Returns the rules whose findings in this file could explain the cause.

    Where the probe saw the place, another file can only have set up what then failed inside a library.
    """
    if not _is_placed_by_probe(cause) or _is_frame_file(str(file), cause):
        return cause.lint_rules
    return [
        rule.name
        for rule in linter.rules
        if rule.flags_set_up and rule.name in cause.lint_rules and cause.library_location
    ]


def _suspect_at(found: Finding, cause: Cause, linter: Linter) -> Iterator[Suspect]:
    """Yields the finding with its fixes, unless an edit during the search has taken it away."""
    for finding in linter.lint_file(Path(found.path)).findings:
        if finding.model_copy(update={"fixes": found.fixes, "withheld": found.withheld}) == found:
            # The light probe sees only where a bad value arrived, and so confirms nothing.
            saw_operation = cause.is_observed and cause.confidence == "confirmed"
            proven = saw_operation and _is_at_frame(finding, cause)
            diff = fix_diff(linter, finding.fixes[0]) if finding.fixes else None
            yield Suspect(finding=finding, proven=proven, diff=diff)


def _best(findings: list[Finding], cause: Cause) -> list[Finding]:
    at_frame = [finding for finding in findings if _is_at_frame(finding, cause)]
    if at_frame and _is_placed_by_probe(cause):
        findings = at_frame
    # A hint's precision is unknown, so it is a suspect only where a frame points at it or nothing better is there.
    fitting = [finding for finding in findings if finding.severity == "warning" or finding in at_frame] or findings
    return sorted(
        fitting,
        key=lambda finding: (
            finding not in at_frame,
            not _is_frame_file(finding.path, cause),
            not _is_in_command(finding, cause),
            cause.lint_rules.index(finding.rule),
        ),
    )[:MAX_SUSPECTS]


def _is_in_command(finding: Finding, cause: Cause) -> bool:
    """Whether its way from the cast passes through a file that the job's command names."""
    named = files_in_command(cause)
    return any(Path(path).name in named for path in (finding.path, *(step.path for step in finding.related)))


def _is_placed_by_probe(cause: Cause) -> bool:
    return cause.is_observed and cause.location is not None


def _is_frame_file(path: str, cause: Cause) -> bool:
    return any(frame.local_path == path for frame in frames(cause))


def _is_at_frame(finding: Finding, cause: Cause) -> bool:
    return any(
        frame.local_path == finding.path and finding.line <= frame.line <= finding.end_line for frame in frames(cause)
    )
