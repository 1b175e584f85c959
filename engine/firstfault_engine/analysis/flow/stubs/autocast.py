"""Models autocast: how it is switched on, and what it does to each operation."""

import ast

from firstfault_engine.analysis.flow.core.conditions import suppose, truth_of
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    AUTOCAST,
    NONE,
    Autocast,
    Const,
    DType,
    Instance,
    ListValue,
    Switches,
    Value,
    constants,
    options,
)
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.module import argument
from firstfault_engine.analysis.operator_table import OPERATORS, Policy
from firstfault_engine.analysis.precision import RISK, WIDE, OriginKind, bf16_origin, either_origin

_PAUSED = "<the autocast that was switched off by hand>"


def policy_of(autocast: Autocast | None, operation: str) -> Policy | None:
    """Returns what the autocast does to an operation. An unknown device is taken for CUDA, where fp16 is used."""
    operator = OPERATORS.get(operation)
    if autocast is None or autocast.dtype is None:
        return None
    if operator is None:
        return "fp32" if operation.endswith("_loss") else None
    return operator.cpu if autocast.device == "cpu" else operator.cuda


def is_autocast(name: str) -> bool:
    return name.startswith("torch.") and name.endswith(".autocast")


def make_autocast(state: State, name: str, call: Call) -> Value:
    """Models `torch.autocast(device_type, dtype, enabled)`, `torch.cuda.amp.autocast(enabled, dtype)` and its kin."""
    parts = name.split(".")
    if len(parts) > 3 and parts[2] == "amp":
        devices, enabled = [parts[1]], call.get(0, "enabled")
    else:
        devices, enabled = constants(call.get(0, "device_type")), call.get(2, "enabled")
    kinds = {str(device).partition(":")[0] for device in devices}
    device = next(iter(kinds)) if len(kinds) == 1 else None
    is_on = True if enabled is None else truth_of(state, enabled).truth
    if state.audit:
        is_on = enabled is None or suppose(state, truth_of(state, enabled))
        state.audit.needed_device |= device is None and is_on
        device = device or state.audit.device
    if is_on is False:
        return Autocast(None, device=device)
    given = call.get(1, "dtype")
    dtype = as_dtype(state, given, call.node)
    if dtype is None or (given is not None and NONE in options(given) and dtype.dtype == "fp32"):
        outer = state.autocast
        default = outer.dtype if outer and outer.dtype else "bf16" if device == "cpu" else "fp16"
        chosen = state.process.get(_default_key(device))
        dtype = chosen if type(chosen) is DType else DType("unknown" if call.is_open else default)
    if dtype.dtype == "unknown" and device != "cpu" and _has_scaler(state):
        dtype = DType("fp16", state.origin("dtype", call.node, "the GradScaler in this file shows that it can be fp16"))
        is_on = None
    return switch_on(state, dtype, call.node, "autocast")._replace(device=device, certain=bool(is_on))


def _has_scaler(state: State) -> bool:
    """Whether the current file makes a GradScaler, which only fp16 needs, and knows of no other 16 bits."""
    module = state.frame.scope.module
    if state.audit or state.is_local or "get_autocast_" in module.text:  # that only restores its caller's autocast
        return False
    switches = (argument(call, None, "enabled") for call in module.calls("GradScaler"))
    is_on = any(getattr(switch, "value", None) is not False for switch in switches)
    return is_on and "bfloat16" not in module.text and "bf16" not in module.text


def set_default(state: State, device: str | None, dtype: Value | None, node: ast.expr | None) -> Value:
    """Models `torch.set_autocast_dtype`, which every autocast with no dtype then follows."""
    chosen = as_dtype(state, dtype, node) or ANY_DTYPE
    state.write(state.process, _default_key(device), chosen)
    if (current := state.autocast) and (current.device or "cuda") == (device or "cuda"):
        changed = switch_on(state, chosen, node, "autocast")._replace(device=current.device, certain=current.certain)
        state.set_autocast(entered(None, changed))
    return NONE


def set_enabled(state: State, device: Value, enabled: Value | None, node: ast.expr | None) -> Value:
    """Models `torch.set_autocast_enabled`. An unknown value mostly puts back what was read while it was off."""
    if enabled is None or not truth_of(state, enabled).truth:
        state.write(state.process, _PAUSED, state.autocast or NONE)
        off = make_autocast(state, "", Call(node, [device], {"enabled": Const(False)}))
        state.set_autocast(entered(state.autocast, off))
        state.last_switch = object()
    elif state.autocast is None:
        paused = state.process.get(_PAUSED)
        resumed = paused if type(paused) is Autocast else make_autocast(state, "", Call(node, [device]))
        state.write(state.process, _PAUSED, NONE)
        state.set_autocast(entered(None, resumed))
    return NONE


def _default_key(device: str | None) -> str:
    return f"<autocast on {device or 'cuda'}>"


def switch_on(state: State, dtype: DType, node: ast.expr | None, kind: OriginKind = "setting") -> Autocast:
    if dtype.dtype != "fp16":
        state.mention(dtype.dtype)
        chosen = bf16_origin(dtype.dtype, dtype.origin)
        is_bf16 = dtype.dtype == "bf16" or chosen is not None
        origin = state.bf16_origin(kind, node, "bf16 autocast is switched on here", chosen) if is_bf16 else None
        return Autocast(None if dtype.dtype in WIDE else dtype.dtype, origin)
    return Autocast("fp16", state.origin(kind, node, "fp16 autocast is switched on here", dtype.origin))


def entered(current: Autocast | None, manager: Value) -> Autocast | None:
    """Returns the autocast that is on inside `with manager`. Where that is open, the riskiest one."""
    return riskiest([_inside(current, switches.autocast) for switches in switches_of(manager)])


def switches_of(manager: Value) -> list[Switches]:
    """Returns each of the things that entering the manager may do."""
    found: list[Switches] = []
    for option in options(manager):
        of_generator = option.switches if type(option) is ListValue else ()
        own = option.attributes.get(AUTOCAST) if type(option) is Instance and is_autocast(option.library) else option
        found += of_generator or [Switches(own if type(own) is Autocast else None)]
    return found


def _inside(current: Autocast | None, manager: Autocast | None) -> Autocast | None:
    if manager is None:
        return current
    if manager.dtype is not None:
        return manager
    is_for_another_device = current and current.device and manager.device and current.device != manager.device
    return current if is_for_another_device else None


def riskiest(states: list[Autocast | None]) -> Autocast | None:
    worst = max(states, key=lambda state: RISK[state.dtype] if state and state.dtype else -1)
    for other in states:
        if worst and other and other is not worst and (bf16 := bf16_origin(other.dtype, other.origin)):
            worst = worst._replace(origin=either_origin(worst.dtype or "unknown", worst.origin, bf16))
    return worst._replace(certain=False) if worst and None in states else worst
