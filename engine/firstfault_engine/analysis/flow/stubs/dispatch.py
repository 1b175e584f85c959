"""Finds the stub of a function, class or method that the project does not define."""

import ast
import re

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    AUTOCAST,
    FOREIGN,
    FP32,
    LOADED,
    NONE,
    NUMBER,
    UNKNOWN_TENSOR,
    WEIGHTS,
    Autocast,
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    ListValue,
    Plain,
    Section,
    Super,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    constants,
    join_all,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs import (
    command_line,
    deepspeed,
    frameworks,
    hugging_face,
    lightning,
    managers,
    optimizers,
    python,
    reflection,
    runners,
    unseen,
)
from firstfault_engine.analysis.flow.stubs.autocast import is_autocast, make_autocast
from firstfault_engine.analysis.flow.stubs.casts import CAST_METHODS, cast_module, cast_tensor, requested_dtype
from firstfault_engine.analysis.flow.stubs.demands import (
    note_model,
    note_unknown,
    note_unscaling,
)
from firstfault_engine.analysis.flow.stubs.dtypes import DTYPES, as_dtype
from firstfault_engine.analysis.flow.stubs.functions import FUNCTIONS, trace
from firstfault_engine.analysis.flow.stubs.layers import set_up_layer
from firstfault_engine.analysis.flow.stubs.module_methods import HALVES_ITSELF, call_module_method, run_processors
from firstfault_engine.analysis.flow.stubs.modules import mark_saved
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
_COMPLEX_RESULTS = ("stft", "istft", "view_as_complex", "complex", "polar")


def call_function(state: State, name: str, call: Call) -> Value:
    namespace, _, last = name.rpartition(".")
    state.has_left_the_cpu |= _may_move(last, call)
    package = name.partition(".")[0]
    if name == "torch.jit.trace":
        return trace(state, call)
    if handler := python.FUNCTIONS.get(name) or FUNCTIONS.get((package, last)):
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
        return lightning.from_lightning_flags(state, namespace, last, call)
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
    if name in ("clip.load", "clip.clip.load"):
        return _load_clip(state, call)
    runners.note_runner(state, name, call)
    if _WRAPPER.search(last) and call.args:
        return call.args[0]
    may_be_own = unseen.may_build_own_class(state, name)
    if may_be_own and (maker := reflection.registered(state, call.get(0, "model_name", "name"))):
        return _built_by_name(state, maker, call)
    if _MODEL_MAKER.search(name) and not _NOT_A_MODEL.search(name):
        model = state.new_instance(call.node, name, True)
        is_named = all(type(option) is Const for option in options(call.get(0, "model_name") or NONE))
        if may_be_own and (package == "transformers" or not is_named):  # a checkpoint's name says nothing of its class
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


def _load_clip(state: State, call: Call) -> Value:
    """Models OpenAI's `clip.load`, which leaves the weights in fp16 on any device but the CPU."""
    model = state.new_instance(call.node, "clip.model.CLIP", True)
    is_on_cpu = call.get(1, "device") == Const("cpu")
    cast_module(state, model, FP32 if is_on_cpu else DType("fp16"), call.node)
    return ListValue([model, Unknown("preprocess", is_installed=True)])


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
        result = operate(state, name, call._replace(args=[receiver, *call.args]))
        if name in CAST_METHODS and type(result) is Tensor and result.origin and _is_discarded(state, call.node):
            unseen.note_cast(state, Unknown(), DType(result.dtype, result.origin), call.node)  # it was a module
        return result
    if type(receiver) is Instance:
        return _call_on_instance(state, receiver, name, call)
    if isinstance(receiver, ListValue | DictValue | Section):
        return python.call_container_method(state, receiver, name, call)
    if type(receiver) is Class:
        return _call_on_class(state, receiver, name, call)
    if type(receiver) is Autocast:
        return managers.call_autocast(state, receiver, name)
    if type(receiver) is Const:
        if receiver.value is None and state.autocast:  # it holds the place of what is set out of view
            return unseen.note_call(state, Unknown(name), call, Unknown())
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
        if not callee.is_installed:
            unseen.note_building(state, call.node)
    if state.audit and library and type(made) is Unknown:
        state.audit.makers[made] = library
    return made


def _is_discarded(state: State, node: ast.expr | None) -> bool:
    module = state.frame.scope.module
    outer = module.parent(node) if node else None
    return isinstance(module.parent(outer) if isinstance(outer, ast.IfExp) else outer, ast.Expr)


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
        elif instance.library.endswith(".LightningCLI"):
            lightning.run_cli(state, call)
        elif instance.library.startswith("torch.optim.") and instance.library.endswith(".Optimizer"):
            optimizers.set_up_own(state, instance, call)
        elif deepspeed.is_pipeline(instance.library):
            deepspeed.set_up_pipeline(state, instance, call)
        elif is_autocast(instance.library):
            instance.attributes[AUTOCAST] = make_autocast(state, instance.library, call)
        elif call.args:
            instance.attributes.setdefault("config", call.args[0])
        return NONE
    if part := unseen.part_of(state, instance, name):
        return call_unknown(state, part, call)
    if instance.is_module:
        runners.note_runner(state, name, call)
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
        return hugging_face.offered_autocast(state, call)
    if name == "set_attn_processor":
        run_processors(state, receiver.attributes.get(WEIGHTS), call)
    if receiver.is_installed:
        runners.note_runner(state, name, call)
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
