"""The facts of one demand, which the conditions and slots of an origin's table ask for by dotted names.

A name starts with an operand, goes on to its parts (`input.layout`), and may end with a property (`.place`).
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from firstfault_engine.analysis.origin.core.machine import Demand
from firstfault_engine.analysis.origin.core.values import (
    CONSTANTS,
    Class,
    Function,
    Items,
    Name,
    Object,
    Step,
    Table,
    Tensor,
    Unknown,
    Value,
    bounds,
    span_of,
    type_name,
)
from firstfault_engine.analysis.origin.placeholders import reassignment

MAX_CODE = 60  # characters that advice quotes
MAX_FACTOR = 16_384

_AXIS = re.compile(r"(axis|item)(-?\d+)")
_MISSPELT_INIT = re.compile(r"(?!__init__$)_+(init|int|inti|innit)_+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Facts(Mapping[str, str]):
    """`told` are the facts of the error's message, which stand in where the source does not tell."""

    def __init__(self, demand: Demand, told: Mapping[str, str]) -> None:
        self.operands = dict(demand.operands)
        self._told = told

    def agrees(self) -> bool:
        """Whether each operand that the message names too is what the message says."""
        known = {name: _text(value) for name, value in self.operands.items() if name in self._told}
        return all(text in ("", self._told[name]) for name, text in known.items())

    def value(self, path: str) -> Value | None:
        first, *parts = path.split(".")
        found = self.operands.get(first)
        for part in parts:
            found = found and _part(found, part)
        return found

    def __getitem__(self, path: str) -> str:
        owner, _, last = path.rpartition(".")
        if last == "is-named":  # the message quotes it
            return str(self._is_in_message(self[owner])).lower()
        is_property = last in _PROPERTIES and owner
        value = self.value(owner if is_property else path)
        text = value and (_PROPERTIES[last] if is_property else _text)(value)
        if text is None or text == "":
            if path in self._told:
                return self._told[path]
            if value and not is_property:
                return "?" if path.count(".") == 0 and not isinstance(value.data, Unknown) else ""
            raise KeyError(path)
        return str(text).lower() if isinstance(text, bool) else str(text)

    def _is_in_message(self, text: str) -> bool:
        return bool(text) and bool(re.search(rf"(?<![\w.]){re.escape(text)}(?!\w|\.\d)", self._told["message"]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.operands)

    def __len__(self) -> int:
        return len(self.operands)


def place(step: Step) -> str:
    at = step.source.location(step.node.lineno)
    return f"{at.path}, cell {at.cell}, line {at.line}" if at.cell else f"{at.path}:{at.line}"


def _part(value: Value, name: str) -> Value | None:
    data, trail = value.data, value.step.trail()
    if name in _STARTS:
        start = _STARTS[name](trail, data)
        return None if start is None else _from(value, trail, start)
    if name == "reset":
        return reassignment(value)
    if name in (about := trail[0].about or {}) and not (isinstance(data, Tensor) and name in ("dtype", "layout")):
        return about[name]
    at = _AXIS.fullmatch(name)
    if isinstance(data, Tensor):
        sizes = data.sizes or []
        named = {"dtype": data.dtype, "layout": data.layout, "span": data.span}
        named |= {"device": data.device} if data.device else {}
        named |= {"cut": Value("cut", data.cut)} if data.cut else {}
        named |= {"strided": Value("strided", data.strided)} if data.strided else {}
        return sizes[int(at[2])] if at and -len(sizes) <= int(at[2]) < len(sizes) else named.get(name)
    if isinstance(data, Items):
        return data.items[int(at[2])] if at and -len(data.items) <= int(at[2]) < len(data.items) else None
    if isinstance(data, Table):
        return data.keys.get(name.removeprefix("key-")) if name.startswith("key-") else data.values.get(name)
    if isinstance(data, Class):
        return data.names.get(name)
    if isinstance(data, Object):
        if data.cls and name == "class":
            return Value(data.cls, data.cls.step)
        if data.cls and name == "misspelt":
            return next((each for key, each in data.cls.names.items() if _MISSPELT_INIT.fullmatch(key)), None)
        return data.attributes.get(name)
    return None


def _own(trail: list[Step], _: Any) -> int:
    """The first step at which changing a number changes nothing else."""
    unshared = (at for at, step in enumerate(trail) if len(step.users or ()) < 2 and step.by != "unpacking")
    return next(unshared, len(trail) - 1)


def _passed(trail: list[Step], _: Any) -> int:
    """Where the value is first passed as an argument, on its way through nothing but arguments."""
    at = len(trail) - 1
    while at and trail[at - 1].by == "argument":
        at -= 1
    return at


def _last(*kinds: str) -> Callable[[list[Step], Any], int | None]:
    return lambda trail, _: next((at for at in reversed(range(len(trail))) if trail[at].by in kinds), None)


_STARTS: dict[str, Callable[[list[Step], Any], int | None]] = {
    "use": lambda trail, _: len(trail) - 1,
    "own": _own,
    "whole": lambda trail, data: _own(trail, data) if trail[0].draws_data else 0,
    "returned": _last("return"),
    "assigned": _last("assignment"),
    "listed": _last("element"),
    "unpacked": _last("unpacking"),
    "saved": _last("save"),
    "loaded": _last("load"),
    "passed": _passed,
    "first-passed": lambda trail, _: next((at for at, step in enumerate(trail) if step.by == "argument"), None),
    "named": lambda trail, _: min(1, len(trail) - 1),
    "received": lambda trail, data: min((_last("return")(trail, data) or 0) + 1, len(trail) - 1),
}


def _from(value: Value, trail: list[Step], start: int) -> Value:
    """The value as though it were made at that step."""
    step = replace(trail[start], before=None)
    for later in trail[start + 1 :]:
        step = replace(later, before=step)
    return Value(value.data, step)


def _text(value: Value) -> str:
    data = value.data
    if isinstance(data, bool):
        return str(data).lower()
    if isinstance(data, Name | Class):
        return data.name.rpartition(".")[2]
    if isinstance(data, Function):
        return getattr(data.node, "name", "lambda")
    return str(data)[:200] if isinstance(data, CONSTANTS) else ""


def _shape(value: Value) -> str:
    sizes = getattr(value.data, "sizes", None)
    return "" if sizes is None else f"[{', '.join(_text(each) or '?' for each in sizes)}]"


def _rank(value: Value) -> int | None:
    if type_name(value.data) in ("int", "float", "bool"):
        return 0
    return None if (sizes := getattr(value.data, "sizes", None)) is None else len(sizes)


def _code(value: Value) -> str:
    code = " ".join(value.made.source.code(value.made.node).split())
    return code if len(code) <= MAX_CODE else ""


def _label(value: Value) -> str:
    return next((step.name for step in value.step.trail() if step.name), "")


def _title(value: Value) -> str:
    """What advice calls a layer: its attribute's name, or else its class."""
    named = [step.name for step in value.step.trail() if step.by == "assignment"]
    return f"`{named[0]}`" if named else f"the {type_name(value.data)}"


def _callee(value: Value) -> str:
    node = value.made.node
    return value.made.source.code(node.func) if isinstance(node, ast.Call) else ""


def _receiver(value: Value) -> str:
    """The code of what the value was taken from, by a method, an attribute or an index."""
    node = value.made.node
    node = node.func if isinstance(node, ast.Call) else node
    return value.made.source.code(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else ""


def _decimal(value: Value) -> str:
    """A number in text, as YAML 1.1 wants it: with a point, and with a sign in its exponent."""
    if not isinstance(value.data, str) or not _NUMBER.fullmatch(value.data):
        return ""
    digits, _, exponent = value.data.lower().partition("e")
    return f"{digits}{'.0' * ('.' not in digits)}e{'+' * exponent[0].isdigit()}{exponent}" if exponent else digits


def _factors(value: Value) -> str:
    """The numbers that divide it, as the choices of a condition."""
    number = value.number or 0
    return "|".join(str(each) for each in range(1, min(number, MAX_FACTOR) + 1) if number % each == 0)


def _keys(value: Value) -> str:
    names = list(value.data.values) if isinstance(value.data, Table) else []
    return ", ".join([*(repr(name) for name in names[:6] if name is not Unknown), *["…"] * (len(names) > 6)])


def _scope(value: Value) -> str:
    made = value.made
    owner = made.source.module.function_of(made.node) if isinstance(made.node, ast.AST) else None
    return owner.name if owner else "module"


_PROPERTIES: dict[str, Callable[[Value], object]] = {
    "type": lambda value: type_name(value.data),
    "kinds": lambda value: " ".join(getattr(value.data, "kinds", ())),
    "by": lambda value: value.made.by,
    "place": lambda value: place(value.made),
    "file": lambda value: value.made.source.name,
    "scope": _scope,
    "code": _code,
    "callee": _callee,
    "receiver": _receiver,
    "first-key": lambda value: _keys(value).partition(",")[0],
    "has-stray-comma": lambda value: value.made.source.code(value.made.node).endswith(","),
    "is-computed": lambda value: bool(getattr(value.data, "operation", None)),
    "is-whole": lambda value: isinstance(value.data, float) and value.data.is_integer(),
    "prefix": lambda value: _callee(value).rpartition(".")[0],
    "name": lambda value: next((step.name for step in reversed(value.step.trail()) if step.name), ""),
    "label": _label,
    "title": _title,
    "shape": _shape,
    "rank": _rank,
    "count": lambda value: (
        len(value.data.values) if isinstance(value.data, Table) else getattr(value.data, "length", "")
    ),
    "keys": _keys,
    "lowest": lambda value: bounds(value.data)[0],
    "highest": lambda value: bounds(value.data)[1],
    "under-gap": lambda value: span_of(value).under_gap,
    "has-fractions": lambda value: span_of(value).has_fractions,
    "is-called": lambda value: value.made.source.module.text.startswith(
        "(", value.made.source.offsets(value.made.node)[1]
    ),
    "decimal": _decimal,
    "factors": _factors,
    "time": lambda value: value.made.time,
    "lower": lambda value: _text(value).lower(),
}
