"""The interpreter's abstract values, and their join where branches meet."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from firstfault_engine.analysis.module import FunctionNode, Module
from firstfault_engine.analysis.precision import (
    NO_FACTS,
    RISK,
    DTypeName,
    Facts,
    Origin,
    Place,
    bf16_origin,
    either_origin,
    join_facts,
)
from firstfault_engine.analysis.ranges import MASK as ZERO_OR_ONE
from firstfault_engine.analysis.ranges import exactly

MAX_OPTIONS = 12  # alternatives kept for one value
MAX_ITEMS = 256  # kept of one list
_MAX_MERGED_ITEMS = 8  # lists that are longer, or inside another, are kept apart: merging them has no bound


class Tensor(NamedTuple):
    """A tensor, with the riskiest dtype that it can have."""

    dtype: DTypeName
    origin: Origin | None = None
    casts: frozenset[Origin] = frozenset()  # the casts to fp16 that it comes from with no layer between
    unscaled: Origin | None = None
    facts: Facts = NO_FACTS
    learned: bool = False
    product: bool = False
    scalar: bool = False  # it has no axes, so it does not widen the tensors that it meets
    guessed: bool = False  # it may as well be a container of tensors, or None
    stored: bool = False  # a parameter or buffer, which a cast of its module converts
    owner: int | None = None  # for a parameter that a module handed out: that module, in `State.instances`
    varies: bool = False  # it can have another floating dtype as well
    lost_an_axis: bool = False  # in an audit: it may have had only that one, and then acts as a scalar


class DType(NamedTuple):
    dtype: DTypeName
    origin: Origin | None = None
    literal: bool = False  # the source names this dtype and no other
    varies: bool = False
    integer: str = ""  # which one it is, if it is no floating dtype


class Const(NamedTuple):
    value: Any
    place: Place | None = None  # kept for the texts and settings that can name fp16


class Plain(NamedTuple):
    """A value that is certainly no torch tensor."""

    what: str
    facts: Facts = Facts(axes=())


class Library(NamedTuple):
    """Something outside the project, by its dotted name."""

    name: str


class Autocast(NamedTuple):
    dtype: DTypeName | None  # None switches it off
    origin: Origin | None = None
    device: str | None = None
    certain: bool = True  # False if a flag decides whether it is on


class Switches(NamedTuple):
    """What a generator has changed by the time it yields, which holds in the block if it is a context manager."""

    autocast: Autocast | None = None  # None leaves it as it is
    default_dtype: "Value | None" = None
    stops_gradients: bool = False


class Section(NamedTuple):
    """A part of a configuration file that the code has loaded."""

    path: Path
    keys: tuple[str, ...]


@dataclass(eq=False, slots=True)
class Unknown:
    """Anything. The same attribute or key gives the same value again, so a flag is one flag wherever it is read."""

    name: str = ""
    attributes: dict[Any, "Value"] = field(default_factory=dict)
    is_installed: bool = False  # an installed package made it, so it is none of the project's models
    facts: Facts = NO_FACTS  # if it is a tensor


@dataclass(eq=False, slots=True)
class OneOf:
    options: tuple["Value", ...]
    as_seen: tuple[Tensor, tuple[Const, ...], bool, bool] | None = None  # by a recording, unless it can change


@dataclass(eq=False, slots=True)
class ListValue:
    """A list or tuple. If it is not exact, each item stands for any number of its kind."""

    items: list["Value"]
    exact: bool = True
    switches: tuple[Switches, ...] = ()  # of a generator: one for each `yield` that it can pause at


@dataclass(eq=False, slots=True)
class DictValue:
    """A dict. If it is not exact, it may have other keys."""

    entries: dict[Any, "Value"]
    exact: bool = True


@dataclass(eq=False, slots=True)
class Scope:
    module: Module
    outer: "Scope | None" = None  # None for a module's globals
    names: dict[Any, "Value"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Package:
    """A module or folder of the project."""

    path: Path


@dataclass(eq=False, slots=True)
class Import:
    """An imported name. It is resolved on first use, so that files are read only when they are needed."""

    importer: Path
    target: str


@dataclass(eq=False, slots=True)
class Class:
    node: ast.ClassDef
    scope: Scope
    lineage: "list[Class | Library] | None" = None  # itself and its bases, in the order of look-up
    attributes: dict[Any, "Value"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Function:
    node: FunctionNode | ast.Lambda
    scope: Scope
    owner: Class | None = None
    receiver: "Value | None" = None
    is_bare: bool = False  # it is what a decorator of the project was given


@dataclass(eq=False, slots=True)
class Instance:
    """An object. What the interpreter knows of it is kept under keys in angle brackets, beside its attributes."""

    number: int
    made_at: Place
    kind: Class | None = None
    library: str = ""  # its class, or its first base, outside the project
    is_module: bool = False
    attributes: dict[Any, "Value"] = field(default_factory=dict)
    parameter: tuple[DType, Tensor] | None = None  # the last answer of `parameter_of`, with the weights that it is for


class Method(NamedTuple):
    """A method that the project does not define."""

    receiver: "Value"
    name: str


class Super(NamedTuple):
    receiver: "Value"
    after: Class | None


@dataclass(eq=False, slots=True)
class Partial:
    function: "Value"
    args: list["Value"]
    keywords: dict[str, "Value"]
    autocast: Autocast | None = None


Value: TypeAlias = (
    Tensor | DType | Const | Plain | Library | Autocast | Section | Unknown | OneOf | ListValue | DictValue
    | Package | Import | Class | Function | Instance | Method | Super | Partial
)  # fmt: skip

NONE = Const(None)
NUMBER = Plain("a number, text or shape")
RANK = Plain("the rank of this process")
FOREIGN = Plain("an array of another framework")
UNKNOWN_TENSOR = Tensor("unknown", guessed=True)
INTEGERS = Tensor("other")
MASK = Tensor("other", facts=Facts(ZERO_OR_ONE, made_by="mask"))
FP32 = DType("fp32")
ANY_DTYPE = DType("unknown")
_FACTS = Tensor._fields.index("facts")

WEIGHTS = "<weights>"  # the DType of a module's parameters
LAYERS = "<layers>"  # the ListValue or DictValue in a container module
AUTOCAST = "<autocast>"  # what a framework switches on around a module's forward
DEFAULT_DTYPE = "<default dtype>"  # what a framework makes the default around a module's forward
MASTER_WEIGHTS = "<master weights>"  # set if the optimizer may see other parameters than the forward pass does
HALVED = "<halved>"  # true from a cast to fp16 until the module is saved
LOADED = "<loaded>"  # set if it takes the dtype of a checkpoint; with the place of the call, if a cast can follow it
HAS_RUN = "<has run>"


def options(value: Value) -> tuple[Value, ...]:
    return value.options if type(value) is OneOf else (value,)


def constants(value: Value | None) -> list[Any]:
    return [] if value is None else [option.value for option in options(value) if type(option) is Const]


def join_all(values: Iterable[Value]) -> Value:
    result: Value | None = None
    for value in values:
        result = value if result is None else join(result, value)
    return Unknown() if result is None else result


def join(one: Value, other: Value, is_nested: bool = False) -> Value:
    """Returns a value that can be either of these."""
    if one is other:
        return one
    if type(one) is OneOf and len(one.options) > MAX_OPTIONS and type(other) not in (Tensor, DType, OneOf):
        return one
    merged = list(one.options) if type(one) is OneOf else [one]
    for new in other.options if type(other) is OneOf else (other,):
        kind = type(new)
        for index, old in enumerate(merged):
            if type(old) is kind and (both := _merge(old, new, is_nested)) is not None:
                merged[index] = both
                break
        else:
            if len(merged) <= MAX_OPTIONS:
                merged.append(new if len(merged) < MAX_OPTIONS else Unknown())
    return merged[0] if len(merged) == 1 else OneOf(tuple(merged))


def _merge(one: Value, other: Value, is_nested: bool) -> Value | None:
    if one == other:
        return one
    if type(one) is Tensor and type(other) is Tensor:
        worst = max(one, other, key=lambda tensor: RISK[tensor.dtype])
        return worst._replace(
            casts=one.casts | other.casts,
            unscaled=one.unscaled or other.unscaled,
            origin=_origin_of_either(worst, other if worst is one else one),
            facts=join_facts(one.facts, other.facts),
            learned=one.learned and other.learned,
            guessed=one.guessed or other.guessed,
            varies=_varies(one, other),
        )
    if type(one) is DType and type(other) is DType:
        worst_dtype = max(one, other, key=lambda dtype: RISK[dtype.dtype])
        is_literal = one.literal and other.literal and one.dtype == other.dtype
        origin = _origin_of_either(worst_dtype, other if worst_dtype is one else one)
        return worst_dtype._replace(origin=origin, literal=is_literal, varies=_varies(one, other))
    if type(one) is ListValue and type(other) is ListValue and len(one.items) == len(other.items) <= _MAX_MERGED_ITEMS:
        pairs = zip(one.items, other.items, strict=True)
        if not is_nested:
            switches = tuple(dict.fromkeys(one.switches + other.switches))
            return ListValue([join(a, b, is_nested=True) for a, b in pairs], one.exact and other.exact, switches)
    if type(one) is Unknown and type(other) is Unknown:
        return Unknown(is_installed=one.is_installed and other.is_installed, facts=join_facts(one.facts, other.facts))
    return None


def _origin_of_either(worst: Tensor | DType, other: Tensor | DType) -> Origin | None:
    return either_origin(worst.dtype, worst.origin, bf16_origin(other.dtype, other.origin))


def or_bf16_of(value: Value, other: Value) -> Value:
    """Returns a value in fp16 that also says that it can be bf16, if the other is."""
    if isinstance(value, Tensor | DType) and isinstance(other, Tensor | DType) and value.dtype == "fp16":
        return value._replace(origin=_origin_of_either(value, other))
    return value


def _varies(one: Tensor | DType, other: Tensor | DType) -> bool:
    return one.varies or other.varies or (one.dtype != other.dtype and "other" not in (one.dtype, other.dtype))


def as_tensor(value: Value | None) -> Tensor | None:
    """Returns the tensor that a value can be, or hold as an item."""
    if type(value) is Tensor:
        return value
    if type(value) is OneOf:
        found = [tensor for option in value.options if (tensor := as_tensor(option))]
        if found and any(type(option) is Unknown for option in value.options):
            found.append(UNKNOWN_TENSOR)
    elif type(value) is ListValue:
        found = [item for item in value.items if type(item) is Tensor]
    else:
        return None
    merged = join_all(found) if found else None
    return merged if type(merged) is Tensor else None


def seen_as_tensor(value: Value) -> Tensor:
    """Returns the tensor that stands for a value in a recording. A number is one of no floating dtype."""
    if type(value) is Tensor:
        return value
    if type(value) is Unknown:
        return UNKNOWN_TENSOR if value.facts is NO_FACTS else _with_facts(UNKNOWN_TENSOR, value.facts)
    if type(value) is Plain:
        return _with_facts(INTEGERS, value.facts)
    if type(value) is DType:
        return Tensor(value.dtype, value.origin, varies=value.varies)
    if type(value) is not OneOf and type(value) is not ListValue and type(value) is not Const:
        return INTEGERS
    tensor = as_tensor(value)
    if type(value) is ListValue:
        return tensor._replace(guessed=True) if tensor else INTEGERS
    tensor = tensor or (UNKNOWN_TENSOR if any(type(option) is Unknown for option in options(value)) else INTEGERS)
    facts = facts_of(value)
    return tensor if facts is tensor.facts else _with_facts(tensor, facts)


def _with_facts(tensor: Tensor, facts: Facts) -> Tensor:
    return tuple.__new__(Tensor, (*tensor[:_FACTS], facts, *tensor[_FACTS + 1 :]))  # `_replace` takes thrice as long


@lru_cache(maxsize=1024)
def _facts_of_number(number: float) -> Facts:
    return Facts(exactly(number), ())


def facts_of(value: Value | None) -> Facts:
    if type(value) is Tensor or type(value) is Unknown or type(value) is Plain:
        return value.facts
    if type(value) is Const:
        is_number = type(value.value) is float or (isinstance(value.value, int) and value.value.bit_length() < 1000)
        return _facts_of_number(float(value.value)) if is_number else NO_FACTS
    if type(value) is ListValue:
        return tensor.facts if (tensor := as_tensor(value)) else NO_FACTS
    if type(value) is not OneOf:
        return NO_FACTS
    given = [option for option in value.options if option != NONE]
    defaults = [option for option in given if type(option) is Const]
    if defaults and len(defaults) < len(given) and not as_tensor(value):  # a number is likely to keep its default
        facts = reduce(join_facts, map(facts_of, defaults))
        return facts._replace(range=facts.range._replace(is_sample=True))
    return reduce(join_facts, map(facts_of, given)) if given else NO_FACTS


def weights_of(instance: Instance) -> DType:
    weights = instance.attributes.get(WEIGHTS)
    return weights if type(weights) is DType else ANY_DTYPE


def rounds_over(source: ListValue) -> list[Value]:
    """Returns the items that a loop is followed for. Where each stands for any number, those of a kind are joined."""
    if source.exact:
        return list(source.items)
    kinds: dict[object, Value] = {}
    for item in source.items:
        kind = _kind_of_item(item)
        kinds[kind] = join(kinds.get(kind, item), item)
    return list(kinds.values())


def _kind_of_item(item: Value) -> object:
    if all(_is_data(option) for option in options(item)):
        return Tensor, tensor.dtype if (tensor := as_tensor(item)) else None
    if type(item) is OneOf:
        return OneOf, *map(_kind_of_item, item.options)
    if type(item) is ListValue and not any(type(part) is ListValue for part in item.items):
        return ListValue, item.exact, *map(_kind_of_item, item.items)
    return type(item), item


def _is_data(value: Value) -> bool:
    if type(value) is Unknown:
        return all(type(part) is Unknown for part in value.attributes.values())
    return type(value) is Tensor or type(value) is Plain


def elements(value: Value) -> ListValue:
    """Returns what iterating over a value gives."""
    if type(value) is ListValue:
        return value
    if type(value) is DictValue:
        return ListValue([Const(key) for key in value.entries] or [Unknown()], value.exact and bool(value.entries))
    if type(value) is Const and type(value.value) is str and 0 < len(value.value) <= MAX_ITEMS:
        return ListValue([Const(letter) for letter in value.value])
    if type(value) is Instance and LAYERS in value.attributes:
        return elements(value.attributes[LAYERS])
    if type(value) is OneOf:
        # Where a text is one of the options, it is not the one that is iterated over.
        each = [elements(NUMBER if type(option) is Const else option) for option in value.options if option != NONE]
        return ListValue([item for items in each for item in items.items][:MAX_ITEMS], exact=False)
    if type(value) is Unknown:
        return ListValue([Unknown(is_installed=value.is_installed)], exact=False)
    return ListValue([value if type(value) in (Tensor, Plain) else Unknown()], exact=False)
