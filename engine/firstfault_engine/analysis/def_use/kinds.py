"""Classifies an expression: a Python number, a tensor that only scales, a cast to fp32."""

import ast
import re
from typing import Literal

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import Operation, literal, spread_out
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS, CLAMPS, VIEWS

# "uniform" is a tensor that has one value along the last two axes, such as a temperature for each head.
Kind = Literal["number", "uniform"]

_DOUBLE = {"torch.float64", "torch.double"}
_WIDE = _DOUBLE | {"torch.float32", "torch.float", "torch.FloatTensor", "torch.cuda.FloatTensor"}
_ELEMENTWISE = ARITHMETIC | CLAMPS | {"pow", "floor_divide", "remainder", "builtins.min", "builtins.max", "numpy.power"}
_UNARY = CASTS | {"exp", "log", "sqrt", "rsqrt", "abs", "sigmoid", "softplus", "reciprocal", "numpy.sqrt"}
_FACTORIES = {"ones", "zeros", "rand", "randn", "empty"}
_NUMBER_TYPE = re.compile(r"\b(?:float|int)\b")
_MAX_DEPTH = 48


def kind_of(def_use: DefUse, node: Node | None, depth: int = 0) -> Kind | None:
    """Returns the expression's kind, or None where the code does not show it."""
    if node is None or depth > _MAX_DEPTH:
        return None
    if node not in def_use.kinds:
        def_use.kinds[node] = None
        def_use.kinds[node] = _read_kind(def_use, node, depth)
    return def_use.kinds[node]


def _read_kind(def_use: DefUse, node: Node, depth: int) -> Kind | None:
    if operation := def_use.operation(node):
        return _kind_of_result(def_use, operation, depth + 1)
    match node:
        case ast.Constant(value=value):
            return "number" if isinstance(value, int | float) else None
        case ast.BoolOp(values=options):
            return _kind_of_options(def_use, [*options], depth + 1)
        case ast.IfExp(body=body, orelse=orelse):
            return _kind_of_options(def_use, [body, orelse], depth + 1)
        case ast.Name() if bindings := def_use.bindings(node):
            kinds = [
                _kind_of_binding(def_use, binding, depth + 1)
                for binding in bindings
                if not _is_optional(def_use, binding)
            ]
            kind = _join(kinds)
        case ast.Name() | ast.Attribute() if (values := def_use.values(node)) != [node]:
            kind = _kind_of_options(def_use, values, depth + 1)
            if kind == "number" and any(
                isinstance(value and def_use.module.parent(value), ast.Call) for value in values
            ):
                return None  # it was given to `register_buffer`
        case ast.Attribute(attr="in_features" | "out_features" | "in_channels" | "out_channels" | "embedding_dim"):
            return "number"
        case ast.Attribute(value=owner):
            # A constructor's settings, as in `config.head_dim`.
            kind = "number" if _kind_of_options(def_use, [owner], depth + 1) == "number" else None
        case _:
            return None
    return kind or ("number" if def_use.numbers(node) else None)


def shows_tensor(def_use: DefUse, node: ast.expr) -> bool:
    """Whether the code leaves no doubt that this is a tensor, on which a method may be called."""
    origins = def_use.origins(node)
    results = [def_use.operation(origin) for origin in origins]
    if all(result and _gives_tensor(def_use, result) for result in results) and not kind_of(def_use, node):
        return True
    uses = (use for binding in def_use.bindings(node) for use in binding.uses) if isinstance(node, ast.Name) else ()
    if any(
        (found := def_use.operation(def_use.consumer(use))) and found.is_method and found.subject is use for use in uses
    ):
        return True
    precision = def_use.context.precision(node)
    return precision.dtype == "fp16" and not precision.is_assumed


def _gives_tensor(def_use: DefUse, result: Operation) -> bool:
    if isinstance(result.node, ast.Call):
        return "." not in result.name and result.name not in ("get", "pop")
    inner = (found for arg in result.args[:2] for found in def_use.sources(arg, VIEWS | ARITHMETIC))
    return any(
        isinstance(found.node, ast.Call) and _gives_tensor(def_use, found) and not kind_of(def_use, found.node)
        for found in inner
    )


def is_upcast(def_use: DefUse, operation: Operation | None) -> bool:
    """Whether it names fp32 or float64 as the dtype of its result."""
    if operation is None:
        return False
    named = [*operation.args[1:], operation.keywords.get("dtype")]
    return operation.name in ("float", "double") or any(dtype and is_wide(def_use, dtype) for dtype in named)


def is_named_mask(def_use: DefUse, tensor: ast.expr) -> bool:
    """Whether it is a view of something called `mask` or `padding_mask`."""
    return last_name(def_use.root(tensor)).lower().rpartition("_")[2] in ("mask", "masks")


def is_double(def_use: DefUse, tensor: ast.expr) -> bool:
    """Whether it was cast to float64, which autocast leaves alone."""
    casts = [def_use.operation(origin) for origin in def_use.origins(tensor, VIEWS | {"mul", "div"})]
    return all(cast and cast.name in CASTS and _names_double(def_use, cast) for cast in casts)


def _names_double(def_use: DefUse, cast: Operation) -> bool:
    given = [*cast.args[1:], *cast.keywords.values()]
    return cast.name == "double" or any(def_use.module.qualified(dtype) in _DOUBLE for dtype in given)


def is_wide(def_use: DefUse, dtype: ast.expr) -> bool:
    """Whether it is fp32 or float64, or is promoted to at least that."""
    origins = def_use.origins(dtype)
    return bool(origins) and all(_names_wide(def_use, origin) for origin in origins)


def _names_wide(def_use: DefUse, dtype: Node | None) -> bool:
    promotion = def_use.operation(dtype)
    named = promotion.args if promotion and promotion.name == "promote_types" else [dtype]
    return any(each and def_use.module.qualified(each) in _WIDE for each in named)


def sets_dtype(def_use: DefUse, operation: Operation | None) -> bool:
    """Whether it is a cast for certain, which `.to(target)` is not: the target may be a device."""
    if operation is None or operation.name not in CASTS:
        return False
    if operation.name != "to" or "dtype" in operation.keywords:
        return True
    return any(
        "dtype" in last_name(given).lower()
        or (def_use.module.qualified(given) or "").startswith("torch.")
        or is_wide(def_use, given)
        or any(source.name == "dtype" for source in def_use.sources(given))
        or def_use.context.precision(given).dtype in ("fp16", "bf16", "fp32")
        for given in operation.args[1:]
    )


def defaults_of(signature: ast.arguments) -> dict[ast.arg, ast.expr | None]:
    positional = [*signature.posonlyargs, *signature.args]
    defaults = dict[ast.arg, ast.expr | None](zip(reversed(positional), reversed(signature.defaults), strict=False))
    return defaults | dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))


def _kind_of_result(def_use: DefUse, operation: Operation, depth: int) -> Kind | None:
    name, args = operation.name, operation.args
    if name.startswith("math.") or name in ("builtins.float", "builtins.int", "builtins.len", "item", "numel"):
        return "number"
    if (name == "size" and len(args) == 2) or (name == "getitem" and _is_shape(def_use, args[0])):
        return "number"
    if name == "Parameter":  # a constructor's argument is taken for a number, but this one cannot be
        return "uniform" if kind_of(def_use, operation.subject, depth) == "uniform" else None
    if name in _UNARY or name == "numpy.log":
        return kind_of(def_use, operation.subject, depth)
    if name in _ELEMENTWISE:
        return _join([kind_of(def_use, arg, depth) for arg in [*args, *operation.keywords.values()]])
    if name in ("tensor", "as_tensor", "FloatTensor") and len(values := spread_out(args[:1])) == 1:
        return "uniform" if kind_of(def_use, values[0], depth) else None
    shape = args if name in _FACTORIES else args[:1] if name == "full" else args[1:] if name == "view" else None
    if shape:
        return "uniform" if all(literal(size) == 1 for size in spread_out(shape)[-2:]) else None
    return None


def _kind_of_binding(def_use: DefUse, binding: Binding, depth: int) -> Kind | None:
    if binding.unpacked:
        return "number" if _is_shape(def_use, binding.unpacked) else None
    if not isinstance(binding.site, ast.arg):
        return kind_of(def_use, binding.value, depth)
    written = ast.unparse(binding.site.annotation) if binding.site.annotation else ""
    function = def_use.module.function_of(binding.site)
    is_setting = function is not None and function.name == "__init__" and binding.name != "self"
    is_number = is_setting or _NUMBER_TYPE.search(written) or literal(_default(def_use, binding)) is not None
    return "number" if is_number and "Tensor" not in written and "Parameter" not in written else None


def _kind_of_options(def_use: DefUse, options: list[Node | None], depth: int) -> Kind | None:
    """Returns the kind that the alternatives share.

    A parameter that defaults to None stands in for the other options, as in `scale or dim ** -0.5`.
    """
    parameters = [def_use.parameter(option) if isinstance(option, ast.expr) else None for option in options]
    pairs = zip(options, parameters, strict=True)
    return _join(
        [kind_of(def_use, o, depth) for o, p in pairs if len(options) == 1 or not (p and _is_optional(def_use, p))]
    )


def _is_optional(def_use: DefUse, binding: Binding) -> bool:
    default = _default(def_use, binding)
    return isinstance(default, ast.Constant) and default.value is None and not _kind_of_binding(def_use, binding, 0)


def _default(def_use: DefUse, binding: Binding) -> ast.expr | None:
    signature = def_use.module.parent(binding.site)
    if not isinstance(signature, ast.arguments) or not isinstance(binding.site, ast.arg):
        return None
    return defaults_of(signature).get(binding.site)


def _is_shape(def_use: DefUse, node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple):  # `b, n, _, h = *x.shape, self.heads`
        return any(isinstance(part, ast.Starred) and _is_shape(def_use, part.value) for part in node.elts)
    return {def_use.name_of(origin) for origin in def_use.origins(node, {"getitem"})} in ({"shape"}, {"size"})


def _join(kinds: list[Kind | None]) -> Kind | None:
    if not kinds or None in kinds:
        return None
    return "uniform" if "uniform" in kinds else "number"
