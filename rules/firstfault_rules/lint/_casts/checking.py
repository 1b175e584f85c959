"""Checks a change of dtypes against every use that it reaches, and mends the uses that a cast can mend."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firstfault_engine.analysis.flow.auditing import Auditor
from firstfault_engine.analysis.flow.core.ledger import Conflict, Operand
from firstfault_engine.analysis.flow.core.state import OutOfSteps
from firstfault_engine.analysis.precision import Place
from firstfault_engine.analysis.rule import Context
from firstfault_engine.fixes.composing import composed
from firstfault_engine.fixes.rewriting.unavailable import FixUnavailable, Inapplicable
from firstfault_engine.model.findings import TextEdit
from firstfault_rules.lint._casts.changes import Spot, distinct, where
from firstfault_rules.lint._casts.mending import Mending

_MAX_ROUNDS = 4  # a cast can change what later uses are given


class Checked(NamedTuple):
    edits: list[TextEdit]
    remark: str  # for the fix's title


def checked(context: Context, edits: list[TextEdit], flag: Spot | None = None) -> Checked:
    """Returns the edits, with the casts needed after them. Raises FixUnavailable for a use that no cast mends.

    `flag` is the condition under which the original is in fp16, if it has one.
    """
    if context.wanted_fixes.only_safe:  # no change of dtypes is
        raise Inapplicable
    remark = ""
    for _ in range(_MAX_ROUNDS):
        auditor = context.auditor(edits)
        casts: dict[Place, list[TextEdit]] = {}
        for conflict in _conflicts(auditor):
            if mended := Mending(context, auditor.edited, conflict, flag).casts():
                casts.setdefault(conflict.use.place, mended)
            elif saved := _saved_in_the_new_dtype(conflict):
                remark = f"; {where(context, conflict.place)} then saves {saved} in {_dtypes(conflict.changed)}"
            else:
                raise FixUnavailable(_reason(context, conflict))
        if not casts:
            return Checked(edits, remark)
        edits = composed(edits, distinct(cast for each in casts.values() for cast in each))
    raise FixUnavailable(_reason(context, conflict))


def _saved_in_the_new_dtype(conflict: Conflict) -> str | None:
    """What may be: an optimizer's state, which fp16 rounds to 0, and weights that had the dtype of a checkpoint."""
    holders = {operand.holder for operand in conflict.changed}
    if conflict.use.objection != "saved" or not holders or None in holders:
        return None
    if holders == {"optimizer"}:
        return "the optimizer's state"
    earlier = {operand.dtype for use in conflict.earlier for operand in use.operands if operand.holder}
    return "the weights" if earlier == {"unknown"} else None


def _conflicts(auditor: Auditor) -> Iterator[Conflict]:
    try:
        yield from auditor.conflicts()
    except OutOfSteps:
        raise FixUnavailable("the program is too large to check every use of the values") from None


def _dtypes(operands: Sequence[Operand]) -> str:
    def words() -> Iterator[str]:
        for operand in operands:
            if operand.dtype == "unknown":
                yield "a dtype that the code does not show"
            elif operand.varies:
                yield "a dtype that depends on the run"
            elif operand.dtype != "other":
                yield operand.dtype

    return " and ".join(dict.fromkeys(words())) or "another dtype"


def _reason(context: Context, conflict: Conflict) -> str:
    use, place = conflict.use, where(context, conflict.place)
    name = f"`{use.name}`" if use.name.replace(".", "_").isidentifier() else use.name or "a call"
    changed = _dtypes(conflict.changed)
    match use.objection:
        case "mixed":
            return f"{name} on {place} needs one dtype, and would get {_dtypes(use.operands)}"
        case "refused":
            return f"{name} on {place} would run under autocast, where it can fail"
        case "unsupported" if use.name == "GradScaler":
            return f"a GradScaler takes only fp32 parameters, and those that {place} updates have {changed}"
        case "unsupported":
            return f"{name} on {place} would get {changed}, which it does not take"
        case "overflow":
            return f"{name} on {place} would get {changed}, which cannot hold the number that it is given"
        case "checked":
            return f"{place} checks a dtype that would change"
        case "saved":
            return f"what {place} saves would change to {changed}"
    return f"{name} on {place} would get {changed}, and is not known to take that"
