"""The engine names no catalogue entry: an id means nothing to it, though some signals are spelled like one."""

from pathlib import Path

import pytest

from catalogue.helpers import CATALOGUE
from firstfault_engine.catalogue.entries import Catalogue
from firstfault_engine.pipeline import diagnose
from firstfault_engine.readers.files.reading import read_paths, read_text

ROOT = Path(__file__).parents[2]
IDS = {entry.id for entry in CATALOGUE.entries}
SIGNALS = {match.signal for entry in CATALOGUE.entries for match in entry.match}
BY_SIGNAL = [entry for entry in CATALOGUE.entries if entry.sample and any(match.signal for match in entry.match)]


def renamed(name):
    """A suffix keeps the ids in their order, which settles ties."""
    return f"{name}-renamed" if name in IDS else name


RENAMED = Catalogue(
    [
        entry.model_copy(update={"id": renamed(entry.id), "consequence_of": list(map(renamed, entry.consequence_of))})
        for entry in CATALOGUE.entries
    ],
    CATALOGUE.frameworks,
    CATALOGUE.api_history,
)


def assert_only_the_ids_differ(read):
    report, other = (diagnose(read(), catalogue) for catalogue in (CATALOGUE, RENAMED))
    named = [each.id for each in (other.cause, *other.collateral, *other.alternatives) if each]
    assert IDS.isdisjoint(named)
    assert other.model_dump_json().replace("-renamed", "") == report.model_dump_json()


@pytest.mark.parametrize("entry", BY_SIGNAL, ids=lambda entry: entry.id)
def test_an_entry_that_matches_a_signal_can_be_renamed(entry):
    assert_only_the_ids_differ(lambda: read_text(entry.sample, "job.log", CATALOGUE.needles))


@pytest.mark.parametrize(
    "logs", sorted(ROOT.glob("tests/corpus/cases/injected/*/logs")), ids=lambda logs: logs.parent.name
)
def test_a_real_jobs_report_does_not_depend_on_ids(logs):
    assert_only_the_ids_differ(lambda: read_paths([logs], CATALOGUE.needles))


def test_the_engines_source_holds_no_id_but_as_a_signal():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("engine/firstfault_engine/**/*.py"))
    assert [name for name in IDS - SIGNALS if f'"{name}"' in source] == []
