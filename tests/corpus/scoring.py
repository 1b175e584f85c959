"""The labelled logs, the checks that a report on one must pass, and the snapshot that is kept of that report."""

import json
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import firstfault

FOLDER = Path(__file__).parent
MAX_FIX_LENGTH = 300  # a fix that lists everything is not advice


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    logs: Path
    label: dict

    @property
    def snapshot_path(self):
        return FOLDER / "snapshots" / self.group / f"{self.name}.json"


def own_cases():
    labels = sorted(FOLDER.glob("cases/*/*/case.json"))
    return [Case(path.parts[-3], path.parts[-2], path.parent / "logs", _read(path)) for path in labels]


def public_cases(folder):
    """The cases of the manifest. Their logs belong to others, and are kept outside the repository, in `folder`."""
    labels = map(json.loads, (FOLDER / "public.jsonl").read_text(encoding="utf-8").splitlines())
    return [Case("public", label["name"], folder / label["name"] / "logs", label) for label in labels]


def report_on(case):
    with _inside(case.logs):  # so that the report names files alike on every machine
        return firstfault.diagnose(["."]).model_dump(by_alias=True, mode="json")


def checks(case, report):
    """What the label asks for, by name, and whether the report has it."""
    label, cause = case.label, report["cause"] or {}
    results = {"verdict": report["verdict"] == label["verdict"]}
    if label["verdict"] == "failure":
        results["category"] = cause.get("category") in label["categories"]
    if label["rank"] is not None:
        results["rank"] = cause.get("rank") == label["rank"]
    if label["root_text"]:
        quoted = [each["text"] for each in cause.get("evidence", [])[:3]]
        results["evidence"] = any(words in text for words in label["root_text"] for text in quoted)
    return results


def has_real_fix(case, report):
    """Whether one of the first two fixes holds a word of the fix that worked."""
    fixes = report["cause"]["fix"] if report["cause"] else report["missing"]
    advice = " ".join(fix[:MAX_FIX_LENGTH] for fix in fixes[:2]).lower()
    return any(re.search(r"(?<![a-z])" * word[0].isalpha() + re.escape(word), advice) for word in case.label["fix_any"])


def snapshot(report):
    """The report as text, less what is long and only repeats the log or the catalogue."""
    kept = {**report, "metrics": [_outline(series) for series in report["metrics"]]}
    kept["excerpt"] = report["excerpt"] and sum(len(file["lines"]) for file in report["excerpt"]["files"])
    if cause := report["cause"]:
        hypotheses = [each["title"] for each in cause["hypotheses"]]
        kept["cause"] = {**cause, "traceback": len(cause["traceback"]), "hypotheses": hypotheses, "references": None}
    return json.dumps(_compact(kept), indent=1, ensure_ascii=False) + "\n"


def _outline(series):
    return f"{series['name']}: {len(series['points'])} points by {series['axis']}, bad from {series['first_bad_step']}"


def _compact(value):
    if isinstance(value, list):
        return str(value) if all(isinstance(each, int) for each in value) else [_compact(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"source", "line", "text"}:
        return f"{value['source']}:{value['line']}"
    return {name: _compact(each) for name, each in value.items() if each not in (None, [], {})}


def _read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@contextmanager
def _inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
