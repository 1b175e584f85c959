"""Models casts of tensors and of modules."""

import ast
from collections.abc import Iterable, Iterator

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    HALVED,
    INTEGERS,
    LAYERS,
    MASTER_WEIGHTS,
    WEIGHTS,
    Const,
    DictValue,
    DType,
    Instance,
    Library,
    ListValue,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.arithmetic import fits_fp16
from firstfault_engine.analysis.flow.stubs.dtypes import DTYPES, as_dtype
from firstfault_engine.analysis.operator_table import CASTS, INTEGER_CASTS
from firstfault_engine.analysis.precision import NARROW, WIDE, Origin, OriginKind, Rounding, bf16_origin

CAST_METHODS = CASTS | INTEGER_CASTS


def requested_dtype(state: State, name: str, call: Call) -> DType | None:
    """Returns the dtype that one of the `CAST_METHODS` asks for. None if it only moves to a device."""
    if name in DTYPES:
        return DType(DTYPES[name], literal=True)
    if name != "to":
        return as_dtype(state, call.get(0, "dtype", "dst_type", "other"), call.node)
    for position, arg in enumerate(call.args[:2]):
        if position == 1 or any(map(_is_dtype, options(arg))):
            return as_dtype(state, arg, call.node)
    return as_dtype(state, call.get(None, "dtype", "torch_dtype"), call.node)


def _is_dtype(value: Value) -> bool:
    if isinstance(value, Unknown | Library):
        return any(word in value.name.rpartition(".")[2].lower() for word in ("dtype", "precision"))
    return type(value) is DType or type(value) is Tensor


def cast_tensor(state: State, tensor: Tensor, dtype: DType, node: ast.expr | None) -> Tensor:
    if dtype.dtype == "other":
        return INTEGERS
    tensor = tensor._replace(varies=dtype.varies)
    if dtype.dtype != "fp16":
        state.mention(dtype.dtype)
        bf16 = _bf16_cast(state, "tensor", dtype, node)
        return tensor._replace(dtype=dtype.dtype, origin=bf16, stored=False, owner=None, guessed=False)
    follows_another = dtype.origin is not None and dtype.origin.kind != "dtype"
    if follows_another and (
        state.running or (tensor.origin and tensor.dtype not in ("bf16", "unknown")) or tensor.product
    ):
        # A cast back to the dtype of something else brings in no fp16 of its own.
        return tensor._replace(dtype="fp16", origin=dtype.origin, stored=False, owner=None, guessed=False)
    origin = cast_origin(state, "tensor", dtype, node)
    state.frame.has_cast = True
    loses_nothing = fits_fp16(tensor) or (tensor.dtype == "fp16" and not tensor.casts)
    casts = frozenset() if loses_nothing else tensor.casts | {origin}
    return Tensor(
        "fp16",
        origin,
        casts,
        tensor.unscaled,
        tensor.facts,
        tensor.learned,
        scalar=tensor.scalar,
        varies=dtype.varies,
    )


def cast_origin(state: State, kind: OriginKind, dtype: DType, node: ast.expr | None) -> Origin:
    if dtype.origin and dtype.origin.kind == "assumed":
        return dtype.origin
    subject = "cast" if kind == "tensor" else "the model is cast"
    return state.origin(kind, node, f"{subject} to fp16 here", dtype.origin)


def _bf16_cast(state: State, kind: OriginKind, dtype: DType, node: ast.expr | None) -> Origin | None:
    """Returns the origin of a cast to a dtype that is not fp16, if it can be bf16."""
    chosen = bf16_origin(dtype.dtype, dtype.origin)
    if chosen and chosen.kind != "dtype":  # it follows the dtype of something else
        return chosen
    if chosen is None and dtype.dtype != "bf16":
        return None
    subject = "cast" if kind == "tensor" else "the model is cast"
    return state.bf16_origin(kind, node, f"{subject} to bf16 here", chosen)


def cast_module(
    state: State, module: Instance, dtype: DType, node: ast.expr | None, kind: OriginKind = "module"
) -> None:
    if dtype.dtype == "other":
        return
    is_half = dtype.dtype == "fp16"
    origin = (cast_origin if is_half else _bf16_cast)(state, kind, dtype, node)
    weights = DType(dtype.dtype, origin, varies=dtype.varies)
    state.mention(dtype.dtype)
    awaits_call = is_half or (dtype.dtype == "bf16" if state.audit else origin is not None)
    if awaits_call:
        state.halved.append(module)
    if is_half and (earlier := weights_of(module).origin) and weights_of(module).dtype == "fp16":
        # It would take over if this cast alone were removed.
        state.recording.sources.add(earlier)
    state.results_of_modules.clear()
    for part in descendants(module):
        state.spend()
        state.write(part.attributes, WEIGHTS, weights)
        state.write(part.attributes, HALVED, Const(awaits_call))
        if kind == "setting":
            state.write(part.attributes, MASTER_WEIGHTS, Const(True))
        for name, value in list(part.attributes.items()):
            if type(value) is Unknown and WEIGHTS in value.attributes:  # a part whose class is out of view
                state.write(value.attributes, WEIGHTS, weights)
            tensor = as_tensor(value) if type(value) is not ListValue or name == LAYERS else None
            if tensor and tensor.stored and tensor.dtype != "other":
                converted = tensor._replace(dtype=weights.dtype, origin=weights.origin, varies=weights.varies)
                if origin and weights.dtype in NARROW and tensor.dtype not in NARROW:
                    rounded = Rounding(origin.place, weights.dtype, origin, tensor.facts.range.size)
                    converted = converted._replace(facts=tensor.facts._replace(rounded=rounded))
                state.write(part.attributes, name, ListValue([converted], exact=False) if name == LAYERS else converted)


def assign_data(state: State, parameter: Tensor, value: Value, node: ast.expr | None) -> None:
    """Models `parameter.data = parameter.data.half()`, the way to cast a module by hand."""
    tensor = as_tensor(value)
    if parameter.owner is None or tensor is None or tensor.dtype == parameter.dtype:
        return
    module = state.instances[parameter.owner]
    cast_module(state, module, DType(tensor.dtype, tensor.origin), node)
    if tensor.dtype != "fp16":  # mostly done for the trained parameters alone, which cannot be told from the rest
        state.write(module.attributes, MASTER_WEIGHTS, Const(True))


def descendants(module: Instance) -> list[Instance]:
    """Returns a module and all the modules in it, each once."""
    found = {module: None}
    queue = [module]
    for parent in queue:
        for _, child in named_children(parent):
            if child not in found:
                found[child] = None
                queue.append(child)
    return queue


def wide_tensors(module: Instance) -> list[Tensor]:
    """Returns the parameters and buffers known to be in fp32 or float64, as those of a halved module can be."""
    values = (value for part in descendants(module) for value in part.attributes.values())
    return [value for value in values if type(value) is Tensor and value.stored and value.dtype in WIDE]


def named_children(module: Instance) -> Iterator[tuple[object, Instance]]:
    for name, value in module.attributes.items():
        held: Iterable[tuple[object, Value]] = [(name, value)]
        if name == LAYERS:  # torch does not look into a plain list or dict
            held = _keyed(value)
        for key, item in held:
            yield from ((key, option) for option in options(item) if type(option) is Instance and option.is_module)


def _keyed(layers: Value) -> Iterable[tuple[object, Value]]:
    if type(layers) is ListValue:
        return enumerate(layers.items)
    return layers.entries.items() if type(layers) is DictValue else []
