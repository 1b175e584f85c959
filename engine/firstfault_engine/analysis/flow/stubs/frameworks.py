"""Models frameworks that choose the precision: transformers, accelerate, Lightning, FSDP and apex."""

import ast
from collections.abc import Callable

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    AUTOCAST,
    DEFAULT_DTYPE,
    FP32,
    MASTER_WEIGHTS,
    NONE,
    UNKNOWN_TENSOR,
    Autocast,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    ListValue,
    Method,
    Section,
    Switches,
    Unknown,
    Value,
    constants,
    elements,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs import deepspeed, unseen
from firstfault_engine.analysis.flow.stubs.autocast import entered, switch_on
from firstfault_engine.analysis.flow.stubs.casts import cast_module, descendants
from firstfault_engine.analysis.flow.stubs.choices import cast_to, chosen, halve, modules_in, switched_on
from firstfault_engine.analysis.flow.stubs.command_line import option_value
from firstfault_engine.analysis.flow.stubs.configuration import (
    configured,
    set_by_project,
    set_in_environment,
)
from firstfault_engine.analysis.flow.stubs.demands import note_saving_by, note_unknown
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.flow.stubs.modules import mark_saved
from firstfault_engine.analysis.flow.stubs.optimizers import hand_over, trained_weights
from firstfault_engine.analysis.flow.stubs.tensors import note_use
from firstfault_engine.analysis.operator_table import SAVERS
from firstfault_engine.analysis.precision import NARROW, RISK, bf16_origin, either_origin

TRUE_PRECISION = "<true precision>"  # the DType that a framework casts the model to
MODEL = "<model>"
_LEFT_TO_LAUNCH = "<nothing in the project sets the precision>"
# Every such script can be given `--precision 16`. That counts for a model in view, and is too little to suppose one.
_ONLY_OFFERED = "<fp16 is only on offer>"
_OFFERED_16 = "16, if the user asks"

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_PRECISION_PLUGINS = ("MixedPrecision", "MixedPrecisionPlugin", "HalfPrecision", "FSDPPrecision", "DeepSpeedPrecision")
_LIGHTNING_SET_UP = ("setup", "configure_model", "configure_sharded_model")
_LIGHTNING_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def set_up(state: State, instance: Instance, call: Call) -> None:
    """Reads the arguments of a framework's object."""
    package, name = _package_and_name(instance.library)
    instance.attributes |= call.keywords
    if package in _LIGHTNING and name.endswith(_PRECISION_PLUGINS):
        instance.attributes["precision"] = call.get(0, "precision") or NONE
    elif package in _LIGHTNING:
        _set_lightning_precision(state, instance, call)
    elif name == "Accelerator":
        _set_accelerate_precision(state, instance, call)
    elif name.endswith("Trainer"):
        _set_trainer_precision(state, instance, call)
    elif name.startswith("MixedPrecision") and call.args:
        instance.attributes["param_dtype"] = call.args[0]


def is_framework_class(library: str) -> bool:
    package, name = _package_and_name(library)
    return (
        (package in _LIGHTNING and (name in ("Trainer", "Fabric") or name.endswith(_PRECISION_PLUGINS)))
        or (package == "accelerate" and name in ("Accelerator", "DeepSpeedPlugin"))
        or (package in ("transformers", "trl") and name.endswith(("Trainer", "TrainingArguments")))
        or (package == "trl" and name.endswith("Config"))
        or (package == "torch" and name.startswith("MixedPrecision"))
    )


def call_method(state: State, framework: Instance, name: str, call: Call) -> Value:
    if name in ("prepare", "prepare_model", "setup", "setup_module"):
        for value in call.args:
            _prepare(state, framework, value)
        _note_unseen(state, framework, call, unseen.models_in(call))
        return call.args[0] if len(call.args) == 1 else ListValue(list(call.args))
    if name == "autocast":
        is_open = _LEFT_TO_LAUNCH in framework.attributes
        return offered_autocast(state, call) if is_open else framework.attributes.get(AUTOCAST, NONE)
    if name in ("init_module", "init_tensor") and type(dtype := framework.attributes.get(TRUE_PRECISION)) is DType:
        return ListValue([NONE], False, (Switches(default_dtype=dtype),))
    if name == "launch" and call.args:
        return state.call(call.args[0], call._replace(args=[framework, *call.args[1:]]))
    if name in SAVERS:
        note_unknown(state, name, call)
        for model in modules_in(framework.attributes.get(MODEL)):
            mark_saved(state, model)
            note_saving_by(state, name, call, model)
    if name == "unwrap_model":
        return call.get(0, "model") or Unknown()
    if name in ("fit", "validate", "test", "predict", "train", "evaluate"):
        given = framework.attributes.get(MODEL) or call.get(0, "model") or NONE
        _note_unseen(state, framework, call, [given])
        for model in modules_in(given):
            if (
                name == "train"
                and trained_weights(model).dtype == "fp16"
                and TRUE_PRECISION not in framework.attributes
            ):
                note_use(
                    state, "transformers.Trainer", framework.made_at, call.node, UNKNOWN_TENSOR, trained_weights(model)
                )
            _run(state, framework, model)
    return Unknown(name)


def offered_autocast(state: State, call: Call) -> Value:
    """Models `accelerator.autocast()` where the user chooses the precision: it is there for mixed precision."""
    return (
        NONE if state.is_local else switch_on(state, chosen(state, NONE, call.node), call.node)._replace(certain=False)
    )


def from_lightning_flags(state: State, trainer_class: str, method: str, call: Call) -> Value:
    """Models the Trainer's `add_argparse_args`, which offers `--precision 16`, and `from_argparse_args`."""
    given = call.get(0, "parent_parser", "args") or Unknown()
    if method == "add_argparse_args":
        offered = ListValue([Const(_OFFERED_16, state.place(call.node))])
        if type(given) is Instance:
            state.write(given.attributes, "precision", option_value("precision", Unknown("args.precision"), offered))
        return given
    trainer = state.new_instance(call.node, trainer_class, False)
    flags = {name: state.attribute(given, name) for name in ("precision", "strategy")}
    set_up(state, trainer, Call(call.node, (), flags | call.keywords))
    return trainer


def _note_unseen(state: State, framework: Instance, call: Call, models: list[Value]) -> None:
    if _ONLY_OFFERED not in framework.attributes and any(map(unseen.is_unseen, models)):
        for key in (TRUE_PRECISION, AUTOCAST):
            unseen.note(state, framework.attributes.get(key), call.node)


def _run(state: State, framework: Instance, model: Instance) -> None:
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


def _prepare(state: State, framework: Instance, value: Value) -> None:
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


def _set_lightning_precision(state: State, trainer: Instance, call: Call) -> None:
    plugins = call.get(None, "plugins") or NONE
    named = (
        each.attributes.get("precision")
        for each in (*options(plugins), *elements(plugins).items)
        if type(each) is Instance
    )
    given = call.get(None, "precision") or next(
        filter(None, named), Unknown("config.precision") if call.is_open else NONE
    )
    if "precision" in call.keywords and _is_left_to_the_user(state, given):
        given = join_all([given, Const(_OFFERED_16, state.place(call.node))])
    choices = options(configured(state, given))
    if [word for each in choices for word in constants(each) if str(word).startswith("16")] == [_OFFERED_16]:
        trainer.attributes[_ONLY_OFFERED] = Const(True)
    strategies = [
        *options(configured(state, call.get(None, "strategy") or NONE)),
        *options(plugins),
        *elements(plugins).items,
    ]
    is_halved = any(map(deepspeed.is_named_by, strategies))
    for option in sorted(choices, key=lambda option: constants(option) == [_OFFERED_16]):
        word = str(option.value) if type(option) is Const else "unknown"
        dtype = ANY_DTYPE if word == "unknown" else None
        if word.startswith("bf16"):
            dtype = chosen(state, option, call.node, "bf16")
        if type(option) is Const and word in ("16", "16-mixed", "16-true", _OFFERED_16):
            dtype = chosen(state, option, call.node)
        if dtype and (word.endswith("-true") or is_halved):
            _keep_riskiest(trainer, TRUE_PRECISION, dtype)
            if not is_halved:
                _keep_riskiest(trainer, DEFAULT_DTYPE, dtype)
        elif dtype:
            _keep_riskiest(trainer, AUTOCAST, switch_on(state, dtype, call.node))


def _is_left_to_the_user(state: State, precision: Value) -> bool:
    """Whether it is an option that takes any precision, and that nothing in the project sets to 16 bits."""
    choices = options(configured(state, precision))
    is_free = any(type(each) is Unknown and each.name.endswith("precision") for each in choices)
    return is_free and not state.is_local and not any("16" in str(word) for each in choices for word in constants(each))


def _set_accelerate_precision(state: State, accelerator: Instance, call: Call) -> None:
    given = call.get(None, "mixed_precision") or NONE
    if "fp16" in call.keywords and (flag := switched_on(state, call.keywords["fp16"], call.node)):
        given = flag
    if NONE in options(given):
        given = join_all([given, *_precision_at_launch(state)])
    if given == NONE and not deepspeed.is_launched(state) and "deepspeed_plugin" not in call.keywords:
        accelerator.attributes[_LEFT_TO_LAUNCH] = Const(True)
    if _is_left_to_the_user(state, given):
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


def _set_trainer_precision(state: State, trainer: Instance, call: Call) -> None:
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
        fp16, bf16 = (switched_on(state, setting(name), call.node, name) for name in NARROW)
        mixed = fp16._replace(origin=either_origin("fp16", fp16.origin, bf16 and bf16.origin)) if fp16 else bf16
        if mixed and (is_halved or deepspeed.is_launched(state)):
            trainer.attributes[TRUE_PRECISION] = mixed
            continue
        if mixed:
            _keep_riskiest(trainer, AUTOCAST, switch_on(state, mixed, call.node))
        elif launched := as_dtype(state, join_all([NONE, *_launched_in_fp16(state)]), call.node):
            _keep_riskiest(trainer, AUTOCAST, switch_on(state, launched, call.node))
        elif is_from_command_line:
            _keep_riskiest(trainer, AUTOCAST, Autocast("unknown"))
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


def _keep_riskiest(framework: Instance, key: str, new: DType | Autocast) -> None:
    old = framework.attributes.get(key)
    if isinstance(old, DType | Autocast):
        new, other = sorted((old, new), key=lambda each: RISK[each.dtype or "fp32"], reverse=True)
        new = new._replace(origin=either_origin(new.dtype, new.origin, bf16_origin(other.dtype, other.origin)))
    framework.attributes[key] = new


def _fairscale(state: State, call: Call) -> Value:
    dtype = switched_on(state, call.get(None, "mixed_precision") or NONE, call.node)
    return cast_to(state, call.get(None, "compute_dtype") or dtype, call)


def _lightning_cli(state: State, call: Call) -> Value:
    """Models LightningCLI.

    It builds the model and a Trainer, from its defaults and a configuration file, and runs them.
    """
    defaults = call.get(None, "trainer_defaults")
    trainer = state.new_instance(call.node, "lightning.Trainer", False)
    set_up(state, trainer, Call(call.node, (), dict(defaults.entries) if type(defaults) is DictValue else {}, True))
    built = state.call(call.get(0, "model_class") or Unknown(), Call(call.node, is_open=True))
    _note_unseen(state, trainer, call, [built])
    for model in modules_in(built):
        _run(state, trainer, model)
    return Unknown()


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
            _put_under_autocast(state, each, dtype, call.node)
    hand_over(state, call.get(1, "optimizers") or NONE)
    return ListValue([model, Unknown("optimizer")]) if call.get(1, "optimizers") else model


def _wrap_fp16_model(state: State, call: Call) -> Value:
    """Models mmcv's switch, after which the methods that are marked `auto_fp16` run under autocast."""
    _put_under_autocast(state, call.get(0, "model") or Unknown(), chosen(state, NONE, call.node), call.node)
    return NONE


def _put_under_autocast(state: State, model: Value, dtype: DType, node: ast.expr | None) -> None:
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


def _package_and_name(library: str) -> tuple[str, str]:
    return library.partition(".")[0], library.rpartition(".")[2]


# By package and last name.
FUNCTIONS: dict[tuple[str, str], Callable[[State, Call], Value]] = {
    **{(package, "wrap_fp16_model"): _wrap_fp16_model for package in ("mmcv", "mmdet")},
    ("accelerate", "load_checkpoint_and_dispatch"): lambda state, call: cast_to(state, call.get(None, "dtype"), call),
    ("fairscale", "FullyShardedDataParallel"): _fairscale,
    **{(package, "LightningCLI"): _lightning_cli for package in _LIGHTNING},
    ("torch", "FullyShardedDataParallel"): _distribute,
    ("torch", "DistributedDataParallel"): _distribute,
    ("torch", "fully_shard"): _distribute,
    ("apex", "initialize"): _apex,
    ("diffusers", "cast_training_params"): _upcast_trained,
    ("peft", "get_peft_model"): _adapt,
    ("peft", "from_pretrained"): _adapt,
    ("peft", "prepare_model_for_kbit_training"): _adapt,
}
