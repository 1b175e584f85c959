"""Models the functions that have a stub of their own, and lists them all."""

import sys
from collections.abc import Callable
from dataclasses import replace

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    FOREIGN,
    NONE,
    NUMBER,
    RANK,
    WEIGHTS,
    Autocast,
    Const,
    DictValue,
    DType,
    Instance,
    Library,
    ListValue,
    Unknown,
    Value,
    constants,
    elements,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs import (
    command_line,
    configuration,
    deepspeed,
    lightning,
    python,
    reflection,
    unseen,
    wrappers,
)
from firstfault_engine.analysis.flow.stubs.autocast import set_default, set_enabled
from firstfault_engine.analysis.flow.stubs.demands import (
    limit_of,
    note_tracing,
    note_unknown,
)
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype, limits_of, promote_types
from firstfault_engine.analysis.flow.stubs.modules import as_parameter, mark_saved

_LIMITS = {"fp16": (65504.0, 2**-10, 2**-14), "bf16": (3.39e38, 2**-7, 1.18e-38), "fp32": (3.4e38, 2**-23, 1.18e-38)}


def _set_default_dtype(state: State, call: Call) -> Value:
    dtype = as_dtype(state, call.get(0, "d", "t"), call.node) or ANY_DTYPE
    message = "fp16 becomes the default dtype here"
    origin = state.origin("default", call.node, message, dtype.origin) if dtype.dtype == "fp16" else None
    if origin is None and unseen.narrow_dtype(dtype):
        origin = state.bf16_origin("default", call.node, "bf16 becomes the default dtype here", dtype.origin)
    state.write(state.process, WEIGHTS, DType(dtype.dtype, origin))
    return NONE


def _finfo(state: State, call: Call) -> Value:
    given = call.get(0, "type", "dtype")
    dtype = given or state.process[WEIGHTS]
    if type(dtype) is Library:  # one of numpy's
        dtype = DType("fp64", literal=True) if dtype.name.endswith(".float") else as_dtype(state, dtype, None) or dtype
    if type(dtype) is DType and dtype.dtype == "fp64" and dtype.literal and not state.audit:
        small = {"eps": Const(sys.float_info.epsilon), "tiny": Const(sys.float_info.min)}
        return DictValue(limits_of(state, "fp64", call.node) | small | {"bits": Const(64)})
    if type(dtype) is not DType or dtype.dtype not in _LIMITS:
        name = dtype.dtype if type(dtype) is DType else "unknown"
        return NUMBER if state.audit else DictValue(limits_of(state, name, call.node) | {"bits": NUMBER})
    largest, eps, tiny = _LIMITS[dtype.dtype]
    limits = {"max": largest, "min": -largest, "eps": eps, "tiny": tiny, "smallest_normal": tiny}
    follows_a_tensor = given and not dtype.literal
    known: dict[str, Value] = {name: Const(limit) for name, limit in limits.items()}
    if follows_a_tensor:
        known = limits_of(state, dtype.dtype, call.node)
    if state.audit:
        known |= dict.fromkeys(("max", "min"), limit_of(dtype.dtype))
    return DictValue(known | {"bits": Const(32 if dtype.dtype == "fp32" else 16)})


def _deep_copy(state: State, call: Call) -> Value:
    copies: dict[Instance, Instance] = {}

    def copy(value: Value) -> Value:
        state.spend()
        if type(value) is ListValue:
            return ListValue([copy(item) for item in value.items], value.exact)
        if type(value) is DictValue:
            return DictValue({key: copy(item) for key, item in value.entries.items()}, value.exact)
        if type(value) is not Instance:
            return join_all(map(copy, options(value))) if len(options(value)) > 1 else value
        if value not in copies:
            twin = copies[value] = replace(value, number=len(state.instances), attributes={})
            state.instances.append(twin)
            twin.attributes |= {name: copy(item) for name, item in value.attributes.items()}
        return copies[value]

    return copy(call.get(0, "model") or Unknown())


def _checkpoint(state: State, call: Call) -> Value:
    keywords = {key: value for key, value in call.keywords.items() if key != "use_reentrant"}
    return state.call(call.get(0) or Unknown(), Call(call.node, call.args[1:], keywords, call.is_open))


def _spawn(state: State, call: Call) -> Value:
    given = elements(call.get(1, "args") or ListValue([]))
    return state.call(call.get(0, "fn") or Unknown(), Call(call.node, [RANK, *given.items], {}, not given.exact))


def _save(state: State, call: Call) -> Value:
    saved = call.get(0, "obj") or NONE
    note_unknown(state, "torch.save", call)
    for value in saved.entries.values() if type(saved) is DictValue else options(saved):
        if type(value) is Instance:
            mark_saved(state, value)
    return NONE


def trace(state: State, call: Call) -> Value:
    model, given = python.first_argument(state, call), call.get(1, "example_inputs")
    note_tracing(state, call.node)
    if state.audit and given:
        state.call(model, Call(call.node, given.items if type(given) is ListValue else [given]))
    return model


def _is_autocast_enabled(state: State, call: Call) -> Value:
    return Const(True) if state.autocast else Unknown()


def _set_autocast_enabled(state: State, call: Call) -> Value:
    device, enabled = call.args if len(call.args) == 2 else (Const("cuda"), call.get(0))
    return set_enabled(state, device, enabled, call.node)


def _autocast_dtype(state: State, call: Call) -> Value:
    autocast = state.autocast
    return DType(autocast.dtype, autocast.origin) if autocast and autocast.dtype else ANY_DTYPE


# By package and last name.
FUNCTIONS: dict[tuple[str, str], Callable[[State, Call], Value]] = {
    **lightning.FUNCTIONS,
    **wrappers.FUNCTIONS,
    **command_line.FUNCTIONS,
    **deepspeed.FUNCTIONS,
    **reflection.FUNCTIONS,
    **{("torch", name): python.first_argument for name in ("compile", "script", "weight_norm", "spectral_norm")},
    ("torch", "DataParallel"): python.first_argument,
    ("torch", "get_rank"): lambda *_: RANK,
    ("torch", "promote_types"): promote_types,
    **{("torch", name): python.first_argument for name in ("checkpoint_wrapper", "convert_sync_batchnorm", "vmap")},
    **{("torch", name): _set_default_dtype for name in ("set_default_dtype", "set_default_tensor_type")},
    **{("torch", name): _autocast_dtype for name in ("get_autocast_dtype", "get_autocast_gpu_dtype")},
    **{(package, name): configuration.load for package in ("json", "tomllib", "toml") for name in ("load", "loads")},
    **{("yaml", name): configuration.load for name in ("load", "safe_load", "full_load")},
    ("torch", "set_autocast_dtype"): lambda state, call: set_default(
        state, next(iter(constants(call.get(0))), None), call.get(1), call.node
    ),
    ("torch", "set_autocast_gpu_dtype"): lambda state, call: set_default(state, "cuda", call.get(0), call.node),
    ("torch", "set_autocast_cpu_dtype"): lambda state, call: set_default(state, "cpu", call.get(0), call.node),
    ("torch", "set_autocast_enabled"): _set_autocast_enabled,
    ("torch", "set_autocast_cpu_enabled"): lambda state, call: set_enabled(state, Const("cpu"), call.get(0), call.node),
    ("torch", "AveragedModel"): _deep_copy,
    ("omegaconf", "load"): configuration.load,
    ("copy", "deepcopy"): _deep_copy,
    ("torch", "Parameter"): lambda state, call: as_parameter(state, call.get(0, "data"), is_learned=True),
    ("torch", "Buffer"): lambda state, call: as_parameter(state, call.get(0, "data"), is_learned=False),
    ("torch", "get_default_dtype"): lambda state, _: state.process[WEIGHTS],
    ("torch", "custom_fwd"): lambda _, call: Autocast(None) if "cast_inputs" in call.keywords else NONE,
    ("torch", "is_autocast_enabled"): _is_autocast_enabled,
    **{(package, "finfo"): _finfo for package in ("torch", "numpy")},
    ("numpy", "spacing"): lambda _, call: Const(sys.float_info.epsilon) if call.get(0) == Const(1) else FOREIGN,
    ("torch", "checkpoint"): _checkpoint,
    ("torch", "spawn"): _spawn,
    ("torch", "save"): _save,
}
