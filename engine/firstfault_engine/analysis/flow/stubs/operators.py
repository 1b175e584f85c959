"""Models Python's operators, on tensors, numbers and containers."""

import ast
import operator
from collections.abc import Callable
from itertools import islice
from typing import Any

from firstfault_engine.analysis.configuration import DATA_SUFFIXES
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    FOREIGN,
    INTEGERS,
    LAYERS,
    MASK,
    MAX_ITEMS,
    NONE,
    NUMBER,
    WEIGHTS,
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    Library,
    ListValue,
    OneOf,
    Package,
    Plain,
    Section,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    constants,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs.arithmetic import indexed, on_unknowns, with_facts
from firstfault_engine.analysis.flow.stubs.configuration import ENVIRONMENT, environment_variable, section_item
from firstfault_engine.analysis.flow.stubs.demands import Argument, note_operator
from firstfault_engine.analysis.flow.stubs.reflection import named_in, named_target
from firstfault_engine.analysis.flow.stubs.tensors import compute

_SMALLEST_LOSS_SCALE = 64

_OPERATORS: dict[type, tuple[str, Callable[[Any, Any], Any] | None]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: (
        "pow",
        lambda base, power: base**power if 0 <= power <= 128 and abs(base) < 1e3 else float(base) ** power,
    ),
    ast.MatMult: ("matmul", None),
}


def binary(
    state: State, kind: ast.operator, left: Value, right: Value, node: ast.expr, is_in_place: bool = False
) -> Value:
    name, on_numbers = _OPERATORS.get(type(kind), ("bitwise", None))
    if type(left) is ListValue or type(right) is ListValue:
        return _on_lists(name, left, right)
    if type(left) is DictValue and type(right) is DictValue:
        return DictValue(left.entries | right.entries, left.exact and right.exact)
    if isinstance(kind, ast.BitAnd) and any(type(side) is Const and side.value is False for side in (left, right)):
        return MASK if as_tensor(left) or as_tensor(right) else Const(False)  # as in `half &= on_gpu`
    if name == "matmul" and FOREIGN in (left, right):
        return FOREIGN
    if name == "matmul" or as_tensor(left) or as_tensor(right):
        if name == "pow" and constants(right) in ([0.5], [-0.5]):
            name = "sqrt" if constants(right) == [0.5] else "rsqrt"
        result = _on_tensors(state, name, left, right, node)
        if is_in_place and type(left) is Tensor and left.dtype != "other":  # nothing is promoted
            result = result._replace(dtype=left.dtype, origin=left.origin, varies=left.varies)
        return result if name == "bitwise" else with_facts(state, name, Call(node, (left, right)), result, is_in_place)
    if type(right) is Const and isinstance(right.value, str) and right.value.endswith(DATA_SUFFIXES):
        return right  # a path stands for its last part
    plain = join_all(_on_plain(on_numbers, one, other) for one in options(left) for other in options(right))
    return on_unknowns(state, name, left, right, node, is_in_place) if type(plain) is Unknown and on_numbers else plain


def _on_tensors(state: State, name: str, left: Value, right: Value, node: ast.expr) -> Tensor:
    if name == "bitwise":
        return MASK if MASK in (left, right) else INTEGERS
    if name == "matmul":
        note_operator(state, name, [Argument(left), Argument(right)], node)
    result = compute(state, name, (left, right), node)
    default = state.process[WEIGHTS]
    is_of_integers = all(tensor.dtype == "other" for tensor in filter(None, map(as_tensor, (left, right))))
    if is_of_integers and (name == "div" or result.dtype == "fp32") and type(default) is DType and default.origin:
        return Tensor(default.dtype, default.origin)  # integers become floats of the default dtype
    if name == "div" and result.dtype == "other":
        return Tensor("fp32")
    if name == "mul" and result.unscaled and any(map(_may_be_loss_scale, (left, right))):
        return result._replace(unscaled=None)
    return result


def _may_be_loss_scale(value: Value) -> bool:
    is_large = any(type(number) in (int, float) and number >= _SMALLEST_LOSS_SCALE for number in constants(value))
    return is_large or any(type(option) is Unknown and "scale" in option.name for option in options(value))


def _on_plain(on_numbers: Callable[[Any, Any], Any] | None, left: Value, right: Value) -> Value:
    if on_numbers and type(left) is Const and type(right) is Const:
        if not {type(left.value), type(right.value)} <= {int, float}:
            return NUMBER
        try:
            result = on_numbers(left.value, right.value)
            float(result)  # raises for a complex result, and for an integer that would grow without bound
        except (ArithmeticError, TypeError):
            return NUMBER
        return Const(result)
    if FOREIGN in (left, right) and Unknown not in (type(left), type(right)):
        return FOREIGN
    return NUMBER if {type(left), type(right)} <= {Const, Plain} else Unknown()


def _on_lists(name: str, left: Value, right: Value) -> Value:
    lists = [side for side in (left, right) if type(side) is ListValue]
    items = [item for side in lists for item in side.items]
    is_exact = name == "add" and len(lists) == 2 and all(side.exact for side in lists)
    return ListValue(items[:MAX_ITEMS], is_exact and len(items) <= MAX_ITEMS)


def unary(state: State, node: ast.UnaryOp, operand: Value) -> Value:
    kind = node.op
    if type(operand) is OneOf:
        return join_all(unary(state, node, option) for option in operand.options)
    if isinstance(kind, ast.Invert):
        return MASK
    if type(operand) is Tensor and isinstance(kind, ast.USub):
        return with_facts(state, "neg", Call(node, [operand]), operand)
    if type(operand) is Const and type(operand.value) in (int, float) and isinstance(kind, ast.USub):
        return Const(-operand.value)
    return Unknown() if type(operand) is Unknown else operand


def subscript(state: State, container: Value, key: Value, is_slice: bool = False) -> Value:
    if state.audit and type(container) is Tensor and not is_slice and not container.guessed:
        parts = key.items if type(key) is ListValue else [key]
        return container._replace(lost_an_axis=NONE not in parts and not any(map(as_tensor, parts)))
    if type(container) is Tensor:
        if state.supposed_inputs and container.guessed and type(key) is Const and type(key.value) is str:
            return Unknown(key.value)  # what a model hands on under autocast is a mix of dtypes
        facts = indexed(container.facts, key, is_slice)
        return container if facts is container.facts else container._replace(facts=facts)
    if type(container) in (Plain, Class):
        return container
    if type(container) is OneOf:
        return join_all(subscript(state, option, key, is_slice) for option in container.options if option != NONE)
    if type(container) is ListValue:
        state.spend(len(container.items) // 8)
        return _slice(container, key) if is_slice else _item(container, key)
    if type(container) is DictValue:
        return table_item(container, key, None)
    if type(container) is Package:
        return named_in(state, container, key)
    if type(container) is Instance:
        if type(getter := state.method(container, "__getitem__")) is Function:
            return state.call(getter, Call(None, [key]))
        if LAYERS in container.attributes:
            part = subscript(state, container.attributes[LAYERS], key, is_slice)
            if not is_slice:
                return part
            sliced = state.new_instance(None, container.library, True)
            sliced.attributes |= container.attributes | {LAYERS: part}
            return sliced
    if type(key) is Const and isinstance(key.value, str):
        if type(container) is Section:
            return section_item(state, container, key.value)
        if type(container) is Unknown:
            is_target = key.value == "target" and not state.is_local and not state.running
            return (is_target and named_target(state, container)) or state.attribute(container, key.value)
    if container == ENVIRONMENT:
        return environment_variable(state, key)
    if type(container) is Library and container.name.startswith("typing."):
        return container
    item = Unknown(is_installed=type(container) is Library or (type(container) is Unknown and container.is_installed))
    if type(container) is Unknown:
        item.facts = indexed(container.facts, key, is_slice)
    if state.audit and type(container) is Library:  # such as an activation from a table of them
        state.audit.makers[item] = container.name
    return item


def table_item(table: DictValue, key: Value, default: Value | None) -> Value:
    """Returns a dict's item. With a key that is not known, any entry: that is how a flag picks a dtype."""
    found: list[Value] = []
    for option in options(key):
        if type(option) is Const and option.value in table.entries:
            found.append(table.entries[option.value])
        elif type(option) is Const:
            found += [value for other, value in table.entries.items() if type(other) is Unknown]
            found += [] if default is None else [default]
            found += [] if table.exact else [Unknown(f"options.{option.value}")]
        elif any(
            type(entry) is DType and entry.integer == "bool" for entry in islice(table.entries.values(), MAX_ITEMS)
        ):
            found.append(ANY_DTYPE)  # it translates the dtypes of data, and offers no choice of precision
        else:
            found += [*islice(table.entries.values(), MAX_ITEMS), *([] if default is None else [default])]
    return join_all(found)


def _item(container: ListValue, key: Value) -> Value:
    count = len(container.items)
    if container.exact and type(key) is Const and type(key.value) is int and -count <= key.value < count:
        return container.items[key.value]
    return join_all(container.items[:MAX_ITEMS])


def _slice(container: ListValue, bounds: Value) -> ListValue:
    known = [b.value for b in bounds.items if type(b) is Const] if type(bounds) is ListValue else []
    if container.exact and len(known) == 3 and known[2] != 0 and all(b is None or type(b) is int for b in known):
        return ListValue(container.items[slice(*known)])
    return ListValue(list(container.items), exact=False)
