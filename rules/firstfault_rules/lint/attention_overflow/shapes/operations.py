"""The shape or the value of each operation's result, given those of its operands."""

import ast
from collections.abc import Hashable
from typing import Protocol

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation, integers, literal
from firstfault_engine.analysis.module import argument
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS
from firstfault_rules.lint.attention_overflow.shapes.sizes import (
    INFERRED,
    ONE,
    Shape,
    Size,
    filled_in,
    product,
    rearranged,
    smaller,
    unknown,
)

SUBSEQUENT_MASK = "generate_square_subsequent_mask"  # of nn.Transformer

_SAME_SHAPE = CASTS | {
    "contiguous", "clone", "detach", "cuda", "cpu", "bool", "long", "int", "byte", "logical_not", "tril", "triu",
    "dropout", "identity", "normalize", "layer_norm", "relu", "gelu", "silu", "tanh", "abs", "Parameter", "ones_like",
    "zeros_like", "full_like", "randn_like", "rand_like", "fill", "softmax", "setitem",
    "flip", "roll", "cos", "sin", "exp",
}  # fmt: skip
_BROADCASTING = ARITHMETIC | {"and", "or", "logical_and", "logical_or", "masked_fill", "where", "eq", "ne"}
_SAME_SHAPE_LAYERS = {"LayerNorm", "RMSNorm", "GroupNorm", "ReLU", "GELU", "SiLU"}
_FACTORIES = {"ones", "zeros", "rand", "randn", "empty"}
_SAME_NUMBER = {"builtins.float", "tensor", "as_tensor", "float"}
_ROOTS = {"math.sqrt": 0.5, "numpy.sqrt": 0.5, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}


class Inference(Hashable, Protocol):
    """What is asked about the operands. `inference.Shapes` answers."""

    def_use: DefUse

    def shape(self, node: Node | Binding) -> Shape: ...
    def number(self, node: Node | Binding) -> Size: ...
    def sizes(self, arguments: list[ast.expr]) -> list[Size] | None: ...
    def listed(self, node: ast.expr) -> Shape | None: ...
    def pieces(self, node: Node, count: int | None) -> list[Shape]: ...
    def broadcast(self, operands: list[ast.expr]) -> Shape: ...
    def layer_of(self, call: Operation | None) -> ast.Call | None: ...
    def outermost(self) -> "Inference": ...
    def before_new_axes(self, shape: Shape, view: Operation, added: int) -> Shape: ...


def number_of_result(shapes: Inference, operation: Operation) -> Size | None:
    """Returns the value of an operation on numbers, or of a read of a size. None if it is not known."""
    name, args = operation.name, operation.args
    if name == "size" and (axis := operation.argument(1, "dim")):
        return _size_at(shapes.shape(args[0]), axis)
    if name == "getitem":
        return _size_at(shapes.listed(args[0]), args[1])
    if name in _SAME_NUMBER and args:
        return shapes.number(args[0])
    if name in _ROOTS and len(args) == 1:
        return shapes.number(args[0]) ** _ROOTS[name]
    if len(args) != 2 or operation.keywords:
        return None
    left, right = map(shapes.number, args)
    if name in ("pow", "math.pow"):
        return None if right.powers else left**right.factor
    if name in ("mul", "div", "floor_divide"):
        return left * right if name == "mul" else left / right if name == "div" else (left / right).floor()
    return unknown(name, left, right) if name in ("add", "sub") else None


def shape_of_result(shapes: Inference, operation: Operation) -> Shape | None:
    """Returns the shape of an operation's result, or None if it is not known."""
    name, args = operation.name, operation.args
    if name in _FACTORIES or name.removeprefix("new_") in (*_FACTORIES, "full"):
        listed = args[name.startswith("new_") :][: 1 if name.endswith("full") else None]
        return Shape(tuple(sizes)) if (sizes := shapes.sizes(listed)) else None
    if operation.subject is None:
        return None
    if name == "arange":
        return Shape((shapes.number(args[0]),)) if len(args) == 1 and "end" not in operation.keywords else None
    if name == SUBSEQUENT_MASK:
        return Shape((shapes.number(args[-1]),) * 2) if len(args) == 1 else None
    if name == "cat" and (parts := shapes.pieces(operation.subject, None)):
        place = parts[0].place(literal(operation.argument(1, "dim") or ast.Constant(0)))
        return None if place is None else parts[0].with_axes(place, place + 1, unknown(shapes, operation.node))
    if name in _BROADCASTING:
        return shapes.broadcast([*args, *operation.keywords.values()])
    if name == "getitem" and shapes.def_use.name_of(args[0]) in ("chunk", "split", "unbind"):
        return None
    shape = shapes.shape(operation.subject)
    layer = shapes.layer_of(operation)
    if name in _SAME_SHAPE or shapes.def_use.name_of(layer) in _SAME_SHAPE_LAYERS:
        return shape
    if layer and shapes.def_use.name_of(layer) == "Linear" and (width := argument(layer, 1, "out_features")):
        return shape.with_axes(-1, len(shape.sizes), shapes.outermost().number(width))
    if name == "getitem":
        return _shape_of_item(shapes, shape, operation)
    if name == "repeat_interleave":
        place = shape.place(literal(operation.argument(2, "dim")))
        return None if place is None else shape.with_axes(place, place + 1, unknown(shapes, operation.node))
    if name == "rearrange" and isinstance(pattern := literal(operation.argument(1, "pattern")), str):
        return rearranged(shape, pattern, {key: shapes.number(size) for key, size in operation.keywords.items()})
    if name in ("view", "reshape", "expand") and (sizes := shapes.sizes(args[1:])):
        if name == "expand":
            old = [ONE] * len(sizes) + list(shape.sizes)
            return Shape(tuple(old[n - len(sizes)] if s == INFERRED else s for n, s in enumerate(sizes)))
        total = unknown(shapes, operation.node) if shape.is_open else product(shape.sizes)
        return Shape(tuple(filled_in(sizes, total)))
    shape = shapes.before_new_axes(shape, operation, int(name == "unsqueeze"))
    return None if operation.keywords else _with_axes_moved(shape, name, integers(args[1:]))


def _shape_of_item(shapes: Inference, shape: Shape, item: Operation) -> Shape | None:
    index = item.args[1]
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    is_new = [isinstance(part, ast.Constant) and part.value is None for part in parts]
    dots = [literal(part) is ... for part in parts]
    shape = shapes.before_new_axes(shape, item, sum(is_new))
    skipped = len(shape.sizes) - (len(parts) - sum(is_new) - sum(dots))
    if skipped < 0 or sum(dots) > 1 or (shape.is_open and not any(dots[:1])):
        return None
    old, new = list(shape.sizes), []
    for part, adds_axis in zip(parts, is_new, strict=True):
        if adds_axis:
            new.append(ONE)
        elif literal(part) is ...:
            new, old = new + old[:skipped], old[skipped:]
        elif isinstance(part, ast.Slice):
            size = old.pop(0)
            end = shapes.number(part.upper) if part.upper else size
            new.append(unknown(shapes, part) if part.lower or part.step or end.factor < 0 else smaller(size, end))
        elif type(literal(part)) is int:
            old.pop(0)
        else:
            return None
    return Shape((*new, *old), shape.is_open)


def _size_at(shape: Shape | None, axis: ast.expr) -> Size | None:
    if shape is None or not isinstance(index := literal(axis), int):
        return None
    place = shape.place(index)
    return unknown(shape, index) if place is None else shape.sizes[place]


def _with_axes_moved(shape: Shape, name: str, axes: list[int] | None) -> Shape | None:
    if name == "unsqueeze" and axes:
        place = shape.with_axes(0, 0, ONE).place(axes[0])
        return None if place is None else shape.with_axes(place, place, ONE)
    if name == "mT" or (name in ("T", "t") and not shape.is_open and len(shape.sizes) == 2):
        name, axes = "transpose", [-2, -1]
    places = [place for axis in axes or [] if (place := shape.place(axis)) is not None]
    if not places or len(places) != len(axes or []):
        return None
    if name == "transpose" and len(places) == 2:
        swap = dict(zip(places, reversed(places), strict=True))
        return Shape(tuple(shape.sizes[swap.get(n, n)] for n in range(len(shape.sizes))), shape.is_open)
    if name == "flatten":
        start, end = places[0], places[1] + 1 if places[1:] else len(shape.sizes)
        return shape.with_axes(start, end, product(shape.sizes[start:end]))
    return Shape(tuple(shape.sizes[place] for place in places)) if name == "permute" else None
