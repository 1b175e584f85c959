"""`firstfault verify`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from firstfault_engine.model.findings import Finding

python_option = click.option("--python", metavar="PATH", help="The interpreter that trains; `python` by default.")


@click.command()
@click.argument("target", metavar="FILE[:LINE]")
@python_option
def verify(target: str, python: str | None) -> int:
    """Run a fix beside the code that it replaces. Uses generated tensors, and exits 0 if that proves the fix.

    Give a file, or the line of one finding in it.
    """
    from firstfault.api.probing.verifying import findings_at, verify_fixes
    from firstfault.render.findings import why_not
    from firstfault.render.words import printable

    findings = findings_at(target, python)
    if not findings:
        print(printable(f"{target}: not verified: lint finds nothing to fix there. To test the code as it is now, run"))
        print("  firstfault probe -- <your training command>")
        return 1
    return verify_fixes(findings, python, _title, lambda fix: printable(why_not(fix)))


def _title(finding: Finding) -> str:
    from firstfault.render.paths import short_path

    cell = "" if finding.cell is None else f" cell {finding.cell}"
    return f"{short_path(finding.path)}{cell}:{finding.line} {finding.rule}"
