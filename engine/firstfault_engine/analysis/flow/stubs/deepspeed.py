"""Models DeepSpeed, which casts the model and runs no autocast, and its pipelines."""

import ast
from collections.abc import Callable

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    LAYERS,
    NONE,
    Const,
    DictValue,
    DType,
    Instance,
    ListValue,
    Section,
    Unknown,
    Value,
    constants,
    elements,
    options,
)
from firstfault_engine.analysis.flow.stubs.choices import cast_to, chosen, either_half, halve, switched_on
from firstfault_engine.analysis.flow.stubs.configuration import as_constant, project_configuration, set_by_project
from firstfault_engine.analysis.flow.stubs.operators import subscript
from firstfault_engine.analysis.flow.stubs.optimizers import hand_over
from firstfault_engine.analysis.precision import NARROW, DTypeName


def dtype_of(state: State, config: Value, node: ast.expr | None) -> DType | None:
    """Returns the dtype that a configuration enables: a dict, a file, or else the project's own file."""
    for option in options(config):
        if type(option) is Const and isinstance(option.value, str):
            file = project_configuration(state).file_named(option.value, state.entry_path)
            option = Section(file, ()) if file else option
        if isinstance(option, Section | DictValue):
            if dtype := either_half(
                *(switched_on(state, _enabled(state, option, name), node, name) for name in NARROW)
            ):
                return dtype
        else:
            return either_half(*(_enabled_by_project(state, name, node) for name in NARROW)) or ANY_DTYPE
    return None


def _enabled_by_project(state: State, name: DTypeName, node: ast.expr | None) -> DType | None:
    setting = project_configuration(state).deepspeed_switch(state.entry_path, name)
    return chosen(state, as_constant(setting), node, name) if setting else None


def is_named_by(value: Value) -> bool:
    """Whether one of Lightning's strategies or plugins is DeepSpeed's."""
    name = value.library if type(value) is Instance else value.name if type(value) is Unknown else constants(value)
    return "deepspeed" in str(name).lower()


def is_launched(state: State) -> bool:
    """Whether accelerate's own file, or its command line, starts the script under DeepSpeed."""
    kinds = set_by_project(state, "distributed_type", only_launchers=True)
    switches = set_by_project(state, "use_deepspeed", only_launchers=True)
    return any(each.value is True for each in switches) or {each.value for each in kinds} == {"DEEPSPEED"}


def is_pipeline(library: str) -> bool:
    return library.startswith("deepspeed.") and library.endswith(".PipelineModule")


def set_up_pipeline(state: State, pipeline: Instance, call: Call) -> Instance:
    """Makes it a Sequential of its layers."""
    layers = elements(call.get(0, "layers") or Unknown())
    pipeline.library = "torch.nn.Sequential"
    pipeline.attributes[LAYERS] = ListValue(list(layers.items), layers.exact)
    return pipeline


def _enabled(state: State, config: Section | DictValue, name: str) -> Value:
    part = state.call(state.method(config, "get"), Call(None, [Const(name)]))
    value = NONE if part == NONE else subscript(state, part, Const("enabled"))
    return NONE if constants(value) == ["auto"] else value  # "auto" leaves it to the Trainer's own flags


def _initialize(state: State, call: Call) -> Value:
    model = call.get(1, "model") or Unknown()
    if dtype := dtype_of(state, call.get(None, "config", "config_params") or Unknown(), call.node):
        halve(state, model, dtype, call.node)
    hand_over(state, call.get(2, "optimizer") or NONE)
    return ListValue([model, Unknown("optimizer"), Unknown(), Unknown()])


def _init_inference(state: State, call: Call) -> Value:
    config = call.get(1, "config")
    configured_dtype = config.entries.get("dtype") if type(config) is DictValue else None
    return cast_to(state, call.get(None, "dtype") or configured_dtype, call)


def _layer(state: State, call: Call) -> Value:
    """Models a LayerSpec as the layer that the pipeline builds from it."""
    return state.call(call.get(0, "typename") or Unknown(), call._replace(args=call.args[1:]))


def _tied_layer(state: State, call: Call) -> Value:
    keywords = {key: value for key, value in call.keywords.items() if key not in ("forward_fn", "tied_weight_attr")}
    return _layer(state, call._replace(args=call.args[1:], keywords=keywords))


# By package and last name.
FUNCTIONS: dict[tuple[str, str], Callable[[State, Call], Value]] = {
    ("deepspeed", "initialize"): _initialize,
    ("deepspeed", "init_inference"): _init_inference,
    ("deepspeed", "LayerSpec"): _layer,
    ("deepspeed", "TiedLayerSpec"): _tied_layer,
    ("deepspeed", "PipelineModule"): lambda state, call: set_up_pipeline(
        state, state.new_instance(call.node, "", True), call
    ),
    ("deepspeed", "checkpoint"): lambda state, call: state.call(
        call.get(0) or Unknown(), call._replace(args=call.args[1:])
    ),
}
