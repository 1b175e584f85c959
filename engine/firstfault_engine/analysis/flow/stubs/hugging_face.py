"""Reads the precision of accelerate's Accelerator and of transformers' Trainer."""

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    AUTOCAST,
    FP32,
    NONE,
    Autocast,
    Const,
    DictValue,
    Instance,
    Method,
    Section,
    Unknown,
    Value,
    constants,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs import deepspeed
from firstfault_engine.analysis.flow.stubs.autocast import switch_on
from firstfault_engine.analysis.flow.stubs.choices import chosen, either_half, switched_on
from firstfault_engine.analysis.flow.stubs.configuration import (
    set_by_project,
    set_in_environment,
)
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.flow.stubs.trainers import MODEL, TRUE_PRECISION, is_left_to_the_user, keep_riskiest
from firstfault_engine.analysis.precision import NARROW

LEFT_TO_LAUNCH = "<nothing in the project sets the precision>"


def offered_autocast(state: State, call: Call) -> Value:
    """Models `accelerator.autocast()` where the user chooses the precision: it is there for mixed precision."""
    return (
        NONE if state.is_local else switch_on(state, chosen(state, NONE, call.node), call.node)._replace(certain=False)
    )


def set_accelerate_precision(state: State, accelerator: Instance, call: Call) -> None:
    given = call.get(None, "mixed_precision") or NONE
    if "fp16" in call.keywords and (flag := switched_on(state, call.keywords["fp16"], call.node)):
        given = flag
    if NONE in options(given):
        given = join_all([given, *_precision_at_launch(state)])
    if given == NONE and not deepspeed.is_launched(state) and "deepspeed_plugin" not in call.keywords:
        accelerator.attributes[LEFT_TO_LAUNCH] = Const(True)
    if is_left_to_the_user(state, given):
        given = join_all([given, Const("fp16", state.place(call.node))])
    named = join_all(FP32 if constants(option) == ["no"] else option for option in options(given))
    plugins = options(call.get(None, "deepspeed_plugin", "deepspeed_plugins") or NONE)
    if (dtype := as_dtype(state, named, call.node)) and dtype.dtype != "fp32":
        if any(type(plugin) is Instance for plugin in plugins) or deepspeed.is_launched(state):
            accelerator.attributes[TRUE_PRECISION] = dtype
        else:
            accelerator.attributes[AUTOCAST] = switch_on(state, dtype, call.node)
    for plugin in plugins:
        config = plugin.attributes.get("hf_ds_config") if type(plugin) is Instance else None
        if config and (weights := deepspeed.dtype_of(state, config, call.node)):
            accelerator.attributes[TRUE_PRECISION] = weights
    accelerator.attributes["mixed_precision"] = given if given != NONE else Unknown()


def set_trainer_precision(state: State, trainer: Instance, call: Call) -> None:
    factory = call.get(None, "model_init")
    trainer.attributes[MODEL] = call.get(0, "model") or (state.call(factory, Call(None)) if factory else NONE)
    trainer.attributes["model"] = trainer.attributes[MODEL]
    for arguments in options(call.get(1, "args") or NONE):
        given = _arguments_given(state, arguments) if type(arguments) is Instance else {}
        is_from_command_line = type(arguments) is Unknown or FROM_COMMAND_LINE in given

        def setting(name: str) -> Value:
            written = set_by_project(state, name) if is_from_command_line else []  # noqa: B023 (called at once)
            return join_all(written) if written else given.get(name, NONE)  # noqa: B023

        is_halved = any(constants(setting("deepspeed"))) or any(
            isinstance(option, DictValue | Section) for option in options(setting("deepspeed"))
        )
        mixed = either_half(*(switched_on(state, setting(name), call.node, name) for name in NARROW))
        if mixed and (is_halved or deepspeed.is_launched(state)):
            trainer.attributes[TRUE_PRECISION] = mixed
            continue
        if mixed:
            keep_riskiest(trainer, AUTOCAST, switch_on(state, mixed, call.node))
        elif launched := as_dtype(state, join_all([NONE, *_launched_in_fp16(state)]), call.node):
            keep_riskiest(trainer, AUTOCAST, switch_on(state, launched, call.node))
        elif is_from_command_line:
            keep_riskiest(trainer, AUTOCAST, Autocast("unknown"))
        if dtype := switched_on(state, setting("fp16_full_eval"), call.node):
            trainer.attributes[TRUE_PRECISION] = dtype
        if setting("deepspeed") != NONE:
            trainer.attributes[TRUE_PRECISION] = deepspeed.dtype_of(state, setting("deepspeed"), call.node) or FP32


FROM_COMMAND_LINE = "<from the command line>"


def _arguments_given(state: State, arguments: Instance) -> dict[str, Value]:
    """Returns the arguments, with the defaults that a subclass of TrainingArguments changes."""
    defaults = {name: state.method(arguments, name) for name in ("fp16", "bf16", "fp16_full_eval", "deepspeed")}
    return {name: value for name, value in defaults.items() if type(value) is not Method} | arguments.attributes


def _precision_at_launch(state: State) -> list[Const]:
    """Returns the precision that `accelerate launch` hands over in a variable, which the code may also set itself."""
    own = set_in_environment(state, "ACCELERATE_MIXED_PRECISION")
    return own or set_by_project(state, "mixed_precision", only_launchers=True)


def _launched_in_fp16(state: State) -> list[Const]:
    return [word for word in _precision_at_launch(state) if word.value == "fp16"]
