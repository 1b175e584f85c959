"""Lint findings as underlined source, as JSON and as GitHub annotations."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath

from firstfault.render.terminal import Row, wrapped
from firstfault.render.words import count, printable
from firstfault_engine.model.findings import Finding, Fix, LintResult, Related, WithheldFix

_RELATED_SHOWN = 3
_TAB = "    "
_SHORT_TITLE_CHARACTERS = 60


def findings_rows(
    findings: Sequence[Finding], source_line: Callable[[Finding], str], width: int, hints: bool
) -> Iterator[Row]:
    for finding in findings:
        if finding.severity == "warning" or hints:
            yield from _finding_rows(finding, source_line(finding), width)
            yield []


def summary_rows(result: LintResult, hints: bool) -> Iterator[Row]:
    warnings = [finding for finding in result.findings if finding.severity == "warning"]
    safe = sum(any(fix.safety == "safe" for fix in finding.fixes) for finding in warnings)
    fixable = sum(bool(finding.fixes) for finding in warnings)
    found = count(len(warnings), "warning") if warnings else "No warnings"
    text = f"{found} in {count(result.files, 'file')}."
    if safe:
        text += f" --fix mends {safe}."
    if fixable > safe:
        text += f" --fix --unsafe-fixes mends {fixable}."
    yield [(text, "bold")]
    if unfixed := next((finding.rule for finding in warnings if not finding.fixes), None):
        yield [(f"`firstfault explain {unfixed}` says what to do where there is no fix.", "dim")]
    if not result.has_all_hints:
        text = "Where no 16 bits are seen, code that they would break is not looked for in so many files."
        yield [(f"{text} --hints lists it; --assume-fp16 warns of it.", "dim")]
    elif doubtful := len(result.findings) - len(warnings):
        how = "" if hints else " --hints lists them; --assume-fp16 warns where the precision is unknown."
        yield [(f"{count(doubtful, 'hint')}, which may be harmless.{how}", "dim")]


def findings_json(findings: Sequence[Finding]) -> str:
    return json.dumps([finding.model_dump(exclude_none=True) for finding in findings], indent=2) + "\n"


def findings_github(findings: Sequence[Finding], root: Path) -> str:
    return "".join(_annotation(finding, root) for finding in findings if finding.severity == "warning")


def path_from(root: Path, path: str) -> PurePath:
    """Returns the path from `root`, or the absolute one where it lies outside."""
    return PurePath(path).relative_to(root) if PurePath(path).is_relative_to(root) else PurePath(path)


def position(place: Finding | Related) -> str:
    return f"{place.path}{'' if place.cell is None else f':cell {place.cell}'}:{place.line}"


def short_title(fix: Fix) -> str:
    """Returns the title for a menu: a long one without the notes that follow in brackets or after a semicolon."""
    return fix.title if len(fix.title) <= _SHORT_TITLE_CHARACTERS else re.split(r" \(|; ", fix.title)[0]


def why_not(fix: WithheldFix) -> str:
    return f"{fix.title}: not offered, because {fix.reason}."


def _finding_rows(finding: Finding, line: str, width: int) -> Iterator[Row]:
    tone = "bold red" if finding.severity == "warning" else "bold cyan"
    label = finding.rule if finding.severity == "warning" else f"{finding.rule} (hint)"
    for index, (marker, text) in enumerate(wrapped(finding.message, width, f"{label} ", "bold")):
        yield [marker if index else (marker[0], tone), text]
    margin = " " * len(str(finding.line))
    end = finding.end_column - 1 if finding.end_line == finding.line else len(line)
    before, marked = line[: finding.column - 1], line[finding.column - 1 : end]
    yield [(f"{margin}--> ", "blue"), (f"{position(finding)}:{finding.column}", "")]
    yield [(f"{margin} |", "blue")]
    yield [(f"{finding.line} | ", "blue"), (line.replace("\t", _TAB), "")]
    yield [(f"{margin} | ", "blue"), (" " * _cells(before) + "^" * max(1, _cells(marked)), tone)]
    for related in finding.related[:_RELATED_SHOWN]:
        yield [(f"{margin} = ", "blue"), (f"{position(related)}: {related.message}", "")]
    for fix in finding.fixes:
        yield [(f"{margin} = ", "blue"), (f"{fix.safety} fix: ", "green"), (fix.title, "")]
    for withheld in finding.withheld:
        for index, (marker, text) in enumerate(wrapped(why_not(withheld), width, f"{margin} = ", "dim")):
            yield [marker if index else (marker[0], "blue"), text]


def _cells(text: str) -> int:
    """How many columns of a terminal the text takes."""
    visible = (character for character in text.replace("\t", _TAB) if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in visible)


def _annotation(finding: Finding, root: Path) -> str:
    given: list[Finding | Related] = [finding, *finding.related[:1]]
    places = [place.model_copy(update={"path": path_from(root, place.path).as_posix()}) for place in given]
    properties: dict[str, str | int] = {"title": f"firstfault ({finding.rule})", "file": places[0].path}
    if finding.cell is None:  # a cell's lines are not the file's
        properties |= {"line": finding.line, "endLine": finding.end_line}
        if finding.line == finding.end_line:
            properties |= {"col": finding.column, "endColumn": finding.end_column}
    lines = [f"{position(place)}: {place.message}" for place in places]
    listed = ",".join(
        f"{name}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    return f"::warning {listed}::{_escape(chr(10).join(lines))}\n"


def _escape(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")
