"""Every entry's own sample and near misses, through the real pipeline."""

import pytest

from catalogue.helpers import CATALOGUE, cause_id, each_sampled_entry, report_on

NEAR_MISSES = [
    pytest.param(entry, log, id=f"{entry.id}-{number}")
    for entry in CATALOGUE.entries
    for number, log in enumerate(entry.near_misses)
]


@each_sampled_entry
def test_the_sample_gives_its_own_entry(entry):
    report = report_on(entry.sample)
    if entry.category == "training" and report.cause is None:  # it may be meant
        assert (report.verdict, [warning.id for warning in report.warnings]) == ("no-failure", [entry.id])
        assert report.warnings[0].fix
    elif entry.role == "cause":
        assert (report.verdict, cause_id(report)) == ("failure", entry.id)
        assert report.cause.evidence
        assert report.cause.fix or not entry.fix
    elif entry.role == "noise":
        assert not report.shows_trouble
        assert any(match.text in entry.sample for match in entry.match if match.text)
    else:
        assert report.shows_trouble
        assert cause_id(report) != entry.id
        assert entry.id in [symptom.id for symptom in report.collateral]


@each_sampled_entry
def test_no_unfilled_template_reaches_the_report(entry):
    assert "{{" not in report_on(entry.sample).model_dump_json()


@pytest.mark.parametrize(("entry", "log"), NEAR_MISSES)
def test_a_near_miss_does_not_give_the_entry(entry, log):
    report = report_on(log)
    if entry.role == "noise":
        assert report.shows_trouble
    else:
        assert entry.id not in [each.id for each in (*report.causes, *report.collateral)]
