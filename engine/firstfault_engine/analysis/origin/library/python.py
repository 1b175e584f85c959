"""Python's built-in functions."""

import builtins
import re
from dataclasses import replace
from typing import Any

from firstfault_engine.analysis.origin.core.joining import join
from firstfault_engine.analysis.origin.core.stubs import Call, attempt, stub
from firstfault_engine.analysis.origin.core.values import (
    CONSTANTS,
    Class,
    Items,
    Object,
    Table,
    Tensor,
    Unclear,
    Unknown,
    Value,
    bounds,
    constant,
    span_of,
    type_name,
)
from firstfault_engine.analysis.origin.library.creation import need_single
from firstfault_engine.analysis.origin.library.operators import truth

BUILTINS = frozenset({*dir(builtins), "display", "get_ipython"})
MAX_DIGITS = 100  # to round to: Python works out that power of ten

_PURE = {"abs": abs, "round": round, "ord": ord, "chr": chr, "divmod": divmod}
_CONVERSIONS = {"int": int, "float": float, "str": str}
_PLAIN_TYPES = ("int", "float", "str", "bool", "list", "tuple", "dict", "NoneType", "Tensor", "ndarray")


def formatted(data: Any, spec: Any) -> str:
    if re.search(r"\d{3}", spec):  # a width that would take much memory
        raise Unclear
    return format(data, spec)


def lifted(call: Call, data: Any) -> Any:
    """A plain Python result as the interpreter's data."""
    if isinstance(data, list | tuple):
        call.machine.spend(len(data) // 8)
        return Items(type(data).__name__, [call.new(lifted(call, each)) for each in data])
    return data if isinstance(data, CONSTANTS) else Unknown()


@stub("builtins.abs builtins.round builtins.ord builtins.chr builtins.divmod")
def _pure(call: Call) -> Any:
    with attempt():
        if call.name == "round" and any(abs(each.number or 0) > MAX_DIGITS for each in call.arguments[1:]):
            raise Unclear
        return lifted(call, _PURE[call.name](*map(constant, call.arguments)))  # type: ignore[operator]
    first = call.arguments[0].data
    return first if isinstance(first, Tensor) else Unknown("int" if call.name == "ord" else type_name(first))


@stub("builtins.int builtins.float builtins.str", "value")
def _convert(call: Call) -> Any:
    if not call.arguments:
        return _CONVERSIONS[call.name]()
    value = call["value"]
    if type_name(value.data) == call.name and not value.other:
        return value
    if isinstance(value.data, CONSTANTS):
        return _CONVERSIONS[call.name](value.data)
    if isinstance(value.data, Tensor) and call.name != "str":
        need_single(call.machine, value, "number")
    if call.name == "str":
        return Unknown("str")
    span = Unknown("", 0, 1) if type_name(value.data) == "bool" else span_of(value)
    span.type, span.varies, span.has_fractions = call.name, True, span.has_fractions and call.name != "int"
    if call.name == "int" and span.low is not None and span.low == span.high:
        return span.low
    by = "item" if isinstance(value.data, Tensor) and value.data.needs_grad else call.name
    return call.machine.new(span, by)


@stub("builtins.bool", "value")
def _bool(call: Call) -> Any:
    holds = truth(call.machine, call["value"])
    return Unknown("bool") if holds is None else holds


@stub("builtins.len", "value")
def _len(call: Call) -> Any:
    found = call.machine.length(call["value"])
    return found if isinstance(call["value"].data, Tensor) else call.new(found.data, of=call["value"])


@stub("builtins.range tqdm..trange")
def _range(call: Call) -> Any:
    for each in call.arguments:
        call.machine.uses(each, "size", None if type_name(each.data) in ("int", "bool", "", "Tensor") else False)
        call.machine.use_size(each)
    with attempt():
        return call.machine.counting(range(*map(constant, call.arguments)))
    start = bounds(call.arguments[0].data)[0] if len(call.arguments) > 1 else 0
    end = bounds(call.arguments[min(1, len(call.arguments) - 1)].data)[1]
    return Items("range", [call.new(Unknown("int", start, end and end - 1))] * 3, None)


@stub("builtins.list builtins.tuple builtins.iter builtins.reversed tqdm..tqdm collections.deque", "iterable")
def _sequence(call: Call) -> Any:
    found = call.machine.iterate(call["iterable"]) if call.get("iterable") else Items("list", [])
    kind = call.name if call.name in ("list", "tuple") else "deque" if call.name == "deque" else "iterator"
    return Items(kind, found.items[:: -1 if call.name == "reversed" else 1], found.skipped)


@stub("builtins.set builtins.frozenset", "iterable")
def _set(call: Call) -> Any:
    found = _sequence(call)
    with attempt():
        distinct = {constant(each): each for each in found.items}
        return Items("set", list(distinct.values()), 0 if found.skipped == 0 else None)
    return Items("set", found.items, None)


@stub("builtins.sorted", "iterable")
def _sorted(call: Call) -> Any:
    found = call.machine.iterate(call["iterable"])
    with attempt():
        if not call.get("key"):
            return Items(
                "list", sorted(found.items, key=constant, reverse=call.constant("reverse", False)), found.skipped
            )
    return Items("list", [join(found.items)] * len(found.items) if found.items else [], found.skipped)


@stub("builtins.enumerate", "iterable start")
def _enumerate(call: Call) -> Any:
    found, start = call.machine.iterate(call["iterable"]), call.constant("start", 0)
    numbers: list[Any] = list(range(start, start + len(found.items)))
    if numbers and found.skipped != 0:
        numbers[-1] = Unknown("int") if found.length is None else start + found.length - 1
    pairs = [Items("tuple", [call.new(number), item]) for number, item in zip(numbers, found.items, strict=True)]
    return Items("iterator", [*map(call.new, pairs)], found.skipped)


@stub("builtins.zip")
def _zip(call: Call) -> Any:
    found = [call.machine.iterate(each) for each in call.arguments]
    if not call.keywords.is_complete:  # `zip(*rows)`, of rows that are not all listed
        columns = zip(*(each.items for each in found), strict=False)
        return Items("iterator", [call.new(Items("tuple", list(each), None)) for each in columns], found[0].skipped)
    lengths = [each.length for each in found]
    length = None if None in lengths else min(each or 0 for each in lengths)
    count = max(len(each.items) for each in found) if length is None else min(length, max(len(e.items) for e in found))
    columns = [_stretched(call, each, count) for each in found]  # type: ignore[assignment]
    rows = [call.new(Items("tuple", list(row))) for row in zip(*columns, strict=True)]
    call.machine.spend(len(rows) // 4)
    return Items("iterator", rows, None if length is None else length - count)


def _stretched(call: Call, found: Items, count: int) -> list[Value]:
    """That many items, with the last still last."""
    items = found.items or [call.machine.unknown()]
    return items[:count] if len(items) >= count else items[:1] * (count - len(items)) + items


@stub("builtins.map", "function iterable")
def _map(call: Call) -> Any:
    machine = call.machine
    return machine.mapped(machine.iterate(call["iterable"]), lambda each: machine.call(call["function"], [each]), "map")


@stub("builtins.filter", "function iterable")
def _filter(call: Call) -> Any:
    machine, found = call.machine, call.machine.iterate(call["iterable"])
    tests = machine.mapped(found, lambda each: machine.call(call["function"], [each]) if call.get("function") else each)
    holds = [truth(machine, each) for each in tests.items]
    kept = [replace(each, other=None) for each, test in zip(found.items, holds, strict=False) if test is not False]
    return Items("filter", kept, 0 if tests.skipped == 0 and None not in holds else None)


@stub("builtins.next", "iterator")
def _next(call: Call) -> Any:
    found = call.machine.iterate(call["iterator"])
    return found.items.pop(0) if len(found.items) > 1 and found is call["iterator"].data else found.items[0]


@stub("builtins.min builtins.max")
def _extreme(call: Call) -> Any:
    found = call.machine.iterate(call.arguments[0]) if len(call.arguments) == 1 else Items("tuple", [*call.arguments])
    with attempt():
        if found.skipped == 0 and not call.get("key"):
            return (min if call.name == "min" else max)(found.items, key=constant)
    common = join(found.items).data
    return replace(common, varies=False) if isinstance(common, Unknown) else common


@stub("builtins.sum", "iterable start")
def _sum(call: Call) -> Any:
    found, total = call.machine.iterate(call["iterable"]), call.get("start") or call.new(0)
    for each in found.items:
        total = call.machine.operate("Add", total, each)
    return total if found.skipped == 0 or isinstance(total.data, Tensor) else Unknown(type_name(total.data))


@stub("builtins.any builtins.all", "iterable")
def _any(call: Call) -> Any:
    found = call.machine.iterate(call["iterable"])
    holds, decisive = {truth(call.machine, each) for each in found.items}, call.name == "any"
    return decisive if decisive in holds else Unknown("bool") if None in holds or found.skipped != 0 else not decisive


@stub("builtins.dict collections.OrderedDict", "source")
def _dict(call: Call) -> Any:
    table = Table()
    if (source := call.get("source")) and call.arguments:
        if isinstance(source.data, Table):
            table.update(source.data)
        else:
            found = call.machine.iterate(source)
            table.is_complete = found.skipped == 0
            for pair in found.items:
                table.put(*pair.data.items)
    table.update(call.keywords)
    return table


@stub("builtins.vars", "object")
def _vars(call: Call) -> Any:
    data = call["object"].data
    if isinstance(data, Table):
        return replace(data, type="dict")
    return Table(data.attributes, {name: Value(name, each.step) for name, each in data.attributes.items()})


@stub("builtins.isinstance", "value classes")
def _isinstance(call: Call) -> Any:
    data, given = call["value"].data, call["classes"].data
    classes = [each.data for each in given.items] if isinstance(given, Items) else [given]
    names = {each.name.rpartition(".")[2] for each in classes}
    if isinstance(data, Object):
        lineage = list(data.cls.lineage()) if data.cls else []
        if names & set(data.kinds) or any(each in lineage for each in classes):
            return True
        return False if "Layer" in data.kinds or names <= set(_PLAIN_TYPES) else Unknown("bool")
    if type_name(data) in _PLAIN_TYPES and all(
        isinstance(each, Class) or n in _PLAIN_TYPES for each in classes for n in names
    ):
        return type_name(data) in names
    return Unknown("bool")


@stub("torch.is_tensor", "value")
def _is_tensor(call: Call) -> Any:
    kind = type_name(call["value"].data)
    return kind == "Tensor" if kind else Unknown("bool")


@stub("builtins.getattr builtins.hasattr", "object name default")
def _getattr(call: Call) -> Any:
    owner, name = call["object"], call.constant("name")
    data = owner.data
    is_listed = isinstance(data, Table) and data.type != "dict" and data.is_complete
    if is_listed and name not in data.values and (call.name == "hasattr" or "default" in call.named):
        return False if call.name == "hasattr" else absent(call, owner, call["name"])
    if call.name == "hasattr":
        return True if is_listed or name in getattr(data, "attributes", ()) else Unknown("bool")
    return call.machine.attribute(owner, name)


def absent(call: Call, mapping: Value, key: Value) -> Value:
    """The default that stands in for a key that is not there."""
    default = call.named.get("default")
    return default if default and default.data is not None else call.machine.new(None, "get", mapping=mapping, key=key)


@stub("builtins.setattr", "object name value")
def _setattr(call: Call) -> None:
    data = call["object"].data
    if isinstance(data, Table):
        data.put(call["name"], call["value"])
    else:
        data.attributes[call.constant("name")] = call["value"]


@stub("builtins.super")
def _super(call: Call) -> Any:
    function = call.machine.frames[-1].function
    instance = call.machine.frames[-1].scope.names[function.node.args.args[0].arg]  # type: ignore[union-attr]
    lineage = list(instance.data.cls.lineage())
    later = lineage[lineage.index(function.owner) + 1 :]  # type: ignore[union-attr]
    return Object("super", call.machine.step("super"), state={"self": instance, "lineage": later})


@stub("builtins.print")
def _print(call: Call) -> None:
    return None


@stub("functools.partial", "function")
def _partial(call: Call) -> Any:
    made = call.machine.build("partial")
    made.data.state["call"] = call
    return made


@stub("partial.__call__")
def _call_partial(call: Call) -> Any:
    first, keywords = call.receiver.state["call"], Table()
    keywords.update(first.keywords)
    keywords.update(call.keywords)
    return call.machine.call(first["function"], [*first.arguments[1:], *call.arguments[1:]], keywords)


@stub("copy.copy copy.deepcopy", "value")
def _copy(call: Call) -> Any:
    return _copied(call, call["value"], {} if call.name == "deepcopy" else None)


def _copied(call: Call, value: Value, seen: dict[int, Any] | None) -> Value:
    data = value.data
    if not isinstance(data, Items | Table | Object | Tensor):
        return value
    call.machine.spend()
    if seen is not None and id(data) in seen:
        return Value(seen[id(data)], value.step)
    result = replace(data)
    if seen is not None:
        seen[id(data)] = result

    def inner(each: Value) -> Value:
        return each if seen is None else _copied(call, each, seen)

    if isinstance(result, Items):
        result.items = [*map(inner, result.items)]
    elif isinstance(result, Table):
        result.values, result.keys = {key: inner(each) for key, each in result.values.items()}, dict(result.keys)
    elif isinstance(result, Object):
        result.attributes, result.state = (
            {key: inner(each) for key, each in result.attributes.items()},
            dict(result.state),
        )
    else:
        result.writes = []
    return Value(result, value.step)
