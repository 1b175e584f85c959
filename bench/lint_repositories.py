"""Lints real repositories with default settings: how many of their bugs it finds, and how many warnings are true.

    python bench/lint_repositories.py [bugs|popular] [--repos DIR] [--only TEXT]

lint_repositories.json lists bugs at the commit before their fix, and popular repositories with a label for each
warning (all model-labelled). It fails if lint does, if a warning has no label, or if under 85% of them are true.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

Row = dict[str, Any]

MANIFEST = Path(__file__).with_suffix(".json")
CACHE = user_cache_path("firstfault-bench")
FIRSTFAULT = Path(sys.executable).with_name("firstfault")  # `-m` would put the linted code on the import path
TRUE_AT_LEAST = 0.85
READ_BY_LINT = (".py", ".toml", ".yaml", ".yml", ".json", ".sh", ".txt", ".cfg", ".gitignore")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("bugs", "popular"), help="both if left out")
    parser.add_argument(
        "--repos",
        type=Path,
        default=CACHE / "repos",
        metavar="DIR",
        help="holds git directories, as DIR/owner+name/repo; what is missing is fetched from GitHub",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose name or set holds this")
    arguments = parser.parse_args()
    manifest = json.loads(MANIFEST.read_text())
    bugs, popular = (
        [row for row in manifest[part] if is_chosen(row, arguments.only) and arguments.part in (None, part)]
        for part in ("bugs", "popular")
    )
    if not bugs and not popular:
        parser.error(f"no name or set holds {arguments.only!r}")
    problems: list[str] = []
    if bugs:
        judge_bugs(bugs, arguments.repos, problems)
    if popular:
        judge_warnings(popular, manifest["labels"], arguments.repos, problems)
    for problem in problems:
        print(f"FAILED: {problem}")
    return 1 if problems else 0


def is_chosen(row: Row, text: str) -> bool:
    return text in row["name"] or text in row["set"]


def judge_bugs(bugs: list[Row], repos: Path, problems: list[str]) -> None:
    """A bug is found if a warning starts within its lines. A hint will do where no 16 bits are in view."""
    tallies: dict[str, list[bool]] = defaultdict(list)
    for bug in bugs:
        first, last = bug["lines"]
        there = [
            finding
            for finding in lint(bug, repos, problems)
            if finding["path"] == bug["path"] and first <= finding["line"] <= last
        ]
        is_found = any(finding["severity"] == "warning" or bug.get("hint_is_enough") for finding in there)
        said = ", ".join(sorted({f"{finding['rule']} {finding['severity']}" for finding in there}))
        print(f"{'found ' if is_found else 'missed'} {bug['name']} {said}".rstrip(), flush=True)
        tallies[bug["set"]].append(is_found)
        tallies[f"{bug['set']}, {bug['precision']}"].append(is_found)
    print_tallies(tallies, "bugs found")


def judge_warnings(popular: list[Row], labels: list[Row], repos: Path, problems: list[str]) -> None:
    """A warning with no label counts as false."""
    truths = {(label["repo"], label["path"], label["line"], label["rule"]): label["true"] for label in labels}
    tallies: dict[str, list[bool]] = defaultdict(list)
    sets: dict[str, list[bool]] = defaultdict(list)
    unlabelled = 0
    for row in popular:
        findings = lint(row, repos, problems)
        warnings = [finding for finding in findings if finding["severity"] == "warning"]
        print(f"{row['name']}: {len(warnings)} warnings, {len(findings) - len(warnings)} hints", flush=True)
        for warning in warnings:
            is_true = truths.get((row["repo"], warning["path"], warning["line"], warning["rule"]))
            tallies[warning["rule"]].append(bool(is_true))
            sets[row["set"]].append(bool(is_true))
            unlabelled += is_true is None
            if not is_true:
                label = "no label" if is_true is None else "false"
                print(f"  {label}: {warning['path']}:{warning['line']} {warning['rule']}", flush=True)
    print_tallies(tallies, "warnings true")
    print_tallies(sets, "warnings true")
    judged = [is_true for tally in tallies.values() for is_true in tally]
    if judged:
        share = sum(judged) / len(judged)
        print(f"{sum(judged)} of {len(judged)} warnings are true ({share:.0%}, model-labelled)")
        problems += [f"under {TRUE_AT_LEAST:.0%} of the warnings are true"] if share < TRUE_AT_LEAST else []
    problems += [f"{unlabelled} warnings have no label in {MANIFEST.name}"] if unlabelled else []


def print_tallies(tallies: dict[str, list[bool]], what: str) -> None:
    for name, tally in sorted(tallies.items()):
        print(f"{name}: {sum(tally)} of {len(tally)} {what}")


def lint(row: Row, repos: Path, problems: list[str]) -> list[Row]:
    """Returns the findings in a row's path. None are returned, and a problem is noted, if there is no answer."""
    command = [str(FIRSTFAULT), "lint", row["path"], "--no-cache", "--format", "json"]
    try:
        done = subprocess.run(command, cwd=checkout(row, repos), capture_output=True, check=False)
        if done.returncode not in (0, 1) or not done.stdout.strip():
            raise subprocess.CalledProcessError(done.returncode, command, stderr=done.stderr)
    except subprocess.CalledProcessError as error:
        problems.append(f"{row['name']}: {error.stderr.decode(errors='replace').strip()[-200:]}")
        return []
    findings: list[Row] = json.loads(done.stdout)
    return findings


def checkout(row: Row, repos: Path) -> Path:
    """Returns a folder with the files of a row's commit that lint may read."""
    name = row["repo"].replace("/", "+")
    target = CACHE / "checkouts" / row["commit"] / row["repo"].partition("/")[2]
    if target.exists():
        return target
    repository = repos.resolve() / name / "repo"
    if not repository.exists():
        subprocess.run(["git", "init", "--quiet", "--bare", str(repository)], capture_output=True, check=True)
    if git(repository, "cat-file", "--batch-check", stdin=row["commit"]).endswith(b"missing\n"):
        git(repository, "fetch", "--quiet", "--depth=1", f"https://github.com/{row['repo']}", row["commit"])
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # so that a run cut short leaves no half
        staged = Path(folder) / target.name
        (staged / ".git").mkdir(parents=True)  # marks the top of the project
        write_files(repository, row["commit"], staged)
        staged.rename(target)
    return target


def write_files(repository: Path, commit: str, target: Path) -> None:
    blobs = {}
    for entry in filter(None, git(repository, "ls-tree", "-rz", commit).decode().split("\0")):
        details, _, path = entry.partition("\t")
        mode, _, blob = details.split()
        if mode.startswith("100") and path.endswith(READ_BY_LINT):
            blobs[path] = blob
    contents = io.BytesIO(git(repository, "cat-file", "--batch", stdin="\n".join(blobs.values())))
    for path in blobs:
        size = contents.readline().split()[-1]
        if size != b"missing":  # a partial clone leaves out large files
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            (target / path).write_bytes(contents.read(int(size) + 1)[:-1])


def git(repository: Path, *arguments: str, stdin: str = "") -> bytes:
    command = ["git", "--git-dir", str(repository), *arguments]
    return subprocess.run(command, input=stdin.encode(), capture_output=True, check=True).stdout


if __name__ == "__main__":
    sys.exit(main())
