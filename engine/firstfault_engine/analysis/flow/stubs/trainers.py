"""Models what all trainers do with a model: they cast it, or run it under autocast."""

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    AUTOCAST,
    DEFAULT_DTYPE,
    NONE,
    Autocast,
    DType,
    Function,
    Instance,
    Unknown,
    Value,
    constants,
    options,
)
from firstfault_engine.analysis.flow.stubs import unseen
from firstfault_engine.analysis.flow.stubs.autocast import entered
from firstfault_engine.analysis.flow.stubs.casts import cast_module
from firstfault_engine.analysis.flow.stubs.choices import modules_in
from firstfault_engine.analysis.flow.stubs.configuration import (
    configured,
)
from firstfault_engine.analysis.precision import RISK, bf16_origin, either_origin

TRUE_PRECISION = "<true precision>"  # the DType that a framework casts the model to
MODEL = "<model>"
# Every such script can be given `--precision 16`. That counts for a model in view, and is too little to suppose one.
ONLY_OFFERED = "<fp16 is only on offer>"
_LIGHTNING_SET_UP = ("setup", "configure_model", "configure_sharded_model")
_LIGHTNING_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def note_unseen(state: State, framework: Instance, call: Call, models: list[Value]) -> None:
    if ONLY_OFFERED not in framework.attributes and any(map(unseen.is_unseen, models)):
        for key in (TRUE_PRECISION, AUTOCAST):
            unseen.note(state, framework.attributes.get(key), call.node)


def run(state: State, framework: Instance, model: Instance) -> None:
    for name in _LIGHTNING_SET_UP:
        if type(hook := state.method(model, name)) is Function:
            state.call(hook, Call(None, is_open=True))
    _cast(state, framework, model)
    outer = state.autocast
    state.set_autocast(entered(outer, framework.attributes.get(AUTOCAST, NONE)))
    steps: list[Value] = [step for name in _LIGHTNING_STEPS if type(step := state.method(model, name)) is Function]
    for callee in steps or [model]:
        state.call(callee, Call(None, is_open=True))
    if type(compute_loss := state.method(framework, "compute_loss")) is Function:
        state.call(compute_loss, Call(None, [model], is_open=True))
    state.set_autocast(outer)
    if type(make_optimizers := state.method(model, "configure_optimizers")) is Function and steps:
        state.call(make_optimizers, Call(None))


def prepare(state: State, framework: Instance, value: Value) -> None:
    for model in modules_in(value):
        _cast(state, framework, model)
        if AUTOCAST in framework.attributes:
            state.write(model.attributes, AUTOCAST, framework.attributes[AUTOCAST])
            state.halved.append(model)


def _cast(state: State, framework: Instance, model: Instance) -> None:
    if type(dtype := framework.attributes.get(TRUE_PRECISION)) is DType:
        cast_module(state, model, dtype, None, "setting")
    if DEFAULT_DTYPE in framework.attributes:
        state.write(model.attributes, DEFAULT_DTYPE, framework.attributes[DEFAULT_DTYPE])


def is_left_to_the_user(state: State, precision: Value) -> bool:
    """Whether it is an option that takes any precision, and that nothing in the project sets to 16 bits."""
    choices = options(configured(state, precision))
    is_free = any(type(each) is Unknown and each.name.endswith("precision") for each in choices)
    return is_free and not state.is_local and not any("16" in str(word) for each in choices for word in constants(each))


def keep_riskiest(framework: Instance, key: str, new: DType | Autocast) -> None:
    old = framework.attributes.get(key)
    if isinstance(old, DType | Autocast):
        new, other = sorted((old, new), key=lambda each: RISK[each.dtype or "fp32"], reverse=True)
        new = new._replace(origin=either_origin(new.dtype, new.origin, bf16_origin(other.dtype, other.origin)))
    framework.attributes[key] = new
