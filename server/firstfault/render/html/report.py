"""The report as a page."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import Literal, NamedTuple

from firstfault.api.frames import frames
from firstfault.render import words
from firstfault.render.html.charts import plot, rank_grid
from firstfault.render.html.diff import diff_block
from firstfault.render.html.header import Sequel, explanation, header
from firstfault.render.html.page import Content, Markup, block, listing, page, prose, section, tag
from firstfault_engine.model.report import PLACEHOLDER, Cause, Evidence, Location, RankGroup, Report, Suspect

_CLOCK = re.compile(r"\d\d:\d\d:\d\d")
_EVIDENCE_LIMIT = 1_000
_ASK = "Ask the assistant"
_HINTS = {"rerun": "Types this job behind 'firstfault run', which checks its training and records values at a crash"}
_SEARCHING = "Still looking for code that fits this failure…"


class FixNotice(NamedTuple):
    """Where a fix that was made from the report stands."""

    text: str
    state: Literal["done", "unsaved", "partial", "unknown"] = "unknown"


def report_html(
    report: Report,
    nonce: str | None = None,
    subject: str | None = None,
    notices: Sequence[str] = (),
    applied: Sequence[FixNotice] = (),
    is_searching: bool = False,
    sequel: Sequel | None = None,
    can_rerun: bool = False,
) -> str:
    """Returns the report's page.

    With a nonce, links and buttons post `{action, ...}` to the editor. Without, they are plain text. `subject` says
    what was diagnosed, `notices` what else is known of it, and `applied` which fixes were made. `is_searching` says
    that suspects may yet come, and `sequel` what another run of the job showed.
    """
    controls = _Controls(live=nonce is not None)
    lead = words.leading_cause(report)
    cards = [_mistake(cause, number, controls, cause is not lead) for number, cause in enumerate(report.causes)]
    in_code = [
        [_fix_notice(notice, controls) for notice in applied],
        cards[:1] if lead else None,
        [_suspect(suspect, controls) for suspect in report.suspects],
        tag("p", _SEARCHING, class_="muted", role="status") if is_searching else None,
        [tag("p", prose(notice), class_="muted", role="status") for notice in notices],
    ]
    is_fixed = sequel is not None and sequel.tone == "fixed"
    offer = _offer_of_brief(controls) if words.is_cause_unknown(report) and not is_fixed else None
    masthead = _masthead(subject, controls, not offer, can_rerun)
    warnings = section("Warnings", cards[1:] if lead else cards)
    body = [masthead, header(report, sequel), offer, _sections(report, controls, in_code, warnings)]
    return page(f"firstfault: {words.headline(report)}", body, nonce)


class _Controls:
    def __init__(self, live: bool) -> None:
        self.live = live

    def button(self, label: str, action: str, style: str | None = None, **data: str | int | None) -> Markup | None:
        hint = _HINTS.get(action)
        attributes = {f"data_{name}": value for name, value in data.items()}
        return tag("button", label, class_=style, title=hint, data_action=action, **attributes) if self.live else None

    def link(self, file: str, number: int, action: str, **data: str | int | None) -> Markup:
        """Returns a link to a line of a file. In the editor a click finds the file, so its name is enough."""
        cell = f"cell {data['cell']}:" if data.get("cell") else ""
        label = f"{words.shorten(_telling_end(file) if self.live else file, 80)}:{cell}{number}"
        link = self.button(label, action, "link", line=number, **data) or tag("span", label, class_="link")
        return tag("span", link, title=file)

    def evidence(self, item: Evidence) -> Markup:
        return self.link(item.source, item.line, "evidence", source=item.source)


def _telling_end(file: str) -> str:
    """The file's name, with its folder where every rank or package has a file of that name."""
    path = PureWindowsPath(file)
    is_common = path.stem in ("stderr", "stdout", "error", "output", "__init__")
    return "/".join(path.parts[-2:]) if is_common else path.name or file


def _sections(report: Report, controls: _Controls, in_code: Content, warnings: Content) -> Iterator[Content]:
    """Yields the page's sections. The fix comes early: above an open terminal, only the first few lines are in view."""
    cause = words.leading_cause(report)
    where = [_frame(frame, controls) for frame in frames(cause)]
    has_origin = bool(cause and cause.origin)
    # A library's frame can wait, and so can the failing line, if there is one to change.
    first = [] if has_origin or report.suspects else where[:1]
    yield tag("section", first, in_code)
    has_patch = bool(report.suspects or (cause and cause.repair and cause.repair.diff))
    is_fix_early = bool(cause and not (has_patch or words.open_hypotheses(cause)))
    yield section("Observed", [tag("p", prose(sentence)) for sentence in (cause.observations if cause else ())])
    if cause and is_fix_early:
        yield section("Fix", listing("ol", map(prose, cause.fix)), block(cause.snippet))
    yield section("Why", explanation(report))
    yield section("Where", where[len(first) :])
    if cause:
        yield section(words.ALSO_BROKEN, [_link(use, note, controls) for use, note in words.also_broken(cause)])
        yield section("Evidence", _evidence(cause.evidence, controls))
    yield warnings
    yield _ranks(report, controls)
    plots = [picture for series in report.metrics if (picture := plot(series))]
    metrics = section("Metrics", tag("div", plots, class_="plots") if plots else None)
    advice = list(_advice(cause, controls, not is_fix_early)) if cause else []
    yield [metrics, advice] if cause and cause.category == "numerics" else [advice, metrics]
    yield section("Resume", [tag("p", prose(line)) for line in words.resume_lines(report)])
    yield section("To know more", listing("ul", map(_to_collect, words.still_to_collect(report))))
    yield section("Other jobs in the input", listing("ul", words.other_job_lines(report)))
    yield section("Notes", listing("ul", map(prose, report.notes)))
    if lines := words.alternative_lines(report):
        yield tag("details", tag("summary", "Ruled out"), listing("ul", map(prose, lines)))
    if cause and cause.traceback:
        yield tag("details", tag("summary", "Traceback"), block("\n".join(cause.traceback)))
    if facts := {**report.environment, **report.settings}:
        rows = [tag("tr", tag("th", name, scope="row"), tag("td", value)) for name, value in facts.items()]
        yield tag("details", tag("summary", "Versions and settings"), tag("table", rows))


def _offer_of_brief(controls: _Controls) -> Markup:
    ask = controls.button(_ASK, "ask", "primary")
    how = "You read the brief before it is sent." if ask else "`--format markdown` writes a brief for an assistant."
    return tag("div", ask, tag("span", prose(f"{words.CAUSE_UNKNOWN} {how}")), class_="row notice")


def _masthead(subject: str | None, controls: _Controls, with_ask: bool, can_rerun: bool) -> Markup | None:
    rerun = controls.button("Rerun with checks", "rerun") if can_rerun else None
    ask = controls.button(_ASK, "ask") if with_ask else None
    copy = controls.button("Copy as Markdown", "copy")
    name = tag("span", subject, class_="muted", title=subject)
    return tag("nav", name, tag("div", rerun, ask, copy)) if subject or copy else None


def _frame(frame: Location, controls: _Controls) -> Markup:
    link = controls.link(frame.path, frame.line, "open", path=frame.path)
    return tag("div", link, tag("span", words.place_detail(frame), class_="muted"), block((frame.code or "").strip()))


def _mistake(cause: Cause, number: int, controls: _Controls, is_further: bool) -> Markup | None:
    """Returns the card with the line to change, the patch, and the way from that line to the crash.

    That of a warning that `is_further` than the page's own subject says all of it.
    """
    way = words.way_from_origin(cause)
    if len(way) > 1 and cause.location and words.place(way[-1][0]) == words.place(cause.location):
        way.pop()  # the next section has the failing line
    links = [_link(place, note, controls) for place, note in way]
    if not (links or is_further):
        return None
    parts: list[Content] = [links[:1] or [_frame(frame, controls) for frame in frames(cause)[:1]]]
    if (repair := cause.repair) and repair.diff:
        where_to = cause.origin and {"path": cause.origin.local_path, "cell": cause.origin.cell}
        apply = controls.button("Apply", "apply", "primary", number=number, **where_to or {}) if repair.edits else None
        title = tag("div", apply, tag("strong", prose(repair.title)), class_="row action")
        parts += [title, diff_block(repair.diff, cause.origin.path if cause.origin else "")]
    elif cause.origin:
        parts.append(block((cause.origin.code or "").strip()))
    if not is_further:
        return tag("div", parts, links[1:], class_="card")
    heading = tag("p", tag("span", "warning", class_="chip tone"), " ", tag("strong", prose(cause.title)))
    why = [tag("p", prose(text)) for text in (*cause.observations, cause.explanation)]
    return tag("div", heading, parts, links[1:], why, listing("ol", map(prose, cause.fix)), class_="card warning")


def _link(place: Location, note: str, controls: _Controls) -> Markup:
    link = controls.link(place.path, place.line, "open", path=place.path, cell=place.cell)
    return tag("div", link, tag("span", prose(note)), class_="row")


def _evidence(items: Sequence[Evidence], controls: _Controls) -> Markup | None:
    rows = []
    for item in items:
        text = words.shorten(words.without_probe_margin(item.text), _EVIDENCE_LIMIT)
        rows.append(tag("div", controls.evidence(item), tag("code", text)))
    return tag("div", rows, class_="evidence") if rows else None


def _fix_notice(notice: FixNotice, controls: _Controls) -> Markup:
    save = [" ", controls.button("Save", "save")] if notice.state == "unsaved" else None
    return tag("p", prose(notice.text), save, class_=f"notice {notice.state}", role="status")


def _suspect(suspect: Suspect, controls: _Controls) -> Markup:
    finding = suspect.finding
    where: dict[str, str | int | None] = {"path": finding.path, "line": finding.line, "cell": finding.cell}
    standing = f"{'Confirmed' if suspect.proven else 'A suspect'}: {words.suspect_standing(suspect)}."
    parts: list[Content] = [
        tag(
            "div",
            controls.link(finding.path, finding.line, "open", path=finding.path, cell=finding.cell),
            tag("span", finding.rule, class_="chip"),
            tag("span", standing, class_="muted"),
            class_="row",
        ),
    ]
    verify = None
    if finding.fixes:
        fix = finding.fixes[0]
        apply = controls.button("Apply", "apply", "primary", rule=finding.rule, fix=fix.id, **where)
        can_be_run = fix.proof or not fix.edits  # a stored report has neither, and so cannot tell
        verify = controls.button("Verify this fix", "verify", None, **where) if can_be_run else None
        diff = diff_block(suspect.diff, finding.path) if suspect.diff else tag("p", words.NO_DIFF, class_="muted")
        parts += [tag("div", apply, tag("strong", prose(fix.title)), class_="row action"), diff]
    return tag("div", parts, tag("p", prose(finding.message)), verify, class_="card")


def _advice(cause: Cause, controls: _Controls, with_fix: bool) -> Iterator[Content]:
    checks = (
        [tag("strong", prose(item.title.rstrip(".")), ". "), prose(item.check)] for item in words.open_hypotheses(cause)
    )
    yield section("Could be, most likely first", listing("ol", checks))
    yield section("Fix", listing("ol", map(prose, cause.fix)), block(cause.snippet)) if with_fix else None
    if cause.verify:
        note = tag("span", prose(cause.verify_note or ""), class_="muted")
        command = None if PLACEHOLDER.fullmatch(cause.verify) else cause.verify  # as older reports have it
        button = controls.button("Verify in a terminal", "verify") if command else None
        yield section("Verify", block(command), tag("div", button, note, class_="row"))


def _ranks(report: Report, controls: _Controls) -> Markup | None:
    world = 1 + max((rank for group in report.timeline for rank in group.ranks), default=0)
    if world == 1:
        return section("Collateral", listing("ul", map(prose, words.collateral_lines(report))))
    fates = [_fate(group, controls) for group in report.timeline]
    return section("Ranks, from cause to effect", rank_grid(report.timeline, world), fates)


def _fate(group: RankGroup, controls: _Controls) -> Markup:
    clock = _CLOCK.search(group.time or "")
    return tag(
        "div",
        tag(
            "div",
            tag("strong", words.rank_list(group.ranks) or "rank unknown"),
            tag("span", words.ROLES[group.role], class_="chip tone"),
            clock and tag("span", clock[0], class_="muted", title=group.time),
            group.evidence and tag("span", controls.evidence(group.evidence), class_="end"),
            class_="row",
        ),
        tag("p", prose(group.title)),
        class_=f"fate {group.role}",
    )


def _to_collect(item: str) -> Content:
    first, _, commands = item.partition("\n")
    return [prose(first), block(commands)]
