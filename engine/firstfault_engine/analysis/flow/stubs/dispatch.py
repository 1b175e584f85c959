"""Finds the stub of a function, class or method that the project does not define."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    AUTOCAST,
    FOREIGN,
    LOADED,
    NONE,
    NUMBER,
    RANK,
    UNKNOWN_TENSOR,
    WEIGHTS,
    Autocast,
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    Library,
    ListValue,
    Plain,
    Section,
    Super,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    constants,
    elements,
    join_all,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs import (
    command_line,
    configuration,
    deepspeed,
    frameworks,
    managers,
    optimizers,
    python,
    reflection,
    runners,
    unseen,
)
from firstfault_engine.analysis.flow.stubs.autocast import is_autocast, make_autocast, set_default, set_enabled
from firstfault_engine.analysis.flow.stubs.casts import CAST_METHODS, cast_module, cast_tensor, requested_dtype
from firstfault_engine.analysis.flow.stubs.demands import (
    limit_of,
    note_model,
    note_tracing,
    note_unknown,
    note_unscaling,
)
from firstfault_engine.analysis.flow.stubs.dtypes import DTYPES, as_dtype, limits_of, promote_types
from firstfault_engine.analysis.flow.stubs.modules import (
    HALVES_ITSELF,
    as_parameter,
    call_module_method,
    mark_saved,
    set_up_layer,
)
from firstfault_engine.analysis.flow.stubs.tensors import OPERATIONS, note_work, operate, unknown_result
from firstfault_engine.analysis.operator_table import SAVERS

FOREIGN_PACKAGES = frozenset(
    {"numpy", "scipy", "jax", "flax", "tensorflow", "keras", "mlx", "paddle", "cupy", "triton"}
)
_TENSOR_NAMESPACES = frozenset(
    {"torch", "torch.Tensor", "torch.nn.functional", "torch.linalg", "torch.special", "torch.testing", "einops"}
)
_NOT_OPERATIONS = re.compile(r"^(?:is_|get_|set_|use_|[A-Z])|_(?:grad|mode|seed)$|^(?:load|from_numpy|pack|unpack)$")
_MODEL_MAKER = re.compile(r"from_pretrained$|from_config$|^timm\.create_model|^torchvision\.models\.|\.pipeline$")
_WRAPPER = re.compile(r"DataParallel$|^convert_sync_?b(?:atch)?n")
_NOT_A_MODEL = re.compile(r"Tokenizer|Config\.|Processor|Extractor|Scheduler|_Weights")
_SETS_THE_DTYPE = re.compile(r"dtype|quantiz|load_in_")
_LIMITS = {"fp16": (65504.0, 2**-10, 2**-14), "bf16": (3.39e38, 2**-7, 1.18e-38), "fp32": (3.4e38, 2**-23, 1.18e-38)}
_COMPLEX_RESULTS = ("stft", "istft", "view_as_complex", "complex", "polar")


def call_function(state: State, name: str, call: Call) -> Value:
    namespace, _, last = name.rpartition(".")
    state.has_left_the_cpu |= _may_move(last, call)
    package = name.partition(".")[0]
    if name == "torch.jit.trace":
        return _recording(state, call)
    if handler := python.FUNCTIONS.get(name) or _FUNCTIONS.get((package, last)):
        return handler(state, call)
    if package in FOREIGN_PACKAGES or package == "math":
        note_unknown(state, "builtins.float" if package == "math" else name, call)
        return NUMBER if package == "math" else FOREIGN
    if is_autocast(name):
        return make_autocast(state, name, call)
    if namespace == "torch.fft" or (namespace == "torch" and last in _COMPLEX_RESULTS):
        note_unknown(state, name, call)
        return Tensor("fp32")  # complex numbers have next to no kernels in 16 bits, and `.float()` would drop a part
    if last.endswith("Tensor") and last in DTYPES:
        return cast_tensor(state, UNKNOWN_TENSOR, DType(DTYPES[last]), call.node)
    if last in ("add_argparse_args", "from_argparse_args") and frameworks.is_framework_class(namespace):
        return frameworks.from_lightning_flags(state, namespace, last, call)
    if namespace == "torch.nn.init":
        return as_tensor(call.get(0, "tensor")) or UNKNOWN_TENSOR
    if namespace in _TENSOR_NAMESPACES and (
        last in ("Tensor", "is_floating_point") or not _NOT_OPERATIONS.search(last)
    ):
        return FOREIGN if call.get(0) == FOREIGN and package == "einops" else operate(state, last, call)
    if namespace.startswith("torch.nn") and last in ("__init__", "forward", *CAST_METHODS) and call.args:
        return call_method(state, Super(call.args[0], None), last, call._replace(args=call.args[1:]))
    if name.startswith(("torch.nn.", "einops.layers.")) and last[:1].isupper():
        layer = state.new_instance(call.node, "torch.nn.Identity" if package == "einops" else f"torch.nn.{last}", True)
        set_up_layer(state, layer, call)
        return layer
    if (namespace.startswith("torch.optim") and "scheduler" not in name) or name == "transformers.AdamW":
        return optimizers.make_optimizer(state, f"torch.optim.{last}", call)
    if frameworks.is_framework_class(name):
        framework = state.new_instance(call.node, name, False)
        frameworks.set_up(state, framework, call)
        return framework
    runners.note_runner(state, name, call)
    if _WRAPPER.search(last) and call.args:
        return call.args[0]
    may_be_own = unseen.may_build_own_class(state, name)
    if may_be_own and (maker := reflection.registered(state, call.get(0, "model_name", "name"))):
        return _built_by_name(state, maker, call)
    if _MODEL_MAKER.search(name) and not _NOT_A_MODEL.search(name):
        model = state.new_instance(call.node, name, True)
        if may_be_own and not all(type(option) is Const for option in options(call.get(0, "model_name") or NONE)):
            model.attributes[unseen.OUT_OF_VIEW] = Const(True)
        return _loaded(state, model, call)
    if package in ("transformers", "diffusers") and re.search(r"Model$|For[A-Z]", last) and "Collator" not in last:
        return state.new_instance(call.node, name, True)
    if name in (command_line.PARSER, managers.EXIT_STACK) or last in ("GradScaler", "ShardedGradScaler"):
        plain = state.new_instance(call.node, name, False)
        return command_line.with_parents(plain, call) if name == command_line.PARSER else plain
    if package == "torch" and ("scheduler" in name or namespace.startswith(("torch.cuda", "torch.nn.utils"))):
        note_unknown(state, name, call)
        return Unknown(last)
    made = call_unknown(state, Unknown(last, is_installed=True), call, name)
    if type(made) is Unknown and (may_be_own or unseen.is_handed_a_model(call)):
        made.is_installed = False
    return made


def _built_by_name(state: State, maker: Value, call: Call) -> Value:
    """Returns what a registry builds. If the user can give another name, it may be any other model too."""
    names = options(call.get(0, "model_name", "name") or NONE)
    model = state.call(maker, Call(call.node, is_open=True))
    return model if all(type(name) is Const for name in names) else join_all([model, Unknown()])


def call_method(state: State, receiver: Value, name: str, call: Call) -> Value:
    if type(receiver) is Super:
        receiver = receiver.receiver
    state.has_left_the_cpu |= _may_move(name, call)
    if type(receiver) is Tensor:
        if name in ("parameters", "named_parameters"):  # it was a module, made out of view
            return ListValue([receiver if name == "parameters" else ListValue([NUMBER, receiver])], exact=False)
        if receiver.guessed and name in ("items", "values", "keys", "get"):
            return ListValue([ListValue([NUMBER, receiver])], exact=False) if name == "items" else receiver
        return operate(state, name, call._replace(args=[receiver, *call.args]))
    if type(receiver) is Instance:
        return _call_on_instance(state, receiver, name, call)
    if isinstance(receiver, ListValue | DictValue | Section):
        return python.call_container_method(state, receiver, name, call)
    if type(receiver) is Class:
        return _call_on_class(state, receiver, name, call)
    if type(receiver) is Autocast:
        return managers.call_autocast(state, receiver, name)
    if type(receiver) is Const:
        return python.call_text_method(receiver, name, call)
    if type(receiver) is Plain:
        if name in SAVERS:
            note_unknown(state, name, call._replace(args=[receiver, *call.args]))
        is_path = name in ("with_name", "joinpath") and call.args
        return call.args[-1] if is_path else receiver
    return _call_on_unknown(state, receiver, name, call)


def call_unknown(state: State, callee: Value, call: Call, library: str = "") -> Value:
    """Models a call of code out of view. A model that it is handed under autocast is taken to be run by it."""
    if callee == FOREIGN:
        return FOREIGN
    state.has_lost_track |= bool(state.running)
    name = callee.name if type(callee) is Unknown else ""
    if state.running and not state.audit and _is_forward_with_inputs(call):  # as a library's checkpointing is handed
        return state.call(call.args[0], Call(call.node, call.args[1:], is_open=True))
    for value in (*call.args, *call.keywords.values()):
        if type(value) is Instance and name in SAVERS and name.startswith("save"):
            mark_saved(state, value)
        elif type(value) is Instance and "sched" not in name.lower():
            optimizers.hand_over(state, value)
            if value.is_module and (state.autocast or unseen.narrow_dtype(weights_of(value))) and not state.running:
                state.call(value, Call(None, is_open=True))
    weights = callee.attributes.get(WEIGHTS) if type(callee) is Unknown else callee
    if state.audit and isinstance(weights, Tensor | DType) and weights.dtype != "unknown":  # a model that was cast
        parameters = Tensor(weights.dtype, weights.origin, guessed=True, varies=weights.varies)
        note_model(state, parameters, call)
        return unknown_result(state, Call(call.node, [parameters]))
    note_unknown(state, library or _maker_of(state, callee) or name, call)
    if isinstance(weights, Tensor | DType) and (weights.dtype == "fp16" or unseen.narrow_dtype(weights)):
        result = Tensor(weights.dtype, weights.origin, guessed=True)
        note_work(state, [result, *filter(None, map(as_tensor, call.args))], call.node)
        return unseen.note_call(state, callee, call, result)
    made = unseen.note_call(state, callee, call, unknown_result(state, call, name))
    if type(made) is Unknown and type(callee) is Unknown:
        made.is_installed = callee.is_installed
    if state.audit and library and type(made) is Unknown:
        state.audit.makers[made] = library
    return made


def _is_forward_with_inputs(call: Call) -> bool:
    first = call.get(0)
    module = first.receiver if type(first) is Function else first
    return type(module) is Instance and module.is_module and type(call.get(1)) is Tensor


def _maker_of(state: State, value: Value) -> str:
    return state.audit.makers.get(value, "") if state.audit and type(value) is Unknown else ""


def _may_move(name: str, call: Call) -> bool:
    if not call.keywords and name not in ("to", "set_default_device", "cuda", "prepare", "fit"):
        return False
    device = call.get(0 if name in ("to", "set_default_device") else None, "device", "device_map")
    return name in ("cuda", "prepare", "fit") or not (
        device is None or type(device) is DType or constants(device) == ["cpu"]
    )


def _call_on_instance(state: State, instance: Instance, name: str, call: Call) -> Value:
    if frameworks.is_framework_class(instance.library):
        if name == "__init__":
            frameworks.set_up(state, instance, call)
        return frameworks.call_method(state, instance, name, call)
    if name == "__init__":
        runners.note_runner(state, instance.library, call)
        if instance.library.startswith("torch.nn."):
            set_up_layer(state, instance, call)
        elif deepspeed.is_pipeline(instance.library):
            deepspeed.set_up_pipeline(state, instance, call)
        elif is_autocast(instance.library):
            instance.attributes[AUTOCAST] = make_autocast(state, instance.library, call)
        elif call.args:
            instance.attributes.setdefault("config", call.args[0])
        return NONE
    if instance.is_module:
        return call_module_method(state, instance, name, call)
    first = call.get(0) or NONE
    if optimizers.PARAMETERS in instance.attributes and name == "step":
        optimizers.step(state, instance, call.node)
    elif optimizers.PARAMETERS in instance.attributes and name == "state_dict" and state.audit:
        return optimizers.state_of(state, instance)
    elif instance.library.endswith("GradScaler"):
        if name == "step" and type(first) is Instance:
            optimizers.step(state, first, call.node)
        if state.audit and type(first) is Instance:
            note_unscaling(state, optimizers.parameters_of(first), call.node)
        return first._replace(unscaled=None) if type(first) is Tensor else Unknown(name)
    elif instance.library == command_line.PARSER:
        return command_line.call_parser(state, instance, name, call)
    elif instance.library == managers.EXIT_STACK:
        return managers.call_exit_stack(state, instance, name, call)
    elif is_autocast(instance.library):
        return managers.call_autocast(state, instance, name)
    note_unknown(state, f"{instance.library}.{name}".lstrip("."), call)
    return unseen.note_call(state, Unknown(name, {}, instance.kind is None), call, unknown_result(state, call, name))


def _call_on_class(state: State, kind: Class, name: str, call: Call) -> Value:
    if name == "apply" and type(forward := state.method(kind, "forward")) is Function:  # an autograd function
        return state.call(forward, call._replace(args=[Unknown("ctx"), *call.args]))
    if name.startswith(("from_", "_from_", "load_from")) and not state.is_local:
        model = state.call(kind, Call(call.node, is_open=True))
        takes_dtype = name.endswith(("from_pretrained", "from_config"))
        return _loaded(state, model, call) if type(model) is Instance and takes_dtype else model
    note_unknown(state, name, call)
    return unknown_result(state, call, name)


def _call_on_unknown(state: State, receiver: Value, name: str, call: Call) -> Value:
    if type(receiver) is not Unknown:
        return Unknown()
    if name in ("eval", "train", "cuda", "cpu") or (name == "to" and not requested_dtype(state, name, call)):
        return receiver
    if name in ("parameters", "named_parameters") and type(weights := receiver.attributes.get(WEIGHTS)) is DType:
        return call_method(state, Tensor(weights.dtype, weights.origin, learned=True), name, call)
    if name == "state_dict" and not state.audit and type(weights := receiver.attributes.get(WEIGHTS)) is DType:
        return DictValue({Unknown(): Tensor(weights.dtype, weights.origin, learned=True, guessed=True)}, exact=False)
    if name == "get" and type(key := call.get(0)) is Const:
        return join_all([state.attribute(receiver, str(key.value)), *call.args[1:]])
    if state.audit and (name in SAVERS or name == "state_dict"):
        if WEIGHTS in receiver.attributes and name in SAVERS:
            note_unknown(state, name, call._replace(args=[receiver, *call.args]))
            return NONE
        if owner := state.audit.owners.get(receiver):
            return call_module_method(state, owner, name, call)
    if name == "autocast" and re.search("accelerator|fabric", receiver.name):
        return frameworks.offered_autocast(state, call)
    name = "half" if name == HALVES_ITSELF else name
    if name.rstrip("_") not in OPERATIONS:
        maker = _maker_of(state, receiver)
        return call_unknown(state, Unknown(name, {}, receiver.is_installed), call, maker and f"{maker}.{name}")
    result = operate(state, name, call._replace(args=[receiver, *call.args]))
    if name in CAST_METHODS and type(result) is Tensor:  # if it is a module, it has changed in place
        if call.node and not isinstance(state.frame.scope.module.parent(call.node), ast.Expr):
            receiver.attributes.setdefault("dtype", ANY_DTYPE)  # a tensor keeps its own
        state.write(receiver.attributes, WEIGHTS, DType(result.dtype, result.origin))
        unseen.note_cast(state, receiver, DType(result.dtype, result.origin), call.node)
    return result


def _loaded(state: State, model: Instance, call: Call) -> Instance:
    dtype = as_dtype(state, call.get(None, "torch_dtype", "dtype"), call.node)
    is_derived = model.kind is not None and model.library.startswith("transformers.")
    if dtype or is_derived or model.library.endswith(("from_pretrained", "from_config", "pipeline")):
        cast_module(state, model, dtype or ANY_DTYPE, call.node)  # transformers takes the checkpoint's by default
        is_plain = call.node and not call.is_open and not any(map(_SETS_THE_DTYPE.search, call.keywords))
        model.attributes[LOADED] = Const(True, state.place(call.node) if is_plain else None)
    return model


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
        dtype = as_dtype(state, dtype, None) or dtype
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


def _recording(state: State, call: Call) -> Value:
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
_FUNCTIONS: dict[tuple[str, str], Callable[[State, Call], Value]] = {
    **frameworks.FUNCTIONS,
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
    ("torch", "checkpoint"): _checkpoint,
    ("torch", "spawn"): _spawn,
    ("torch", "save"): _save,
}
