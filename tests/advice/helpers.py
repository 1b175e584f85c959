"""A log's way through the real reader, to its facts or to its report."""

from dataclasses import replace
from functools import cache

from firstfault_engine.catalogue.matching import Matcher
from firstfault_engine.diagnosis.advice.derived_facts import advice_facts
from firstfault_engine.diagnosis.advice.render_entry import advise
from firstfault_engine.diagnosis.context import Context
from firstfault_engine.model.report import Cause
from firstfault_engine.model.run import Profile
from firstfault_engine.pipeline import diagnose
from firstfault_engine.readers.files.reading import read_text
from firstfault_engine.readers.profile.facts import job_facts
from firstfault_engine.readers.runs import read_runs
from firstfault_rules.failures import load_catalogue


def facts_of(log: str, command: str | None = None) -> Profile:
    catalogue = load_catalogue()
    job = job_facts(read_text(log, "job.log", catalogue.needles).lines, catalogue.frameworks, command)
    return replace(job, facts=job.facts | advice_facts(job.facts, catalogue.frameworks))


def cause_of(log: str, catalogue=None) -> Cause:
    catalogue = catalogue or load_catalogue()
    report = diagnose(read_text(log, "job.log", catalogue.needles), catalogue)
    assert report.cause, report
    return report.cause


def traceback_of(error: str, *functions: str) -> str:
    frames = [f'  File "/workspace/train.py", line 7, in {name}\n    run()\n' for name in ("<module>", *functions)]
    return f"Traceback (most recent call last):\n{''.join(frames)}{error}\n"


def failure_facts(entry) -> dict[str, str]:
    """The facts of the job in an entry's sample, with those of its failure."""
    catalogue = load_catalogue()
    run = read_runs(read_text(entry.sample or "started", "job.log", catalogue.needles), catalogue.frameworks)[0]
    event = next((each for each in Context(run, _matcher()).every_event if each.entry is entry), None)
    return run.profile.facts | (event.facts if event else {})


def advice_for(entry, facts):
    return advise(entry, facts, load_catalogue().frameworks)


@cache
def _matcher() -> Matcher:
    return Matcher(load_catalogue())
