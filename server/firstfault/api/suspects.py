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
    if rules_to_ask(report):
        yield from add_suspects(report, (yield from files_of_job(report, linters, folder)))


def rules_to_ask(report: Report) -> list[str]:
    """Returns the rules that could explain the report. A stall with no cause gets those of a rank that falls silent."""
    if cause := report.cause:
        is_ruled_out = cause.category != "collective" and report.environment.get("dtype") in ("bf16", "fp32")
        return [] if is_ruled_out else cause.lint_rules
    listings = load_catalogue().listings if report.state == "stalled" else ()
    return [rule for each in listings if "rank-silent" in each.signals for rule in each.entry.lint_rules]


def add_suspects(report: Report, linters: dict[Path, Linter]) -> Iterator[None]:
    """Sets `report.suspects` from these files. Yields after each small piece of work, for an editor's sake."""
    cause, wanted = report.cause, rules_to_ask(report)
    if not wanted:
        return
    for linter in dict.fromkeys(linters.values()):
        yield from linter.index_steps()
    findings = []
    for files in _likeliest_first(linters, cause):
        for file in files:
            if rules := _rules_in_question(file, wanted, cause, linters[file]):
                found = linters[file].lint_file(file, with_fixes=False).findings
                findings += [finding for finding in found if finding.rule in rules]
            yield
        if any(finding.severity == "warning" for finding in findings):
            break
    best = _best(findings, wanted, report)
    report.suspects = [suspect for found in best for suspect in _suspect_at(found, cause, linters[Path(found.path)])]


def _likeliest_first(linters: dict[Path, Linter], cause: Cause | None) -> list[list[Path]]:
    """Splits the files into those that an entry point or a frame reaches, and the rest, which is the most."""
    likely = {file for file, linter in linters.items() if _is_frame_file(str(file), cause) or linter.is_reached(file)}
    return [[file for file in linters if file in likely], [file for file in linters if file not in likely]]


def _rules_in_question(file: Path, wanted: list[str], cause: Cause | None, linter: Linter) -> Sequence[str]:
    """Returns those of the rules whose findings in this file could explain the cause.

    Where the probe saw the place, another file can only have set up what then failed inside a library.
    """
    if not _is_placed_by_probe(cause) or _is_frame_file(str(file), cause):
        return wanted
    is_in_library = cause and cause.library_location
    return [rule.name for rule in linter.rules if is_in_library and rule.flags_set_up and rule.name in wanted]


def _suspect_at(found: Finding, cause: Cause | None, linter: Linter) -> Iterator[Suspect]:
    """Yields the finding with its fixes, unless an edit during the search has taken it away."""
    for finding in linter.lint_file(Path(found.path)).findings:
        if finding.model_copy(update={"fixes": found.fixes, "withheld": found.withheld}) == found:
            # The light probe sees only where a bad value arrived, and so confirms nothing.
            saw_operation = cause is not None and cause.is_observed and cause.confidence == "confirmed"
            proven = saw_operation and _is_at_frame(finding, cause)
            diff = fix_diff(linter, finding.fixes[0]) if finding.fixes else None
            yield Suspect(finding=finding, proven=proven, diff=diff)


def _best(findings: list[Finding], rules: list[str], report: Report) -> list[Finding]:
    cause, named = report.cause, files_in_command(report)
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
            named.isdisjoint(Path(path).name for path in (finding.path, *(step.path for step in finding.related))),
            rules.index(finding.rule),
        ),
    )[:MAX_SUSPECTS]


def _is_placed_by_probe(cause: Cause | None) -> bool:
    return cause is not None and cause.is_observed and cause.location is not None


def _is_frame_file(path: str, cause: Cause | None) -> bool:
    return any(frame.local_path == path for frame in frames(cause))


def _is_at_frame(finding: Finding, cause: Cause | None) -> bool:
    return any(
        frame.local_path == finding.path and finding.line <= frame.line <= finding.end_line for frame in frames(cause)
    )
