"""What has been released keeps working: interfaces are only added to, and stored files still open whole."""

import inspect
import json
from pathlib import Path

import jsonschema
import pytest

import firstfault as api
import firstfault_probe
from firstfault.api.history.store import Record
from firstfault.cli.app import app
from firstfault_engine.model.entry import Entry
from firstfault_engine.settings import Settings, load_settings
from firstfault_rules.failures import load_catalogue
from firstfault_rules.lint_rules import load_rules

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("stored")


def interfaces():
    manifest = json.loads((ROOT / "package.json").read_text())["contributes"]
    models = {"report": api.Report, "finding": api.Finding, "settings": Settings, "catalogue entry": Entry}
    return {
        "flags": [
            f"{name} {flag}"
            for name, command in app.commands.items()
            for parameter in command.params
            for flag in parameter.opts
            if flag.startswith("-")
        ],
        "python": [
            f"{package.__name__}.{name}{_signature(getattr(package, name))}"
            for package in (api, firstfault_probe)
            for name in package.__all__
        ],
        **{name: _fields(model) for name, model in models.items()},
        "rules": [rule.name for rule in load_rules()],
        "editor commands": [command["command"] for command in manifest["commands"]],
        "editor settings": list(manifest["configuration"]["properties"]),
    }


def _signature(member):
    if not inspect.isfunction(member):
        return ""
    signature = inspect.signature(member)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def _fields(model):
    schema = model.model_json_schema(mode="serialization")
    parts = {"": schema, **{f"{name}.": part for name, part in schema.get("$defs", {}).items()}}
    return [prefix + field for prefix, part in parts.items() for field in part["properties"]]


def test_the_interfaces_are_those_that_are_listed():
    assert interfaces() == json.loads(Path(__file__).with_name("interfaces.json").read_text())


def test_reports_follow_the_published_schema(firstfault, sample_project):
    report = json.loads(firstfault("diagnose", ".", "--source", ".", "--format", "json", cwd=sample_project).stdout)
    assert report["suspects"]
    jsonschema.validate(report, json.loads((ROOT / "docs/report.schema.json").read_text()))


@pytest.mark.parametrize("name", ["history-1.json", "history-1-origin.json", "history-1-rerun.json"])
def test_stored_history_opens_whole(name):
    stored = (STORED / name).read_text()
    record = Record.model_validate_json(stored)
    assert record.model_dump(mode="json", by_alias=True, exclude_unset=True) == json.loads(stored)


def test_stored_settings_and_entries_open_whole():
    settings = load_settings(STORED / "project-1")
    assert settings.model_dump(exclude_unset=True) == {
        "select": ["attention-overflow", "layernorm-half"],
        "ignore": ["layernorm-half"],
        "exclude": ["third_party/"],
        "per_file_ignores": {"tests/*": ["attention-overflow"]},
        "assume_fp16": True,
        "catalogue": ["failures"],
    }
    entry = load_catalogue([STORED / "project-1" / "failures"]).get("shard-lease-expired")
    assert (entry.match[0].text, len(entry.fix)) == ("LeaseExpired", 2)
