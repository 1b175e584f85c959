"""What the models of frameworks share: reading a switch for fp16, and casting the model that they are handed."""

import ast

from firstfault_engine.analysis.flow.core.conditions import truth_of
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import NONE, Const, DType, Instance, Unknown, Value, options
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.casts import cast_module
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.precision import DTypeName, Origin, either_origin


def switched_on(state: State, value: Value, node: ast.expr | None, dtype: DTypeName = "fp16") -> DType | None:
    """Returns the dtype, if a switch for it can be on."""
    on = [option for option in options(value) if truth_of(state, option).truth is not False]
    return chosen(state, on[0], node, dtype) if on else None


def either_half(fp16: DType | None, bf16: DType | None) -> DType | None:
    """Returns the dtype where each of two switches may be on."""
    return fp16._replace(origin=either_origin("fp16", fp16.origin, bf16 and bf16.origin)) if fp16 else bf16


def chosen(state: State, choice: Value, node: ast.expr | None, dtype: DTypeName = "fp16") -> DType:
    """Returns the dtype, with the setting that chooses it as its origin."""
    place = choice.place if type(choice) is Const and choice.place else state.place(node)
    is_bf16 = dtype == "bf16"
    origin = Origin("dtype", place, f"{dtype} is chosen here", is_bf16=is_bf16)
    return DType(dtype, None if is_bf16 and state.audit else origin)


def cast_to(state: State, named: Value | None, call: Call) -> Value:
    """Casts a call's first argument to the dtype that is named, if any, and returns it."""
    model = call.get(0, "module", "model") or Unknown()
    if dtype := as_dtype(state, named, call.node):
        halve(state, model, dtype, call.node)
    return model


def halve(state: State, model: Value, dtype: DType, node: ast.expr | None) -> None:
    """Casts a model as a framework does, which keeps the optimizer's copies in fp32."""
    for module in modules_in(model):
        cast_module(state, module, dtype, node, "setting")
    if dtype.origin and unseen.is_unseen(model):
        make_origin = state.origin if dtype.dtype == "fp16" else state.bf16_origin
        origin = make_origin("setting", node, f"the model is cast to {unseen.narrow_dtype(dtype)} here", dtype.origin)
        unseen.note(state, dtype._replace(origin=origin), node)


def modules_in(value: Value | None) -> list[Instance]:
    return [option for option in options(value or NONE) if type(option) is Instance and option.is_module]
