"""Says where a diagnosis stands since its job ran again: in its row, on its page and on the lines that it marks."""

import time
from collections.abc import Iterator
from contextlib import suppress

from firstfault.api.history.reruns import is_live_finding
from firstfault.api.history.store import Record
from firstfault.api.session import Session
from firstfault.lsp.diagnosis.messages import Mark, Run, Tone
from firstfault.lsp.diagnosis.places import code_now
from firstfault.render import words
from firstfault.render.html.header import Sequel
from firstfault.render.reruns import label_of, said_of_earlier, said_of_later
from firstfault_engine.errors import InputError

_MARK_CHARACTERS = 100
_ROW_CHARACTERS = 60  # of a title, which the command follows
_TONES: dict[str, Tone] = {"fixed": "fixed", "new": "superseded", "avoided": "superseded"}


def tone_of(record: Record) -> Tone:
    report = record.report
    if record.outcome and record.outcome.kind in _TONES:
        return _TONES[record.outcome.kind]
    if report.verdict == "no-failure" and report.warnings:
        return "warning"
    if not record.is_bad and record.as_rerun and record.as_rerun.kind != "fixed":
        return "superseded"
    return report.verdict


def sequel_of(record: Record) -> Sequel | None:
    if outcome := record.outcome:
        text = said_of_earlier(outcome, when(outcome.time))
        if outcome.kind == "fixed" and record.report.cause and any(map(is_live_finding, record.report.warnings)):
            text += " That says nothing of the warnings below."
        return Sequel(label_of(outcome), text, tone_of(record))
    later = record.as_rerun
    return Sequel(label_of(later, True), said_of_later(later), tone_of(record)) if later else None


def row_of(record: Record, more: list[str]) -> Run:
    """`more` are further lines for its tooltip. The time leads, since a narrow sidebar cuts the row's end."""
    report, sequel = record.report, sequel_of(record)
    title = words.shorten(words.plain_headline(report), _ROW_CHARACTERS)
    if sequel and not record.is_bad:
        title = sequel.label
    elif record.outcome and record.outcome.kind in _TONES:
        title = f"{label_of(record.outcome)}: {title}"
    elif record.as_rerun and record.as_rerun.kind in ("same", "new"):
        title = f"{record.as_rerun.kind.capitalize()}: {title}"
    lead = words.leading_cause(report)
    facts = " · ".join([words.badge(report), *(words.who_and_when(lead) if lead else [])])
    folder, name = record.job
    return Run(
        id=record.id,
        label=f"{when(record.time).removesuffix(' today')} · {title}",
        description=record.subject,
        detail="\n".join([facts, record.subject, *([sequel.text.replace("`", "")] if sequel else []), *more]),
        group=tone_of(record),
        job=words.shorten(name, 120),
        folder=str(folder or ""),
        can_rerun=record.rerun_command is not None,
    )


def marks_of(session: Session, record: Record, has_fixes: bool) -> Iterator[Mark]:
    """Yields each cause's line to change, or else its failing one, where that is now.

    A line that has been edited, or fixed from the report, is marked again only once a rerun has passed.
    """
    report, standing = record.report, tone_of(record)
    for cause in report.causes:
        is_settled = report.cause is None or cause is report.cause
        tone: Tone = "failure" if cause is report.cause else "warning"
        title = cause.title.replace("`", "")
        if is_settled and record.outcome and record.outcome.kind in _TONES:
            tone, title = standing, f"{label_of(record.outcome)}: {title}"
        with suppress(InputError):
            if (frame := cause.origin or cause.location) and frame.line >= 1:
                place, is_edited = code_now(session, record, frame)
                if tone == "fixed" or not (is_edited or (has_fixes and cause is report.cause)):
                    message = words.shorten(words.printable(" ".join(title.split())), _MARK_CHARACTERS)
                    yield Mark(path=place.path, line=place.line, cell=place.cell, message=message, tone=tone)


def when(seconds: float) -> str:
    moment = time.localtime(seconds)
    if moment[:3] == time.localtime()[:3]:
        return time.strftime("%H:%M today", moment)
    return f"{moment.tm_mday} {time.strftime('%b, %H:%M', moment)}"
