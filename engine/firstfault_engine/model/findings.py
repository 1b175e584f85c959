"""What lint reports. Lines and columns are 1-based, and columns count characters."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from firstfault_engine.model.base import Model

Severity = Literal["warning", "hint"]


class TextEdit(Model):
    """Replaces `text[start:end]` of a file or notebook cell, as decoded with its line ends kept and no BOM."""

    path: str
    start: int
    end: int
    new_text: str
    cell: int | None = None


InputRole = Literal[
    "query", "key", "activation", "value", "bias", "weight", "mask", "scale", "size", "eps", "rate", "flag",
    "softmax", "dropout", "dtype", "logit", "unknown",
]  # fmt: skip


class Proof(Model):
    """The statements that a fix replaces and their replacement, cut out so that `verify` can run them alone."""

    imports: list[str]
    before: str
    after: str
    result: str  # an expression to evaluate after either
    inputs: dict[str, InputRole]  # each free expression, as `ast.unparse` prints it
    axes: int | None = None  # of the tensors, where the code is meant for only one number of them


class Fix(Model):
    id: str
    title: str
    safety: Literal["safe", "unsafe"]
    edits: list[TextEdit] = Field(default=[], exclude=True)  # may reach other files than the finding's
    proof: Proof | None = Field(default=None, exclude=True)


class WithheldFix(Model):
    """A fix that would suit the finding, and why it cannot be made in this code."""

    title: str
    reason: str  # completes "Not offered, because ..."


Offer = Fix | WithheldFix | None  # None where the fix has no bearing on the finding


class Related(Model):
    """One place on the way from the cast to the finding; the place that makes it fp16 comes first."""

    path: str
    line: int
    message: str
    cell: int | None = None


class Finding(Model):
    rule: str
    severity: Severity
    path: str  # absolute in the engine; the front doors shorten it
    line: int
    column: int
    end_line: int
    end_column: int  # one past the last character
    message: str
    related: list[Related] = []
    fixes: list[Fix] = []  # best first
    withheld: list[WithheldFix] = []
    cell: int | None = None  # in a notebook: the 1-based cell, within which the lines count


class Skipped(Model):
    """A file, or one rule on a file, that could not be checked."""

    path: str
    reason: str


class LintResult(Model):
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    files: int = 0
    has_all_hints: bool = True  # not after a large run whose hints nobody was to see


class ChangedFile(Model):
    path: str
    diff: str


class FixResult(Model):
    changed: list[ChangedFile]
    fixed: int
    remaining: LintResult  # what the fixed text gives; `skipped` also says which files could not be fixed, and why


def merged(results: Iterable[LintResult]) -> LintResult:
    total = LintResult()
    for result in results:
        total.findings += result.findings
        total.skipped += result.skipped
        total.files += result.files
        total.has_all_hints &= result.has_all_hints
    return total
