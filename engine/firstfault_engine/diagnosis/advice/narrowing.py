"""Puts the advice of a finished cause to what is learnt later, such as from its source."""

from collections.abc import Mapping

from firstfault_engine.diagnosis.advice.terms import Terms
from firstfault_engine.model.entry import Entry, SourceSign
from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.report import Cause, Hypothesis, Report


def narrow_advice(report: Report, facts: Mapping[str, str], frameworks: Frameworks) -> None:
    """Changes `report` in place. What the log settled is in its words already, so only `facts` are tested."""
    if (cause := report.cause) is None:
        return
    terms = Terms({**facts, "message": cause.error or ""}, cause.category, frameworks, is_partial=True)
    cause.fix = [text for fix in cause.fix if (text := terms.prose(fix))] or cause.fix
    report.missing = [text for item in report.missing if (text := terms.prose(item))]
    cause.snippet = cause.snippet and terms.snippet(cause.snippet)
    cause.hypotheses = [
        Hypothesis(title=title, check=check, id=each.id)
        for each in cause.hypotheses
        if (title := terms.prose(each.title)) and (check := terms.prose(each.check))
    ]


def promote_advice(cause: Cause, entry: Entry, sign: SourceSign, seen: str) -> None:
    """Puts first what the entry says is likeliest with that sign, unless the log rules it out. `seen` says where."""
    favoured = {each.id for each in entry.hypotheses if each.first_if == sign}
    guess = next((each for each in cause.hypotheses if each.id in favoured), None)
    if guess and seen not in guess.check:
        guess.check = f"{seen} {guess.check}"
        cause.hypotheses.sort(key=lambda each: each is not guess)
        starts = tuple(fix.text.partition("{{")[0] for fix in entry.fix if fix.first_if == sign)
        cause.fix.sort(key=lambda fix: not fix.startswith(starts))
