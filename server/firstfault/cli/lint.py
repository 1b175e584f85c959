"""`firstfault lint`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import click

from firstfault_engine.errors import InputError

if TYPE_CHECKING:
    from firstfault.api.linting import KilledFix, Projects
    from firstfault_engine.model.findings import Finding, LintResult, Severity


Format = Literal["text", "json", "sarif", "github"]


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--format", "form", type=click.Choice(get_args(Format)), default="text", help="How to write the findings."
)
@click.option("--select", metavar="RULE,...", multiple=True, help="Run only these rules.")
@click.option("--ignore", metavar="RULE,...", multiple=True, help="Leave these rules out.")
@click.option("--fix", is_flag=True, help="Apply each warning's first safe fix.")
@click.option("--unsafe-fixes", is_flag=True, help="Let --fix and --diff change kernels, memory or dtypes.")
@click.option("--diff", is_flag=True, help="Print what --fix would change, and write nothing.")
@click.option("--assume-fp16", is_flag=True, help="Treat every module in PATH as halved.")
@click.option("--hints", is_flag=True, help="In text, list the hints too.")
@click.option("--no-cache", is_flag=True, help="Neither use nor store an earlier result.")
def lint(
    paths: tuple[Path, ...],
    form: Format,
    select: tuple[str, ...],
    ignore: tuple[str, ...],
    fix: bool,
    unsafe_fixes: bool,
    diff: bool,
    assume_fp16: bool,
    hints: bool,
    no_cache: bool,
) -> int:
    """Find and fix precision and training-loop bugs. Exits 0 without warnings, 1 with, 2 for unusable input.

    Each PATH is a file or a folder; the current one by default.
    """
    from firstfault.api.linting import Projects

    if diff and form != "text":
        raise InputError(f"--diff prints a diff, so it cannot go with --format {form}")
    projects = Projects(paths or [Path()], _names(select) if select else None, _names(ignore), assume_fp16)
    for killed in projects.killed_fixes(finish=fix and not diff):
        _warn(_about_killed(killed, is_finished=fix and not diff))
    if diff:
        result, changes = _fix(projects, unsafe_fixes, write=False)
    else:
        result = _fix(projects, unsafe_fixes, write=True)[0] if fix else _check(projects, form, hints, not no_cache)
        changes = False
        _write(result, form, hints)
    return int(changes or any(finding.severity == "warning" for finding in result.findings))


def _names(options: Sequence[str]) -> list[str]:
    return [name.strip() for option in options for name in option.split(",") if name.strip()]


def _about_killed(killed: KilledFix, is_finished: bool) -> str:
    from firstfault.render.paths import short_path

    if killed.is_foreign:
        return (
            f"{short_path(str(killed.journal))} tells of a half-written --fix in another copy of this project, and "
            "is not acted on; check the files that it names, then delete the .firstfault-* files"
        )
    names = ", ".join(short_path(str(file)) for file in killed.edited_since or killed.unwritten)
    lead = f"an earlier --fix was killed before it wrote {names}"
    if killed.edited_since:
        return f"{lead}, edited since; check that its changes to other files still fit"
    return f"{lead}; {'that is done now' if is_finished else 'run --fix to finish it'}"


def _warn(problem: str) -> None:
    from firstfault.render.words import printable

    print(f"firstfault: {printable(problem)}", file=sys.stderr)


def _check(projects: Projects, form: Format, hints: bool, use_cache: bool) -> LintResult:
    from firstfault.cli.progress import progress_bar

    lists_hints = form in ("json", "sarif") or (hints and form == "text")
    listed: tuple[Severity, ...] = ("warning", "hint") if lists_hints else ("warning",)
    fixes_of = () if form in ("github", "sarif") else listed
    with progress_bar("Checking") as progress:
        result = projects.lint(progress, fixes_of, use_cache, may_fork=True, lists_hints=lists_hints)
    return _usable(result)


def _fix(projects: Projects, unsafe: bool, write: bool) -> tuple[LintResult, bool]:
    """Returns what is left after the fixes, and whether there were any."""
    from firstfault.render.words import count

    result = projects.fix(unsafe, write)
    remaining = _usable(result.remaining)
    if not write:
        _write_diff("".join(file.diff for file in result.changed))
    fixed, files = count(result.fixed, "warning"), count(len(result.changed), "file")
    print(f"{'Fixed' if write else 'Would fix'} {fixed} in {files}.", file=sys.stderr)
    return remaining, bool(result.changed)


def _write_diff(diff: str) -> None:
    from firstfault.render.terminal import show

    if sys.stdout.isatty():
        styles = {"+": "green", "-": "red", "@": "cyan"}
        show([(line, styles.get(line[:1], ""))] for line in diff.splitlines())
    else:  # a patch, which must keep its line ends to apply
        sys.stdout.buffer.write(diff.encode(errors="surrogateescape"))


def _usable(result: LintResult) -> LintResult:
    """Names the files that were skipped. When that is all of them, there is no result to give."""
    from firstfault.render.paths import short_path

    problems = [f"{short_path(item.path)}: {item.reason}" for item in result.skipped]
    if len(problems) == 1 and not result.files:
        raise InputError(problems[0])
    for problem in problems:
        _warn(problem)
    if not result.files:
        raise InputError("no Python file or notebook could be checked")
    return result


def _write(result: LintResult, form: Format, hints: bool) -> None:
    from firstfault.render import findings as render
    from firstfault.render.paths import with_short_paths
    from firstfault.render.terminal import show, width

    findings = [with_short_paths(finding) for finding in result.findings]
    if form == "json":
        sys.stdout.write(render.findings_json(findings))
    elif form == "github":
        sys.stdout.write(render.findings_github(result.findings, _repository()))
    elif form == "sarif":
        from firstfault.api.explaining import lint_rules
        from firstfault.render.sarif import findings_sarif

        sys.stdout.write(findings_sarif(result, lint_rules(), _repository()))
    else:
        rows = render.findings_rows(findings, _source_line, width(), hints)
        show([*rows, *render.summary_rows(result, hints)])


def _repository() -> Path:
    """Returns the top of the git repository, from which GitHub looks for a file."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


def _source_line(finding: Finding) -> str:
    lines = _lines_of(finding.path, finding.cell)
    return lines[finding.line - 1].rstrip("\r\n") if finding.line <= len(lines) else ""


@lru_cache(maxsize=1)
def _lines_of(path: str, cell: int | None) -> list[str]:
    from firstfault.api.linting import source_lines

    return source_lines(Path(path), cell)
