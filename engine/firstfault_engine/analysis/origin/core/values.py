"""What the interpreter knows of a value, and the steps by which it got to where it is."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import PurePosixPath
from typing import Any

from firstfault_engine.analysis.origin.core.sources import Node, Source

CONSTANTS = (int, float, str, bytes, type(None), type(...), PurePosixPath)
MAX_PARTS = 4_096  # of a constant: a list that holds another twice doubles with each level

_GIVE_FRACTIONS = frozenset({
    "rand", "randn", "random", "standard_normal", "normal", "uniform", "gauss", "lognormal", "beta", "gamma",
    "exponential", "linspace", "div", "divide", "true_divide", "sigmoid", "softmax", "tanh", "mean",
})  # fmt: skip


class Unclear(Exception):
    """An operation cannot be followed, so its result is unknown."""


@dataclass(slots=True, eq=False)
class Step:
    """A place where a value was made, or else handed on from `before`."""

    source: Source
    node: Node
    by: str  # the operation that made it, or "assignment", "argument", "return" or "element"
    time: int
    name: str = ""  # the variable, parameter or key that it got here
    before: Step | None = None
    about: dict[str, Value] | None = None  # the operands that entries may ask for
    users: set[Node] | None = None  # of a number: where it was used as a size
    draws_data: bool = False  # of a number: random data are drawn below it
    distance: int = 0  # from the step that made the value

    def trail(self) -> list[Step]:
        """From the step that made the value to this one."""
        steps = [self]
        while steps[-1].before:
            steps.append(steps[-1].before)
        return steps[::-1]


@dataclass(slots=True, eq=False)
class Value:
    data: Any  # a constant, or one of the classes below
    step: Step
    other: Value | None = None  # what it may be instead: None from a rare branch, text from the command line

    @property
    def made(self) -> Step:
        return self.step.trail()[0]

    @property
    def number(self) -> int | None:
        return self.data if type(self.data) is int else None


@dataclass(slots=True, eq=False)
class Unknown:
    """Two of them are equal only where they are the same object."""

    type: str = ""
    low: int | None = None
    high: int | None = None
    varies: bool = False  # from one sample to the next
    under_gap: int | None = None  # where some whole numbers are left out, the highest below the last such gap
    has_fractions: bool = False


@dataclass(slots=True, eq=False)
class Items:
    """A list, tuple, set or iterator. Where some items were skipped, those that are here stand for them."""

    type: str
    items: list[Value]
    skipped: int | None = 0
    fields: tuple[str, ...] = ()  # of a named tuple

    @property
    def length(self) -> int | None:
        return None if self.skipped is None else len(self.items) + self.skipped


@dataclass(slots=True, eq=False)
class Table:
    """A dict, with the value that each key was written as."""

    values: dict[Any, Value] = field(default_factory=dict)
    keys: dict[Any, Value] = field(default_factory=dict)
    is_complete: bool = True
    type: str = "dict"  # the keys of any other type are attributes too
    read: set[Any] = field(default_factory=set)
    factory: Value | None = None  # of a defaultdict

    def put(self, key: Value, value: Value) -> None:
        try:
            name = constant(key)
        except Unclear:
            name, self.is_complete = Unknown, False
        self.values[name], self.keys[name] = value, key

    def update(self, other: Table) -> None:
        self.values |= other.values
        self.keys |= other.keys
        self.is_complete &= other.is_complete


@dataclass(slots=True, eq=False)
class Operation:
    """A node of the autograd graph."""

    step: Step
    inputs: list[tuple[Value, Operation | None]]
    saved: list[tuple[Tensor, int]]  # each with the count of its writes at the time
    freed: Step | None = None  # the backward call that freed what it saved
    used_as: Value | None = None  # its result, as the graph of that call took it


@dataclass(slots=True, eq=False)
class Tensor:
    """A tensor or a NumPy array. Its sizes, dtype, layout and range of values each have an origin of their own."""

    sizes: list[Value] | None
    dtype: Value
    layout: Value  # the result of the call that last set the number and order of its axes
    span: Value  # an Unknown with its lowest and highest element
    type: str = "Tensor"
    needs_grad: bool | None = False
    cut: Step | None = None  # where its gradient was lost
    operation: Operation | None = None
    writes: list[Step] = field(default_factory=list)  # in place; shared with its views
    strided: Step | None = None  # what made it non-contiguous
    device: Value | None = None  # "cpu", "meta", or "moved" for one that the job chose
    is_parameter: bool = False


@dataclass(slots=True, eq=False)
class Scope:
    """The names of a module, a class body or a call."""

    source: Source
    names: dict[str, Value] = field(default_factory=dict)
    outer: Scope | None = None
    shared: set[str] = field(default_factory=set)  # declared global or nonlocal
    is_class: bool = False
    is_open: bool = False  # a star import may have bound any name


@dataclass(slots=True, eq=False)
class Function:
    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]
    kind: str = ""  # "property", "staticmethod" or "classmethod"
    owner: Class | None = None
    bound: tuple[Value, ...] = ()
    no_grad: Step | None = None


@dataclass(slots=True, eq=False)
class Class:
    name: str
    bases: list[Any]
    names: dict[str, Value]
    fields: list[str]  # the annotated names, which a dataclass takes as arguments
    step: Step
    is_record: bool = False

    def lineage(self) -> Iterator[Any]:
        """The class and its bases, each once, depth first."""
        pending: list[Any] = [self]
        seen = set()
        while pending:
            if id(each := pending.pop()) not in seen:
                seen.add(id(each))
                yield each
                pending += reversed(each.bases) if isinstance(each, Class) else ()


@dataclass(slots=True, eq=False)
class Object:
    """An instance. A library's has the arguments that it was built with as its attributes."""

    type: str
    built: Step
    kinds: tuple[str, ...] = ()  # the library's classes that it belongs to, the nearest first
    cls: Class | None = None
    attributes: dict[str, Value] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # what the library's model keeps for itself


@dataclass(frozen=True, slots=True)
class Name:
    """Something of a library or of Python, by its dotted name; with a receiver, a method."""

    name: str
    receiver: Value | None = None


def unknown_tensor(like: Value, kind: str = "Tensor") -> Tensor:
    """A tensor of which nothing is known but that it comes from where `like` was made."""
    made = like.made
    return Tensor(None, Value(Unknown(), made), Value(Unknown(), made), Value(Unknown(), made), kind, None)


def constant(value: Value) -> Any:
    """The plain Python value. Raises Unclear if any part of it is not known."""
    return _constant(value.data, count())


def _constant(data: Any, parts: Iterator[int]) -> Any:
    if next(parts) > MAX_PARTS:
        raise Unclear
    if isinstance(data, CONSTANTS):
        return data
    if isinstance(data, Items) and data.skipped == 0:
        return tuple(_constant(each.data, parts) for each in data.items)
    raise Unclear


def bounds(data: Any) -> tuple[int | None, int | None]:
    if isinstance(data, Tensor):
        data = data.span.data
    if isinstance(data, int) or (isinstance(data, float) and data.is_integer()):
        return int(data), int(data)
    return (data.low, data.high) if isinstance(data, Unknown) else (None, None)


def span_of(value: Value) -> Unknown:
    """What is known of the numbers that it holds."""
    value = value.data.span if isinstance(value.data, Tensor) else value
    data = value.data
    has_fractions = not data.is_integer() if isinstance(data, float) else value.made.by in _GIVE_FRACTIONS
    known = data if isinstance(data, Unknown) else Unknown()
    return Unknown("", *bounds(data), under_gap=known.under_gap, has_fractions=has_fractions or known.has_fractions)


def type_name(data: Any) -> str:
    """As Python's messages give it, or "" where it is not known."""
    if isinstance(data, Unknown | Items | Table | Tensor | Object):
        return data.type
    if isinstance(data, Name):
        last = data.name.rpartition(".")[2]
        is_class = last[:1].isupper() and (not last.isupper() or data.name.startswith(("torch.nn.", "torch.optim.")))
        return "method" if data.receiver else "type" if is_class else ""
    if isinstance(data, Function):
        return "method" if data.bound else "function"
    return {Class: "type", Scope: "module", PurePosixPath: "PosixPath"}.get(type(data), type(data).__name__)


def is_a(data: Any, *kinds: str) -> bool:
    return isinstance(data, Object) and any(kind in data.kinds for kind in kinds)


def same_size(one: Value, other: Value) -> bool | None:
    if one.data is other.data:
        return True
    return None if one.number is None or other.number is None else one.number == other.number
