"""Chooses and orders the fixes that one job's owner can follow."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from firstfault_engine.catalogue.conditions import holds
from firstfault_engine.catalogue.templates import fill
from firstfault_engine.diagnosis.advice.terms import Terms
from firstfault_engine.model.entry import Advice, Entry
from firstfault_engine.model.framework import Frameworks, Meaning

MAX_FIXES = 4  # the report must fit one screen; an entry lists its fixes best first

_CHANGES_VERSIONS = r"`([^`]*\b(?:install (?:-U|-r|\S+[<=>])[^`]*|pull))`"


class Fix(NamedTuple):
    text: str
    snippet: str | None
    edits_others_code: bool


def choose_fixes(
    entry: Entry, facts: Mapping[str, str], terms: Terms, frameworks: Frameworks, meaning: Meaning | None
) -> list[Fix]:
    """The entry's fixes that apply, and the general ones where those are a guess or cannot be followed.

    Who runs another's application gets flags, files and versions first, and at most one edit to its code.
    """
    used = frameworks.used_by(facts)
    listed = (meaning.fixes + each.fixes if meaning and meaning in each.meanings else each.fixes for each in used)
    general = _applicable((fix for fixes in listed for fix in fixes), facts, terms)
    own = list(_applicable(entry.fix, facts, terms))
    if entry.catch_all or (not own and entry.role == "cause"):
        own = [*general, *own]
    if edits := [fix for fix in own if fix.edits_others_code]:
        others = [fix for fix in own if not fix.edits_others_code]
        spare = list(general) if entry.role == "cause" else []
        own = [*(others or spare[:1]), edits[0], *spare]
    if not own and entry.fix and entry.role == "cause":  # the way to be sure is all that is left
        own = list(_applicable([Advice(text=entry.confirm)], facts, terms))
    own = _distinct(own)
    if (entry.catch_all or entry.any_code) and not any(re.search(_CHANGES_VERSIONS, fix.text) for fix in own[:2]):
        own[1:1] = list(_applicable((fix for each in used for fix in each.runner_fixes), facts, terms))[:1]
    return _distinct(own)[:MAX_FIXES]


def _distinct(fixes: list[Fix]) -> list[Fix]:
    """Without those that repeat an earlier one, or whose commands to change versions have all been given."""
    kept: list[Fix] = []
    given: set[str] = set()
    for fix in fixes:
        if not (actions := set(re.findall(_CHANGES_VERSIONS, fix.text)) or {fix.text}) <= given:
            kept.append(fix)
            given |= actions
    return kept


def _applicable(fixes: Iterable[Advice], facts: Mapping[str, str], terms: Terms) -> Iterator[Fix]:
    is_others = facts.get("wrote_code") == "false"
    for fix in fixes:
        if holds(fix.when, facts) and (filled := fill(fix.text, facts)) and (text := terms.prose(filled)):
            is_edit = is_others and (terms.edits_code(text) if fix.edits_code is None else fix.edits_code)
            snippet = _snippet(fix, facts)
            if snippet and is_others and terms.edits_code(snippet):
                snippet = None
            yield Fix(text, snippet and terms.snippet(snippet), is_edit)


def _snippet(fix: Advice, facts: Mapping[str, str]) -> str | None:
    """The application's snippet, else the outermost stack's, else that of something else in use, else the default."""
    used = [name for name in fix.snippets if f"uses.{name}" in facts]
    for name in (facts.get("application", ""), facts.get("stack", ""), *used, "default"):
        if name in fix.snippets:
            return fill(fix.snippets[name].strip("\n"), facts)
    return None
