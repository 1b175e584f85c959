"""Finds the roots of sums of squares by which hand-written norms divide."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import calls_of, helper_of, received
from firstfault_engine.analysis.def_use.kinds import is_upcast, kind_of, shows_tensor
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.def_use.products import product_at
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, CLAMPS, POOLS, VIEWS

REDUCTIONS = frozenset({"mean", "sum", "nanmean", "nansum", "cumsum", "reduce", *POOLS})
DOT_PRODUCTS = ("einsum", "vecdot", "dot")
# What a statistic goes through and stays one.
ADJUSTMENTS = VIEWS | CASTS | CLAMPS | {"add", "sub", "abs", "reciprocal", "masked_fill", "nan_to_num"}
_VARIANCES = ("var", "var_mean")
_LENGTHS = ("norm", "vector_norm", "std")  # these are safe, but their squares are not


class Square(NamedTuple):
    operation: Operation
    node: ast.expr
    operand: ast.expr
    is_reduced: bool = True


class Norm(NamedTuple):
    root: Operation
    squares: list[Square]
    is_divisor: bool  # something is seen to be divided by the root
    earlier_roots: tuple[Operation, ...] = ()  # of the same statistic, as in the branches with and without a weight


def find_norms(def_use: DefUse) -> Iterator[Norm]:
    module = def_use.module
    powers = [node for node in module.nodes(ast.BinOp) if isinstance(node.op, ast.Pow) and _takes_root(node.right)]
    norms: dict[tuple[ast.expr, ...], Norm] = {}
    for node in sorted([*module.calls("sqrt", "rsqrt", "sqrt_", "rsqrt_", "pow"), *powers], key=module.end):
        root = def_use.operation(node)
        if not root or not root.subject or not is_root(root):
            continue
        squares = squares_under(def_use, root.subject, _order(root.argument(1, "exponent")))
        is_divisor = bool(squares) and (is_inverse(root) or divides(def_use, root.node))
        if is_divisor or (squares and _is_made_for_dividing(def_use, root, squares)):
            earlier = norms.get(key := tuple(square.node for square in squares))
            norms[key] = Norm(root, squares, is_divisor, (*earlier.earlier_roots, earlier.root) if earlier else ())
    yield from norms.values()


def second_moments(def_use: DefUse) -> Iterator[Square]:
    """Yields the square in `mean(x * x, axes)`, where its function also takes `mean(x, axes)` and an inverse root."""
    module = def_use.module
    for function in {module.function_of(root): None for root in module.calls("rsqrt")}:
        calls = (call for call in module.calls("mean") if module.function_of(call) is function)
        means = [mean for mean in map(def_use.operation, calls) if mean and mean.argument(1, "dim", "axis")]
        for second in means if len(means) > 1 else ():
            squares = squares_under(def_use, second.node) if isinstance(second.node, ast.expr) else []
            yield from (each for each in squares if any(_are_alike(first.subject, each.operand) for first in means))


def is_root(operation: Operation) -> bool:
    exponent = operation.argument(1, "exponent")
    return operation.name in ("sqrt", "rsqrt") or (operation.name == "pow" and _takes_root(exponent))


def is_inverse(operation: Operation) -> bool:
    """Whether it is a root or a power that divides."""
    exponent = operation.argument(1, "exponent") if operation.name == "pow" else None
    return operation.name in ("rsqrt", "reciprocal") or (exponent is not None and ast.unparse(exponent)[0] == "-")


def squares_under(def_use: DefUse, statistic: ast.expr, order: ast.expr | None = None) -> list[Square]:
    """Returns the squares, or powers of this `order`, that a reduction sums into a value, in source order."""
    squares: dict[ast.expr, Square] = {}
    pending: list[tuple[Node, bool]] = [(statistic, False)]
    passed: dict[Binding, ast.expr] = {}  # to the helpers on the way, such as a masked mean
    for node, is_inside in pending:
        for origin in def_use.origins(node) or []:
            operation = def_use.operation(origin)
            following: list[ast.expr] = []
            if operation and (square := _square(def_use, operation, order)):
                reduces = operation.name in _VARIANCES + DOT_PRODUCTS or def_use.name_of(square.operand) in _LENGTHS
                squares[square.node] = square._replace(is_reduced=is_inside or reduces)
            elif operation and (operation.name in REDUCTIONS or operation.name in VIEWS | CASTS):
                following = operation.args[:1]
            elif operation and operation.name in ADJUSTMENTS:
                following = operation.args
            elif operation and operation.name in ("mul", "div"):
                tensors = [arg for arg in operation.args if not kind_of(def_use, arg)]
                following = tensors[:1] if len(tensors) == 1 or operation.name == "div" else []
                following += [factor for factor in tensors if _is_weighed_square(def_use, factor)]
            elif origin is None and isinstance(node, ast.Name):
                unpacked = (binding.unpacked for binding in def_use.bindings(node))
                following = [whole for whole in unpacked if whole and def_use.name_of(whole) == "var_mean"]
                following += [passed[binding] for binding in def_use.bindings(node) if binding in passed]
            elif (helper := helper_of(def_use, origin)) and helper.def_use is def_use:
                passed |= helper.arguments()
                last = helper.function.body[-1]
                following = [last.value] if isinstance(last, ast.Return) and last.value else []
            is_within = is_inside or def_use.name_of(origin) in REDUCTIONS
            pending += ((more, is_within) for more in following if (more, is_within) not in pending)
    found = sorted(squares.values(), key=lambda square: def_use.module.start(square.node))
    if not any(square.is_reduced for square in found):
        return []
    # Beside the sum there may be the square of a mean, or that of a plain number such as `eps**2`.
    return [square for square in found if square.is_reduced or is_of_tensor(def_use, square)]


def is_of_tensor(def_use: DefUse, square: Square) -> bool:
    is_summed = any(use and use.name in REDUCTIONS for _, use in def_use.consumers(square.node))
    return isinstance(square.node, ast.Call) or is_summed or shows_tensor(def_use, square.operand)


def downcasts_under(def_use: DefUse, root: Operation) -> Iterator[Operation]:
    """Yields the casts between the reduction and its root that may narrow the statistic again."""
    for cast in def_use.sources(root.args[0], (ADJUSTMENTS - CASTS) | {"div"}):
        if cast.name in CASTS and not is_upcast(def_use, cast):
            yield cast


def _is_weighed_square(def_use: DefUse, factor: ast.expr) -> bool:
    """Whether it is one factor of `x**2 * mask`, or of a product of two sums of squares."""
    return any(_square(def_use, source, None) for source in def_use.sources(factor, VIEWS | REDUCTIONS))


def _square(def_use: DefUse, operation: Operation, order: ast.expr | None) -> Square | None:
    name, operand, other = operation.name, operation.subject, operation.argument(1, "exponent", "other")
    if product := product_at(def_use, operation.node) if name == "einsum" else None:
        terms = str(literal(product.pattern)).partition("->")[0].split(",")
        is_elementwise = len(terms) == 2 and terms[0].strip() == terms[1].strip()
        operand, other = product.left, product.right if is_elementwise else None
    is_square = (
        name == "square"
        or name in _VARIANCES
        or (name == "pow" and literal(other) == 2)
        or (name == "pow" and _are_alike(other, order))
        or (name in ("mul", *DOT_PRODUCTS) and _are_alike(operand, other))
    )
    return (
        Square(operation, operation.node, operand)
        if is_square and operand and isinstance(operation.node, ast.expr)
        else None
    )


def _are_alike(one: ast.expr | None, other: ast.expr | None) -> bool:
    return one is not None and type(one) is type(other) and other is not None and ast.dump(one) == ast.dump(other)


def _takes_root(exponent: ast.expr | None) -> bool:
    """Whether the exponent is a half, `1 / p`, or another fraction such as the beta of a local response norm."""
    size = exponent.operand if isinstance(exponent, ast.UnaryOp) else exponent
    is_fraction = isinstance(number := literal(size), float) and 0 < number < 1
    return is_fraction or (size is not None and last_name(size) == "beta") or _order(exponent) is not None


def _order(exponent: ast.expr | None) -> ast.expr | None:
    """The p of an exponent `1 / p`."""
    match exponent:
        case ast.BinOp(left=one, op=ast.Div(), right=order) if literal(one) in (1, -1):
            return order
    return None


def _is_made_for_dividing(def_use: DefUse, root: Operation, squares: list[Square]) -> bool:
    """Whether it keeps its axis, or is a spread that is kept from zero. A distance or an error figure is neither."""
    subtracted = [found.args[1] for square in squares for found in _differences(def_use, square.operand)]
    is_centred = any(_is_mean(def_use, term) for term in subtracted)
    if subtracted and not is_centred:
        return False
    is_spread = is_centred or any(s.operation.name in _VARIANCES or _is_mean(def_use, s.operand) for s in squares)
    if is_spread and any(_keeps_from_zero(step) for step in def_use.sources(root.args[0], VIEWS)):
        return True
    reductions = [square.operation for square in squares if square.operation.name in _VARIANCES]
    reductions += (use for square in squares for _, use in def_use.consumers(square.node) if use)
    keeps = (found.argument(2, "keepdim", "keepdims") for found in reductions)
    return any(keep is not None and (literal(keep) is True or "keep" in ast.unparse(keep)) for keep in keeps)


def _differences(def_use: DefUse, operand: ast.expr) -> list[Operation]:
    return [found for found in def_use.sources(operand, VIEWS | {"abs"}) if found.name == "sub" and found.args[1:]]


def _is_mean(def_use: DefUse, value: ast.expr) -> bool:
    if any(isinstance(call, ast.Call) and last_name(call).endswith("_mean") for call in def_use.origins(value, VIEWS)):
        return True
    sources = def_use.sources(value, VIEWS | {"div"})
    return any(source.name in REDUCTIONS and source.argument(1, "dim", "axis") for source in sources)


def _keeps_from_zero(step: Operation) -> bool:
    floor = step.argument(1, "min", "other") if step.name in ("add", "clamp", "clamp_min") else None
    is_tiny = isinstance(number := literal(floor), float) and 0 < number < 0.01
    return is_tiny or (floor is not None and "eps" in ast.unparse(floor).lower())


def divides(def_use: DefUse, value: Node) -> bool:
    """Whether it ends up as a divisor, here or in a caller."""
    pending = [value]
    for node in pending:
        for use, operation in def_use.consumers(node):
            following: list[Node] = []
            if operation is None:
                function = def_use.module.function_of(use)
                calls = (
                    calls_of(def_use, function) if function and isinstance(def_use.consumer(use), ast.Return) else []
                )
                following = [found for call in calls for found in received(def_use, use, def_use, call)]
            elif is_inverse(operation) or (operation.name == "div" and use is operation.argument(1, "other")):
                return True
            elif operation.name in ADJUSTMENTS or is_root(operation) or _is_rescaling(def_use, operation, use):
                following = [operation.node]
            pending += (more for more in following if more not in pending)
    return False


def _is_rescaling(def_use: DefUse, operation: Operation, use: ast.expr) -> bool:
    return operation.name in ARITHMETIC and all(arg is use or kind_of(def_use, arg) for arg in operation.args)
