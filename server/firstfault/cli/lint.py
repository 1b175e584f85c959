"""`firstfault lint`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from firstfault_engine.errors import InputError

if TYPE_CHECKING:
    from firstfault.api.linting import KilledFix, Projects
    from firstfault_engine.model.findings import Finding, LintResult, Severity


class Format(str, Enum):
    text = "text"
    json = "json"
    sarif = "sarif"
    github = "github"


def lint(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH", help="Files and folders; the current one by default.")
    ] = None,
    output_format: Annotated[Format, typer.Option("--format", help="How to write the findings.")] = Format.text,
    select: Annotated[list[str] | None, typer.Option(metavar="RULE,...", help="Run only these rules.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="RULE,...", help="Leave these rules out.")] = None,
    fix: Annotated[bool, typer.Option("--fix", help="Apply each warning's first safe fix.")] = False,
    unsafe_fixes: Annotated[
        bool, typer.Option("--unsafe-fixes", help="Let --fix and --diff change kernels, memory or dtypes.")
    ] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Print what --fix would change, and write nothing.")] = False,
    assume_fp16: Annotated[bool, typer.Option("--assume-fp16", help="Treat every module in PATH as halved.")] = False,
    hints: Annotated[bool, typer.Option("--hints", help="In text, list the hints too.")] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither use nor store an earlier result.")] = False,
) -> None:
    """Find and fix precision and training-loop bugs. Exits 0 without warnings, 1 with, 2 for unusable input."""
    from firstfault.api.linting import Projects

    if diff and output_format is not Format.text:
        raise InputError(f"--diff prints a diff, so it cannot go with --format {output_format.value}")
    projects = Projects(paths or [Path()], _names(select) if select else None, _names(ignore or []), assume_fp16)
    for killed in projects.killed_fixes(finish=fix and not diff):
        _warn(_about_killed(killed, is_finished=fix and not diff))
    if diff:
        result, changes = _fix(projects, unsafe_fixes, write=False)
    else:
        shown = _with_fixes_shown(output_format, hints)
        result = _fix(projects, unsafe_fixes, write=True)[0] if fix else _check(projects, shown, not no_cache)
        changes = False
        _write(result, output_format, hints)
    raise typer.Exit(int(changes or any(finding.severity == "warning" for finding in result.findings)))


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


def _with_fixes_shown(form: Format, hints: bool) -> tuple[Severity, ...]:
    if form in (Format.github, Format.sarif):
        return ()
    return ("warning", "hint") if hints or form is Format.json else ("warning",)


def _check(projects: Projects, fixes_of: tuple[Severity, ...], use_cache: bool) -> LintResult:
    from firstfault.cli.progress import progress_bar

    with progress_bar("Checking") as progress:
        result = projects.lint(progress, fixes_of, use_cache, may_fork=True)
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
    if form is Format.json:
        sys.stdout.write(render.findings_json(findings))
    elif form is Format.github:
        sys.stdout.write(render.findings_github(result.findings, _repository()))
    elif form is Format.sarif:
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
