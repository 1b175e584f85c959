"""Models the functions that wrap a model and may change its precision: FSDP, fairscale, apex, mmcv and peft."""

import ast
from collections.abc import Callable

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    AUTOCAST,
    MASTER_WEIGHTS,
    NONE,
    Const,
    DType,
    Instance,
    ListValue,
    Unknown,
    Value,
    constants,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.autocast import switch_on
from firstfault_engine.analysis.flow.stubs.casts import descendants
from firstfault_engine.analysis.flow.stubs.choices import cast_to, chosen, halve, modules_in, switched_on
from firstfault_engine.analysis.flow.stubs.optimizers import hand_over


def _fairscale(state: State, call: Call) -> Value:
    dtype = switched_on(state, call.get(None, "mixed_precision") or NONE, call.node)
    return cast_to(state, call.get(None, "compute_dtype") or dtype, call)


def _distribute(state: State, call: Call) -> Value:
    """Models DDP and FSDP, which take every rank to have the same parameters unless they are given a group."""
    if not {"process_group", "device_mesh", "mesh"} & call.keywords.keys():
        for model in modules_in(call.get(0, "module")):
            state.recording.wrapped |= {part.number: state.place(call.node) for part in descendants(model)}
    policies = options(call.get(None, "mixed_precision", "mp_policy") or NONE)
    dtype = join_all(p.attributes.get("param_dtype", NONE) if type(p) is Instance else p for p in policies)
    return cast_to(state, dtype, call)


def _apex(state: State, call: Call) -> Value:
    model, levels = call.get(0, "models") or Unknown(), constants(call.get(None, "opt_level") or Const("O1"))
    dtype = chosen(state, NONE, call.node)
    for each in model.items if type(model) is ListValue else [model]:
        if {"O2", "O3"} & set(levels):
            halve(state, each, dtype, call.node)
        elif levels != ["O0"]:
            put_under_autocast(state, each, dtype, call.node)
    hand_over(state, call.get(1, "optimizers") or NONE)
    return ListValue([model, Unknown("optimizer")]) if call.get(1, "optimizers") else model


def _wrap_fp16_model(state: State, call: Call) -> Value:
    """Models mmcv's switch, after which the methods that are marked `auto_fp16` run under autocast."""
    put_under_autocast(state, call.get(0, "model") or Unknown(), chosen(state, NONE, call.node), call.node)
    return NONE


def _network_to_half(state: State, call: Call) -> Value:
    return cast_to(state, chosen(state, NONE, call.node), call)


def put_under_autocast(state: State, model: Value, dtype: DType, node: ast.expr | None) -> None:
    autocast = switch_on(state, dtype, node)
    for module in modules_in(model):
        state.write(module.attributes, AUTOCAST, autocast)
        state.halved.append(module)
    if unseen.is_unseen(model):
        unseen.note(state, autocast, node)


def _adapt(state: State, call: Call) -> Value:
    """Models peft, which trains only its adapters, and keeps those in fp32."""
    model = call.get(0, "model") or Unknown()
    for module in modules_in(model):
        state.write(module.attributes, MASTER_WEIGHTS, Const(True))
    return model


def _upcast_trained(state: State, call: Call) -> Value:
    """Models diffusers' `cast_training_params`, which puts the trained parameters of some models in fp32."""
    given = call.get(0, "model") or Unknown()
    lists = (option.items for option in options(given) if type(option) is ListValue)
    for model in (given, *(item for items in lists for item in items)):
        _adapt(state, Call(call.node, [model]))
    return NONE


# By package and last name.
FUNCTIONS: dict[tuple[str, str], Callable[[State, Call], Value]] = {
    **{(package, "wrap_fp16_model"): _wrap_fp16_model for package in ("mmcv", "mmdet")},
    ("accelerate", "load_checkpoint_and_dispatch"): lambda state, call: cast_to(state, call.get(None, "dtype"), call),
    ("fairscale", "FullyShardedDataParallel"): _fairscale,
    ("torch", "FullyShardedDataParallel"): _distribute,
    ("torch", "DistributedDataParallel"): _distribute,
    ("torch", "fully_shard"): _distribute,
    ("apex", "initialize"): _apex,
    **{("apex", name): _network_to_half for name in ("network_to_half", "FP16Model")},
    ("diffusers", "cast_training_params"): _upcast_trained,
    ("peft", "get_peft_model"): _adapt,
    ("peft", "from_pretrained"): _adapt,
    ("peft", "prepare_model_for_kbit_training"): _adapt,
}
