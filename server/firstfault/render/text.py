"""The report for a terminal: one screen, in the order that a reader needs it."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from firstfault.api.frames import frames
from firstfault.render import words
from firstfault.render.terminal import Row, wrapped, wrapped_advice
from firstfault_engine.model.report import Cause, Evidence, Report

_LABEL_WIDTH = 11
_SOURCE_WIDTH = 26
# How many items of each list fit one screen. `full` and the other formats show them all.
_SHOWN = {"evidence": 3, "hypotheses": 4, "fix": 3, "suspects": 1, "code": 8, "diff": 12, "chain": 5, "other": 3}
_HOW_TO_PATCH = "To apply it, add --fix to this firstfault command."
_HOW_TO_BRIEF = "--format markdown writes a brief for an assistant."
_VERDICT_STYLES = {"failure": "bold red", "inconclusive": "bold yellow", "no-failure": "bold green"}


def report_rows(
    report: Report, width: int, full: bool = False, apply_with: str | None = None, brief: str = _HOW_TO_BRIEF
) -> list[Row]:
    """`apply_with` is the command that applies the patch, where that is not the same one with --fix.

    `brief` says how to get the brief, which is offered where the cause is not known. It is empty if there is no way.
    """
    page = _Page(width - _LABEL_WIDTH, full)
    title = [(words.headline(report), _VERDICT_STYLES[report.verdict]), (f"  [{words.badge(report)}]", "dim")]
    error = words.own_words(report.cause) if report.cause else None
    rows = [title, *wrapped(error or "", width, style="red"), *wrapped(words.summary(report), width), []]
    if report.comparison:
        page.add("Compared", wrapped(words.COMPARISONS[report.comparison], page.room, style="bold"))
    if brief and words.is_cause_unknown(report):
        page.add("Ask", wrapped(f"The cause is not known. {brief}", page.room))
    if report.cause:
        _add_cause(page, report, report.cause, apply_with)
    else:
        page.add("Suspect", _suspects(page, report))
    for warning in report.warnings[: page.limit(len(report.warnings), "other")]:
        page.add("Warning", _warning(page, warning))
    page.add_prose("Resume", words.resume_lines(report))
    page.add_prose("Collateral", words.collateral_lines(report))
    page.add_prose("Ruled out", words.alternative_lines(report) if full else [])
    to_collect = words.still_to_collect(report)
    page.add("Next", (row for item in page.some(to_collect) for row in _prose_or_command(item, page.room)))
    page.add_prose("Other jobs", words.other_job_lines(report))
    # A note may say that input was left out, so none is ever held back.
    page.add("Note", (row for note in report.notes for row in wrapped(note, page.room)))
    rows += page.rows
    if page.held_back or (report.alternatives and not full):
        rows.append([("More with --full.", "dim")])
    return rows if rows[-1] else rows[:-1]


class _Page:
    """Sections with their labels in a margin."""

    def __init__(self, room: int, full: bool) -> None:
        self.room = room
        self.full = full
        self.rows: list[Row] = []
        self.held_back = False

    def add(self, label: str, rows: Iterable[Row]) -> None:
        for index, row in enumerate(rows):
            self.rows.append([(("" if index else label).ljust(_LABEL_WIDTH), "bold"), *row])

    def add_prose(self, label: str, items: Sequence[str]) -> None:
        self.add(label, (row for item in self.some(items) for row in wrapped(item, self.room)))

    def limit(self, length: int, kind: str) -> int:
        shown = length if self.full else min(length, _SHOWN[kind])
        self.held_back |= shown < length
        return shown

    def some(self, items: Sequence[str], kind: str = "other") -> Sequence[str]:
        return items[: self.limit(len(items), kind)]

    def numbered(self, items: Sequence[str], kind: str) -> Iterator[Row]:
        for number, item in enumerate(self.some(items, kind), 1):
            yield from wrapped_advice(item, self.room, f"{number}. " if len(items) > 1 else "")


def _add_cause(page: _Page, report: Report, cause: Cause, apply_with: str | None) -> None:
    page.add("Where", _where(page, cause))
    page.add("Origin", _origin(page, cause))
    page.add_prose("Observed", cause.observations)
    page.add("Evidence", _evidence(page, cause))
    page.add("Suspect", _suspects(page, report))
    checks = [f"{item.title.rstrip('.')}. {item.check}" for item in words.open_hypotheses(cause)]
    page.add("Could be", page.numbered(checks, "hypotheses"))
    page.add("Fix", page.numbered(cause.fix, "fix"))
    if cause.repair and cause.repair.diff:
        page.add("Patch", _patch(page, cause.repair.diff, bool(cause.repair.edits), apply_with))
    elif cause.snippet:
        page.add("Example", ([(line, "cyan")] for line in page.some(cause.snippet.splitlines(), "code")))
    page.add("Also fix", _also_broken(page, cause))
    if cause.verify:
        page.add("Verify", [[(cause.verify, "cyan")], *wrapped(cause.verify_note or "", page.room, style="dim")])


def _where(page: _Page, cause: Cause) -> Iterator[Row]:
    if who := words.who_and_when(cause):
        yield [(" · ".join(who), "bold")]
    for frame in frames(cause):
        place, detail = words.place(frame), words.place_detail(frame)
        if not page.full and len(place + detail) > page.room:
            place = place.rpartition("-packages/")[2]  # A library's install folder says the least.
        yield [(place, "cyan"), (detail, "")]
        if frame.code:
            yield [(f"    {words.shorten(frame.code.strip(), page.room - 4)}", "dim")]


def _origin(page: _Page, cause: Cause) -> Iterator[Row]:
    way = words.way_from_origin(cause)
    for index, (link, note) in enumerate(way[: page.limit(len(way), "chain")]):
        place = f"{'→ ' if index else ''}{words.place(link)}  "
        yield [(place, "cyan" if index else "bold cyan"), (words.shorten(note, max(page.room - len(place), 60)), "")]
        if link.code and (page.full or not index):
            yield [(f"    {words.shorten(link.code.strip(), page.room - 4)}", "dim")]


def _also_broken(page: _Page, cause: Cause) -> Iterator[Row]:
    uses = words.also_broken(cause)
    for use, note in uses[: page.limit(len(uses), "code")]:
        yield from wrapped_advice(note, page.room, f"{words.place(use)}  ")


def _patch(page: _Page, diff: str, is_to_apply: bool, apply_with: str | None) -> Iterator[Row]:
    """Yields each file's name and its changed lines."""
    rows = list(_changed_lines(diff))
    yield from rows[: page.limit(len(rows), "diff")]
    if is_to_apply:
        yield [("To apply it: ", "dim"), (apply_with, "cyan")] if apply_with else [(_HOW_TO_PATCH, "dim")]


def _changed_lines(diff: str) -> Iterator[Row]:
    """A removed line has its number in the old file, and an added one that in the new.

    Lines between two changes are shown too, or a line that moves would seem to stay.
    """
    old = new = 0
    between: list[Row] | None = None
    for line in diff.split("\n"):
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            old, new, between = int(hunk[1]), int(hunk[2]), None
        elif line.startswith("+++ "):
            yield [(line[4:], "bold")]
        elif line.startswith(("+", "-", " ")) and not line.startswith("--- "):
            number, style = {"+": (new, "green"), "-": (old, "red"), " ": (new, "dim")}[line[0]]
            row: Row = [(f"{number:>4} ", "dim"), (line.rstrip(), style)]
            if line[0] != " ":
                yield from (*(between or ()), row)
                between = []
            elif between is not None:
                between.append(row)
            old, new = old + (line[0] != "+"), new + (line[0] != "-")


def _warning(page: _Page, warning: Cause) -> Iterator[Row]:
    yield from wrapped(f"{warning.title} [{warning.id}]", page.room, style="bold yellow")
    for sentence in warning.observations:
        yield from wrapped(sentence, page.room)
    yield from wrapped(warning.explanation, page.room) if page.full or not warning.observations else ()
    if place := warning.origin or warning.location:
        yield [(words.place(place), "cyan"), (f"  {words.shorten((place.code or '').strip(), 80)}", "dim")]
    for fix in warning.fix[: None if page.full else 1]:
        yield from wrapped_advice(fix, page.room, "Fix: ")


def _evidence(page: _Page, cause: Cause) -> Iterator[Row]:
    evidence = cause.evidence if page.full else _new_evidence(cause)
    for index, item in enumerate(evidence[: page.limit(len(evidence), "evidence")]):
        position = f"{item.source if page.full else _path_tail(item.source)}:{item.line}  "
        room = page.room - len(position)
        text = item.text.strip()
        if page.full:  # a whole path would leave no room beside it
            yield from ([(position, "dim")], [(f"  {text}", "")])
        else:
            text = words.shorten(words.without_probe_margin(text), room if index or cause.error else 2 * room - 20)
            yield from wrapped(text, page.room, position)


def _new_evidence(cause: Cause) -> list[Evidence]:
    """Returns the rows that say more than the error and its frames. Among ranks, a row also says whose log it is."""
    if cause.trace and cause.trace.places:  # a live check, whose record is the observation
        return [item for item in cause.evidence if not item.text.endswith(tuple(cause.observations))]
    if not frames(cause) or cause.rank is not None or cause.local_rank is not None or cause.host:
        return cause.evidence
    shown = {text.strip() for text in (cause.error, *(frame.code for frame in frames(cause))) if text}
    return [item for item in cause.evidence if item.text.strip() not in shown]


def _path_tail(path: str) -> str:
    """The file's name, with as many of its folders as fit: they often hold the rank."""
    if len(path) <= _SOURCE_WIDTH:
        return path
    tail = path.replace("\\", "/")[-_SOURCE_WIDTH:]
    return "…" + tail[max(tail.find("/"), 0) :]


def _suspects(page: _Page, report: Report) -> Iterator[Row]:
    for suspect in report.suspects[: page.limit(len(report.suspects), "suspects")]:
        finding = suspect.finding
        yield [(f"{finding.path}:{finding.line}", "cyan"), (f" {finding.rule}: {words.suspect_standing(suspect)}", "")]
        if finding.fixes:
            flags = "--fix" if finding.fixes[0].safety == "safe" else "--fix --unsafe-fixes"
            yield from wrapped(f"{finding.fixes[0].title}:", page.room)
            assumed = " --assume-fp16" if finding.severity == "hint" else ""
            path = shlex.quote(f"./{finding.path}" if finding.path.startswith("-") else finding.path)
            yield [(f"firstfault lint {path} --select {finding.rule}{assumed} {flags}", "cyan")]


def _prose_or_command(item: str, room: int) -> Iterator[Row]:
    """Lines after an item's first are commands, which must stay on one line to be pasted."""
    prose, *commands = item.split("\n")
    yield from wrapped(prose, room)
    for command in commands:
        yield [(command, "cyan")]
