"""The built-in catalogue, and a log's way through the real pipeline."""

import pytest

from firstfault_engine.model.report import Report
from firstfault_engine.pipeline import diagnose
from firstfault_engine.readers.files.reading import read_text
from firstfault_rules.failures import load_catalogue

CATALOGUE = load_catalogue()

each_entry = pytest.mark.parametrize("entry", CATALOGUE.entries, ids=lambda entry: entry.id)
# The others are shown only by a checkpoint's tensors: see reading/test_checkpoints.py.
each_sampled_entry = pytest.mark.parametrize(
    "entry", [entry for entry in CATALOGUE.entries if entry.sample], ids=lambda entry: entry.id
)


def report_on(log: str) -> Report:
    return diagnose(read_text(log, "job.log", CATALOGUE.needles), CATALOGUE)


def cause_id(report: Report) -> str | None:
    return report.cause.id if report.cause else None
