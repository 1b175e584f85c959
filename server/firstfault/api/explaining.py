"""Looks up the known failures and the lint rules."""

from pathlib import Path

from firstfault.api.catalogue import project_catalogue
from firstfault_engine.analysis.rule import Rule
from firstfault_engine.model.entry import Entry
from firstfault_rules.lint_rules import load_rules


def lint_rules() -> list[Rule]:
    """Returns every rule, in the order of their names."""
    return load_rules()


def all_topics() -> list[Entry | Rule]:
    """Returns every failure, by category, and then every rule."""
    return [*sorted(project_catalogue().entries, key=lambda entry: (entry.category, entry.id)), *load_rules()]


def topics_named(name: str, source: Path | None = None) -> list[Entry | Rule]:
    """Returns the failure and the rule of this name: a failure and the rule that foresees it may share one."""
    catalogue = project_catalogue(source)
    entry = catalogue.get(name) or catalogue.titled(name)
    return [*([entry] if entry else []), *(rule for rule in load_rules() if rule.name == name)]


def search_topics(query: str, source: Path | None = None) -> list[Entry | Rule]:
    """Returns the rules and then the failures that fit some words or a pasted message."""
    words = query.lower().split()
    rules = [rule for rule in load_rules() if all(word in f"{rule.name} {rule.summary}".lower() for word in words)]
    return [*rules, *project_catalogue(source).search(query)]
