"""The top of a report's page: what went wrong, and what has come of it."""

from typing import NamedTuple

from firstfault.render import words
from firstfault.render.html.page import Markup, block, prose, tag
from firstfault_engine.model.report import Report

_ERROR_CHARACTERS = 240  # more would push the fix out of view


class Sequel(NamedTuple):
    """What another run of the job showed."""

    label: str
    text: str
    tone: str  # the header's class


def header(report: Report, sequel: Sequel | None) -> Markup:
    """A cause's explanation is left to `explanation`, so that the line and its fix come first."""
    lead = words.leading_cause(report)
    is_warning = lead is not None and lead is not report.cause
    badge = f"warning · {lead.category}" if lead and is_warning else words.badge(report)
    error = words.own_words(lead) if lead else None
    chips = [
        sequel and tag("span", sequel.label, class_="chip filled"),
        tag("span", badge, class_="chip" if sequel else "chip tone"),
        [tag("span", fact, class_="chip") for fact in (words.who_and_when(lead) if lead else [])],
    ]
    return tag(
        "header",
        tag("div", chips, class_="row"),
        tag("h1", prose(lead.title if lead else words.headline(report))),
        sequel and tag("p", prose(sequel.text), class_="sequel", role="status"),
        block(error and words.shorten(error, _ERROR_CHARACTERS)),
        None if lead else tag("p", prose(words.summary(report))),
        report.comparison and tag("p", tag("strong", words.COMPARISONS[report.comparison])),
        class_=sequel.tone if sequel else "warning" if is_warning else report.verdict,
    )


def explanation(report: Report) -> list[Markup | None]:
    if (lead := words.leading_cause(report)) is None:
        return []
    error = words.own_words(lead) or ""
    return [block(error) if len(error) > _ERROR_CHARACTERS else None, tag("p", prose(lead.explanation))]
