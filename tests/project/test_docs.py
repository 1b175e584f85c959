"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import firstfault
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.diagnosis import diagnose
from firstfault_engine.readers import runs
from firstfault_engine.settings import Settings, load_settings
from firstfault_rules.lint_rules import load_rules

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)
    return [(language, text) for language, text in found if language in languages]


def sessions(page):
    """Each command in the page's console blocks, with the output that is shown for it."""
    return [step for _, text in blocks(page, "console") for step in re.split(r"^\$ ", text, flags=re.M)[1:]]


def shell(command, folder):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "120"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return subprocess.run(["bash", "-c", command], cwd=folder, env=env, check=False, **options)


@pytest.mark.parametrize("page", ["docs/getting-started.md", "docs/cli.md"])
def test_console_sessions_print_what_they_show(page, tmp_path):
    folder = tmp_path
    for _, script in blocks(page, "sh"):
        folder = shell(f"set -e\n{script}pwd", folder).stdout.strip()
    for _, program in blocks(page, "python"):  # its first line is a comment with the file's name
        Path(folder, program.split()[1]).write_text(program)
    assert sessions(page)
    for step in sessions(page):
        command, _, shown = step.partition("\n")
        printed = shell(command, folder).stdout
        parts = re.split(r"\n?^\.\.\.\n|\.\.\.", shown, flags=re.M)  # dots stand for anything, or nothing
        assert re.fullmatch(".*".join(map(re.escape, parts)), printed, re.S), f"{command}\n{printed}"


def test_the_readme_shows_only_output_that_getting_started_runs():
    whole = {command: shown for command, *shown in map(str.splitlines, sessions("docs/getting-started.md"))}
    assert sessions("README.md")
    for command, *shown in map(str.splitlines, sessions("README.md")):
        assert set(shown) <= set(whole[command])


def test_the_python_example_runs():
    [(_, example)] = blocks("docs/python-api.md", "python")
    names = {}
    exec(example, names)
    assert names["finding"].severity == "warning"


def contributed(name):
    """What the example in CONTRIBUTING.md that defines `name` defines."""
    [example] = [text for _, text in blocks("CONTRIBUTING.md", "python") if name in text]
    names = {}
    exec(example, names)
    return names


def test_the_example_reader_and_analyzer_are_all_that_new_evidence_takes(monkeypatch):
    log = "step 1 loss 2.5\nmonitor: no heartbeat from rank 3\n"
    assert firstfault.diagnose_text(log).cause is None
    names = contributed("read_heartbeats")
    monkeypatch.setattr(runs, "READERS", (*runs.READERS, names["read_heartbeats"]))
    monkeypatch.setattr(diagnose, "ANALYZERS", (*diagnose.ANALYZERS, names["missed_heartbeats"]))
    cause = firstfault.diagnose_text(log).cause
    assert (cause.id, cause.rank) == ("rank-silent", 3)
    assert firstfault.diagnose_text(log + "step 2 loss 2.4\n").verdict == "no-failure"


def test_the_example_rule_tells_its_bad_example_from_its_good_one(tmp_path):
    names = contributed("RULE")
    (tmp_path / "bad.py").write_text(names["RULE"].bad)
    (tmp_path / "good.py").write_text(names["RULE"].good)
    findings = Linter(tmp_path, [names["RULE"]], Settings()).lint_paths([tmp_path]).findings
    assert [(Path(finding.path).name, finding.severity) for finding in findings] == [("bad.py", "warning")]


def test_the_example_settings_are_valid(tmp_path):
    [(_, example)] = blocks("docs/lint.md", "toml")
    (tmp_path / "pyproject.toml").write_text(example)
    settings = load_settings(tmp_path)
    Linter(tmp_path, load_rules(), settings)  # refuses a rule that does not exist
    assert settings.per_file_ignores


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["pages"]()
    stale = [path.name for path, text in pages if not path.exists() or path.read_text(encoding="utf-8") != text]
    assert stale == [], "run python scripts/generate_docs.py"
