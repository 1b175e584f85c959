"""Every entry is complete, points at things that exist, and is cheap to match."""

import re
import shlex
from collections import Counter
from typing import get_args

import pytest

from catalogue.helpers import CATALOGUE, each_entry, report_on
from firstfault_engine.catalogue.patterns import pattern_problem, search_near
from firstfault_engine.diagnosis.advice.render_entry import advise
from firstfault_engine.model.report import Category
from firstfault_rules.failures import CATALOGUE_FOLDER
from firstfault_rules.lint_rules import load_rules

IDS = {entry.id for entry in CATALOGUE.entries}
CATEGORIES = set(get_args(Category))
UNRECOGNISED = {"unknown-exception", "logged-error"}  # they report an error as it stands, and invent no fix
HOSTILE_LENGTH = 200_000
HOSTILE_RUNS = ("a", "1", " ", "1.", "/", "([", "'", "a: ")


def test_there_are_150_causes_and_none_of_the_categories_is_empty():
    causes = [entry for entry in CATALOGUE.entries if entry.role == "cause"]
    assert len(causes) >= 150
    assert {entry.category for entry in causes} == CATEGORIES


def test_no_two_entries_share_a_title_or_an_unconditional_match():
    titles = Counter(entry.title for entry in CATALOGUE.entries)
    matches = Counter(
        claim
        for entry in CATALOGUE.entries
        for claim in {
            (match.text or match.signal, entry.priority)
            for match in entry.match
            if not (match.when or match.frame or match.unless) and (match.pattern or "|$").endswith("|$")
        }
    )
    assert [name for name, count in (titles + matches).items() if count > 1] == []


@each_entry
def test_the_file_is_named_after_the_entry(entry):
    assert (CATALOGUE_FOLDER / entry.category / f"{entry.id}.toml").is_file()


@each_entry
def test_the_entry_is_complete(entry):
    required = ["mechanism", "symptoms", "references"]
    if entry.role != "noise":
        required += ["confirm", "related"]
    if entry.role == "cause" and entry.id not in UNRECOGNISED:
        required += ["fix", "verify"]
    assert [field for field in required if not getattr(entry, field)] == []
    assert all(reference.startswith("https://") for reference in entry.references)


@each_entry
def test_what_the_entry_names_exists(entry):
    assert set(entry.related) <= IDS - {entry.id}
    assert {hypothesis.id for hypothesis in entry.hypotheses if hypothesis.id} <= IDS
    assert set(entry.consequence_of) <= IDS | CATEGORIES


def test_the_lint_rules_that_entries_name_exist():
    named = {name for entry in CATALOGUE.entries for name in entry.lint_rules}
    assert named - {rule.name for rule in load_rules()} == set()


@each_entry
def test_advice_reads_whole_when_the_log_gives_no_facts(entry):
    advised = advise(entry, {})
    assert "{{" not in repr(advised)
    for text in (entry.title, entry.mechanism, entry.verify or "", entry.verify_note or ""):
        assert not re.findall(r"\{\{[\w.]+\}\}", text), "a slot that cannot be left out needs a fallback"
    if advised.verify:
        assert shlex.split(advised.verify)


@each_entry
def test_no_literal_holds_a_source_line_number(entry):
    assert [match.text for match in entry.match if re.search(r"\.(?:cpp|cc|cu|h|py):\d", match.text or "")] == []


@pytest.mark.timeout(60)  # a kill switch: one quadratic pattern would take many minutes
@each_entry
def test_patterns_stay_linear_on_long_hostile_lines(entry):
    for pattern, literal in {(match.pattern, match.text or "") for match in entry.match if match.pattern}:
        assert pattern_problem(pattern) is None
        for run in (*HOSTILE_RUNS, literal or "nan"):
            padding = run * (HOSTILE_LENGTH // len(run))
            groups = search_near(pattern, literal, padding + literal + padding) or {}
            assert all(len(value) < HOSTILE_LENGTH // 10 for value in groups.values())


@pytest.mark.timeout(120)
@pytest.mark.parametrize("run", HOSTILE_RUNS)
def test_a_long_line_of_every_literal_gets_through_the_pipeline(run):
    literals = sorted({match.text for entry in CATALOGUE.entries for match in entry.match if match.text})
    message = (run * 200).join(literals)
    report = report_on(
        f'Traceback (most recent call last):\n  File "train.py", line 1, in f\nRuntimeError: {message}\n'
    )
    assert report.shows_trouble
