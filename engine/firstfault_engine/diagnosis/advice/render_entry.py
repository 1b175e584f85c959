"""Chooses an entry's advice for one job, and fills in its slots."""

from collections.abc import Mapping
from typing import NamedTuple

from firstfault_engine.catalogue.conditions import holds
from firstfault_engine.catalogue.templates import fill, fill_command, outline
from firstfault_engine.diagnosis.advice.commands import fix_for_interpreter, for_interpreter
from firstfault_engine.diagnosis.advice.derived_facts import advice_facts
from firstfault_engine.diagnosis.advice.fixes import choose_fixes
from firstfault_engine.diagnosis.advice.shell_syntax import advice_for_shell, command_for_shell, snippet_for_shell
from firstfault_engine.diagnosis.advice.terms import Terms
from firstfault_engine.model.entry import Entry
from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.report import Hypothesis
from firstfault_engine.readers.tracebacks.error_facts import error_facts
from firstfault_engine.readers.tracebacks.meanings import guess_meaning

_PLAIN_RERUN = "It should get past the place where it failed."


class Advised(NamedTuple):
    title: str
    explanation: str
    fix: list[str]
    snippet: str | None
    hypotheses: list[Hypothesis]
    verify: str | None
    verify_note: str | None
    confirm: str | None


def advise(entry: Entry, facts: Mapping[str, str], frameworks: Frameworks | None = None) -> Advised:
    """`facts` are the job's, with the event's own and the named groups of the match on top.

    With no `frameworks`, nothing is known of what advice needs, and the entry's own conditions alone choose.
    """
    frameworks = frameworks or Frameworks()
    facts = {**error_facts(facts, frameworks), **facts}
    is_unknown = any(match.signal in ("unknown-exception", "logged-error") for match in entry.match)
    meaning, meant = guess_meaning(facts, frameworks) if is_unknown else (None, {})
    facts |= meant
    facts |= advice_facts(facts, frameworks)
    terms = Terms(facts, entry.category, frameworks)
    details = [fill(detail.text, facts) for detail in entry.detail if holds(detail.when, facts)]
    fixes = choose_fixes(entry, facts, terms, frameworks, meaning)
    snippet = next((fix.snippet for fix in fixes if fix.snippet), None)
    verify = _verification(entry, facts, terms)
    note = _PLAIN_RERUN if terms.drops_setting(entry.verify or "") else entry.verify_note
    confirm = terms.prose(entry.confirm)
    return Advised(
        title=outline(entry.title, facts),
        explanation=" ".join([outline(entry.mechanism, facts).strip(), *filter(None, details)]),
        fix=[advice_for_shell(fix_for_interpreter(fix.text, facts), facts) for fix in fixes],
        snippet=snippet and snippet_for_shell(for_interpreter(snippet, facts), facts),
        hypotheses=_hypotheses(entry, facts, terms),
        verify=verify,
        verify_note=outline(note, facts) if verify and note else None,
        confirm=confirm and advice_for_shell(confirm, facts),
    )


def _hypotheses(entry: Entry, facts: Mapping[str, str], terms: Terms) -> list[Hypothesis]:
    """Those that can hold for the job and can be checked there."""
    hypotheses = []
    for each in (each for each in entry.hypotheses if holds(each.when, facts)):
        title, check = terms.prose(outline(each.title, facts)), terms.prose(outline(each.check, facts))
        if title and check:
            hypotheses.append(Hypothesis(title=title, check=advice_for_shell(check, facts), id=each.id))
    return hypotheses


def _verification(entry: Entry, facts: Mapping[str, str], terms: Terms) -> str | None:
    # The template is rewritten, and never the job's own command.
    if not (template := entry.verify and terms.command(entry.verify)):
        return None
    slots = {name: f"{{{{{name}}}}}" for name in ("command.python", "command.pip", "command.install")}
    if facts.get("python") and not facts.get("notebook"):
        template = for_interpreter(template, slots)
    return command_for_shell(fill_command(template, facts), facts)
