"""Checks a change of dtypes against every use that it reaches, and mends the uses that a cast can mend."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.source.editing.composing import composed
from firstfault_engine.source.findings import TextEdit
from firstfault_engine.source.flow.auditing import Auditor
from firstfault_engine.source.flow.ledger import Conflict, Operand
from firstfault_engine.source.flow.machine import OutOfSteps
from firstfault_engine.source.module import Module, last_name
from firstfault_engine.source.operator_table import OPERATORS
from firstfault_engine.source.precision import WIDE, Place
from firstfault_engine.source.rule import Context
from firstfault_rules.lint._casts.changes import Spot, distinct, where
from firstfault_rules.lint._casts.switches import means_the_same
from firstfault_rules.lint._rewriting.rewrite import as_primary
from firstfault_rules.lint._rewriting.withheld import Withheld

_MAX_ROUNDS = 4  # a cast can change what later uses are given
_PRIMARIES = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
_PLAIN = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Slice, ast.Tuple, ast.UnaryOp, ast.USub, ast.Load)


class Checked(NamedTuple):
    edits: list[TextEdit]
    remark: str  # for the fix's title


class _Written(NamedTuple):
    module: Module
    node: ast.expr


def checked(context: Context, edits: list[TextEdit], is_trained: bool, flag: Spot | None = None) -> Checked:
    """The edits, with the casts that the program needs after them. Raises Withheld for a use that none mends.

    A model that is trained may be saved in its new dtype, where the old one cannot be kept. `flag` is the
    condition under which the original is in fp16, if it has one.
    """
    for _ in range(_MAX_ROUNDS):
        auditor = context.auditor(edits)
        casts: dict[Place, list[TextEdit]] = {}
        remark = ""
        for conflict in _conflicts(auditor):
            if mended := _Mending(context, auditor.edited, conflict, flag).casts():
                casts.setdefault(conflict.use.place, mended)
            elif is_trained and conflict.use.objection == "saved":
                remark = f"; {where(context, conflict.place)} then saves {_dtypes(_changed(conflict))}"
            else:
                raise Withheld(_reason(context, conflict))
        if not casts:
            return Checked(edits, remark)
        edits = composed(edits, distinct(cast for each in casts.values() for cast in each))
    raise Withheld(_reason(context, conflict))


def _conflicts(auditor: Auditor) -> Iterator[Conflict]:
    try:
        yield from auditor.conflicts()
    except OutOfSteps:
        raise Withheld("the program is too large to check every use of the values") from None


class _Mending:
    def __init__(self, context: Context, edited: dict[Path, Module], conflict: Conflict, flag: Spot | None) -> None:
        self._flag = flag
        self._context = context
        self._edited = edited
        self._conflict = conflict
        self._operands = conflict.use.operands

    def casts(self) -> list[TextEdit]:
        """Edits to the edited program. None, if no cast is known to be right."""
        use = self._conflict.use
        operator = OPERATORS.get(use.name.rstrip("_"))
        if use.objection == "saved":
            return self._as_they_were_saved()
        if use.name == "GradScaler":  # the model is loaded in the dtype of its checkpoint
            loadings = [self._written(operand) for operand in self._operands]
            return [cast for each in loadings if each for cast in _call_on(each, ".float()")] if all(loadings) else []
        # A product or a norm that is given a mix has been left out of the change, and a cast would only hide that.
        if use.objection != "mixed" or operator is None or operator.role in ("multiplies", "normalizes"):
            return []
        if operator.role == "writes" or use.name.endswith("_"):
            return self._like(self._operands[0])
        if operator.role == "compares":
            return self._as_they_were_compared()
        leader = next((each for each in self._operands if each.dtype in WIDE and self._repeated(each)), None)
        if leader and not leader.varies:
            return self._like(leader)
        seen = (each for earlier in (use, *self._conflict.earlier) for each in earlier.operands)
        narrow = [each for each in self._operands if each.dtype != "fp32" or each.varies]
        return [] if any(each.dtype == "fp64" for each in seen) else self._cast(narrow, ".float()")

    def _like(self, leader: Operand) -> list[TextEdit]:
        """With `type_as`, which a trace does not freeze as it does `.to(x.dtype)`."""
        model = self._repeated(leader)
        others = [each for each in self._operands if each is not leader and (each.varies or each[:2] != leader[:2])]
        return self._cast(others, f".type_as({model})") if model else []

    def _as_they_were_compared(self) -> list[TextEdit]:
        """Rounded as before, or the answer would change. What has been bf16 has lost the digits for that."""
        changed = _changed(self._conflict)
        kept = next((each for each in self._operands if each not in changed), None)
        if kept is None or any(each.dtype == "bf16" for each in changed):
            return []
        written = self._written(kept)
        is_halved = written and isinstance(written.node, ast.Call) and last_name(written.node) == "half"
        return self._cast(changed, ".half()") if is_halved else self._like(kept)

    def _as_they_were_saved(self) -> list[TextEdit]:
        """Those of the values that can be. The next round tells of the rest."""
        casts = []
        for operand in _changed(self._conflict):
            index, written, count = self._operands.index(operand), self._written(operand), len(self._operands)
            earlier = {
                (use.is_switched_off, use.dtypes[index] if len(use.dtypes) == count else None)
                for use in self._conflict.earlier
            }
            was_fp16 = {is_switched_off: True for is_switched_off, _ in earlier}
            was_fp16 |= {is_switched_off: False for is_switched_off, dtype in earlier if dtype != ("fp16", False)}
            if written is None or not was_fp16.get(False):
                continue
            if not operand.is_state and all(was_fp16.values()):
                casts += _call_on(written, ".half()")
            elif operand.is_state and (test := self._was_halved(written, operand, all(was_fp16.values()))):
                casts += _around(written, f"{{k: v.half() if {test} else v for k, v in ", ".items()}")
        return casts

    def _was_halved(self, state: _Written, operand: Operand, is_always: bool) -> str | None:
        """A test for the values `v` of a state_dict that the original had in fp16."""
        if operand.dtype == "bf16":
            alias = next((name for name, target in state.module.imports.items() if target == "torch"), None)
            return alias and f"v.dtype == {alias}.bfloat16"
        if is_always:
            return "v.is_floating_point()"
        flag, place = self._flag, self._conflict.place
        if flag is None or place.path != flag.module.path or state.module.path != place.path:
            return None
        call = next((call for call in flag.module.nodes(ast.Call) if call.lineno == place.span[0]), None)
        there = Spot(flag.context, call) if call else None
        hides_a_name = any(isinstance(node, ast.Name) and node.id in ("k", "v") for node in ast.walk(flag.node))
        if there is None or hides_a_name or not means_the_same(flag, there, there.statement):
            return None
        return f"{as_primary(ast.unparse(flag.node))} and v.is_floating_point()"

    def _cast(self, operands: Sequence[Operand], method: str) -> list[TextEdit]:
        use, casts = self._conflict.use, []
        takes_numbers = OPERATORS[use.name.rstrip("_")].role == "writes" or use.name.startswith("lerp")
        for operand in operands:
            written = self._written(operand)
            if written is None or (
                operand.dtype == "unknown" and takes_numbers and operand not in _changed(self._conflict)
            ):
                return []
            casts += _call_on(written, method)
        return casts

    def _repeated(self, operand: Operand) -> str | None:
        """The operand's expression, if it can be evaluated again at no cost."""
        written = self._written(operand)
        if written is None or not all(isinstance(node, _PLAIN) for node in ast.walk(written.node)):
            return None
        return ast.unparse(written.node) if isinstance(written.node, _PRIMARIES) else None

    def _written(self, operand: Operand) -> _Written | None:
        if operand.place is None:
            return None
        module = self._edited.get(operand.place.path) or self._context.module_at(operand.place.path)
        node = module.expression_at(operand.place.span) if module else None
        if module is None or node is None or any(isinstance(outer, ast.JoinedStr) for outer in module.ancestors(node)):
            return None
        return _Written(module, node)


def _call_on(written: _Written, method: str) -> list[TextEdit]:
    return _around(written, "", method) if isinstance(written.node, _PRIMARIES) else _around(written, "(", f"){method}")


def _around(written: _Written, before: str, after: str) -> list[TextEdit]:
    module, node = written
    texts = ((module.start(node), before), (module.end(node), after))
    return [module.edit(offset, offset, text) for offset, text in texts if text]


def _changed(conflict: Conflict) -> list[Operand]:
    """The operands that the original did not always have in this dtype."""
    operands = conflict.use.operands
    earlier = [use.dtypes for use in conflict.earlier if len(use.dtypes) == len(operands)]
    narrowest = min(earlier, key=lambda dtypes: -dtypes.count(("fp16", False)), default=None)
    return [each for index, each in enumerate(operands) if narrowest is None or narrowest[index] != each[:2]]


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
    changed = _dtypes(_changed(conflict))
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
