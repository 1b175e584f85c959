"""Infers how many axes a tensor has, where the code that makes it shows that."""

import ast
import re

from firstfault_engine.analysis.def_use.bindings import Binding, Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import Helper, calls_of, helper_of
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.operations import Operation, integers, literal, spread_out
from firstfault_engine.analysis.operator_table import ARITHMETIC, CASTS

_SAME_NDIM = CASTS | {
    "transpose", "T", "mT", "t", "movedim", "contiguous", "clone", "detach", "softmax", "dropout", "normalize", "tril",
    "triu", "bool", "logical_not", "repeat_interleave", "relu", "tanh", "Parameter",
}  # fmt: skip
_FIXED_NDIM = {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3, "arange": 1, "eye": 2}
_NDIM_CHANGE = {"unsqueeze": 1, "chunk": 0, "split": 0, "unbind": -1}
_MAX_DEPTH = 48


def ndim_of(def_use: DefUse, node: Node | None, depth: int = 0) -> int | None:
    if node is None or depth > _MAX_DEPTH:
        return None
    if node not in def_use.ndims:
        def_use.ndims[node] = None
        def_use.ndims[node] = _read_ndim(def_use, node, depth)
    return def_use.ndims[node]


def _read_ndim(def_use: DefUse, node: Node, depth: int) -> int | None:
    if operation := def_use.operation(node):
        return _ndim_of_result(def_use, operation, depth + 1)
    if isinstance(node, ast.Compare):
        return _broadcast(def_use, [node.left, *node.comparators], depth + 1)
    if isinstance(node, ast.IfExp):
        ndims = {ndim_of(def_use, option, depth + 1) for option in (node.body, node.orelse)}
    elif (helper := helper_of(def_use, node)) and helper.def_use is def_use:
        results = (inner.value for inner in ast.walk(helper.function) if isinstance(inner, ast.Return))
        ndims = {ndim_of(def_use, result, depth + 1) for result in results}
    elif isinstance(node, ast.Name) and (bindings := def_use.bindings(node)):
        ndims = {_ndim_of_binding(def_use, binding, depth + 1) for binding in bindings}
    elif isinstance(node, ast.expr) and (values := def_use.values(node)) != [node]:
        ndims = {ndim_of(def_use, value, depth + 1) for value in values}
    else:
        return None
    return ndims.pop() if len(ndims) == 1 else None


def _ndim_of_binding(def_use: DefUse, binding: Binding, depth: int) -> int | None:
    for use in binding.uses:  # `B, N, C = x.shape`
        read = def_use.consumer(use)
        if def_use.name_of(read) in ("shape", "size") and read and len(def_use.bindings(use)) == 1:
            match def_use.module.parent(read):
                case ast.Assign(targets=[ast.Tuple(elts=sizes)]) if not any(isinstance(s, ast.Starred) for s in sizes):
                    return len(sizes)
    if isinstance(binding.site, ast.arg) and (function := def_use.module.function_of(binding.site)):
        passed = (Helper(def_use, function, call).arguments().get(binding) for call in calls_of(def_use, function))
        ndims = {ndim_of(def_use, argument, depth) for argument in passed}
        return ndims.pop() if len(ndims) == 1 else None
    match binding.unpacked:
        case None:
            return ndim_of(def_use, binding.value, depth)
        case ast.GeneratorExp(elt=each) | ast.ListComp(elt=each):
            return ndim_of(def_use, each, depth)
        case ast.Call(func=ast.Name(id="map"), args=[ast.Lambda(body=each), _]):
            return ndim_of(def_use, each, depth)
    whole = def_use.operation(binding.unpacked)
    if whole and whole.name in ("chunk", "split", "unbind"):
        return _plus(ndim_of(def_use, whole.subject, depth), _NDIM_CHANGE[whole.name])
    return _plus(ndim_of(def_use, binding.unpacked, depth), -1) if whole else None


def _ndim_of_result(def_use: DefUse, operation: Operation, depth: int) -> int | None:
    name, rest = operation.name, operation.args[1:]
    if name in _FIXED_NDIM:
        return _FIXED_NDIM[name]
    if name in ("view", "reshape", "permute", "expand", "repeat"):
        return _count(def_use, rest)
    if name in ("ones", "zeros", "rand", "randn", "empty"):
        return _count(def_use, operation.args)
    if name == "rearrange" and rest and isinstance(pattern := literal(rest[0]), str):
        axes = re.sub(r"\([^()]*\)", " group ", pattern.partition("->")[2]).split()
        return None if "..." in axes else len(axes)
    if name in ARITHMETIC:
        return _broadcast(def_use, operation.args, depth)
    is_linear = bool(operation.layers) and all(def_use.name_of(layer) == "Linear" for layer in operation.layers)
    if name in _SAME_NDIM or is_linear:
        return ndim_of(def_use, operation.subject, depth)
    if name == "unsqueeze" or (name == "squeeze" and rest):
        return _plus(ndim_of(def_use, operation.subject, depth), _NDIM_CHANGE.get(name, -1))
    if name == "flatten" and (start := integers(rest)) and len(start) == 1 and start[0] >= 0:
        return start[0] + 1
    if name == "getitem" and def_use.name_of(def_use.root(operation.args[0], ())) not in ("chunk", "split", "unbind"):
        return _ndim_of_item(def_use, operation, depth)
    return None


def _ndim_of_item(def_use: DefUse, item: Operation, depth: int) -> int | None:
    ndim = ndim_of(def_use, item.subject, depth)
    index = item.args[1]
    for part in index.elts if isinstance(index, ast.Tuple) else [index]:
        if isinstance(part, ast.Constant) and part.value is None:
            ndim = _plus(ndim, 1)
        elif isinstance(literal(part), int):
            ndim = _plus(ndim, -1)
        elif not isinstance(part, ast.Slice) and literal(part) is not ...:
            return None
    return ndim


def _count(def_use: DefUse, sizes: list[ast.expr]) -> int | None:
    listed = spread_out(sizes)
    is_one_shape = len(sizes) == 1 and listed is sizes and kind_of(def_use, sizes[0]) != "number"
    return None if is_one_shape or any(isinstance(size, ast.Starred) for size in listed) else len(listed) or None


def _broadcast(def_use: DefUse, operands: list[ast.expr], depth: int) -> int | None:
    ndims = [ndim_of(def_use, operand, depth) for operand in operands if kind_of(def_use, operand) != "number"]
    return max(ndim or 0 for ndim in ndims) if ndims and None not in ndims else None


def _plus(ndim: int | None, change: int) -> int | None:
    return None if ndim is None else ndim + change
