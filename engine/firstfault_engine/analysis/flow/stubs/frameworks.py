"""Models the objects of the frameworks that choose the precision: trainers, accelerators and their settings."""

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    AUTOCAST,
    NONE,
    UNKNOWN_TENSOR,
    DType,
    Function,
    Instance,
    ListValue,
    Switches,
    Unknown,
    Value,
)
from firstfault_engine.analysis.flow.stubs import lightning, unseen
from firstfault_engine.analysis.flow.stubs.choices import modules_in
from firstfault_engine.analysis.flow.stubs.demands import note_saving_by, note_unknown
from firstfault_engine.analysis.flow.stubs.hugging_face import (
    LEFT_TO_LAUNCH,
    offered_autocast,
    set_accelerate_precision,
    set_trainer_precision,
)
from firstfault_engine.analysis.flow.stubs.modules import mark_saved
from firstfault_engine.analysis.flow.stubs.optimizers import trained_weights
from firstfault_engine.analysis.flow.stubs.tensors import note_use
from firstfault_engine.analysis.flow.stubs.trainers import MODEL, TRUE_PRECISION, note_unseen, prepare, run
from firstfault_engine.analysis.operator_table import SAVERS

_PRECISION_PLUGINS = ("MixedPrecision", "MixedPrecisionPlugin", "HalfPrecision", "FSDPPrecision", "DeepSpeedPrecision")


def set_up(state: State, instance: Instance, call: Call) -> None:
    """Reads the arguments of a framework's object."""
    package, name = _package_and_name(instance.library)
    instance.attributes |= call.keywords
    if package in lightning.PACKAGES and name.endswith(_PRECISION_PLUGINS):
        instance.attributes["precision"] = call.get(0, "precision") or NONE
    elif package in lightning.PACKAGES:
        lightning.set_lightning_precision(state, instance, call)
    elif name == "Accelerator":
        set_accelerate_precision(state, instance, call)
    elif name.endswith("Trainer"):
        set_trainer_precision(state, instance, call)
    elif name.startswith("MixedPrecision") and call.args:
        instance.attributes["param_dtype"] = call.args[0]


def is_framework_class(library: str) -> bool:
    package, name = _package_and_name(library)
    return (
        (package in lightning.PACKAGES and (name in ("Trainer", "Fabric") or name.endswith(_PRECISION_PLUGINS)))
        or (package == "accelerate" and name in ("Accelerator", "DeepSpeedPlugin"))
        or (package in ("transformers", "trl") and name.endswith(("Trainer", "TrainingArguments")))
        or (package == "trl" and name.endswith("Config"))
        or (package == "torch" and name.startswith("MixedPrecision"))
    )


def call_method(state: State, framework: Instance, name: str, call: Call) -> Value:
    if name in ("prepare", "prepare_model", "setup", "setup_module"):
        for value in call.args:
            prepare(state, framework, value)
        note_unseen(state, framework, call, unseen.models_in(call))
        return call.args[0] if len(call.args) == 1 else ListValue(list(call.args))
    if name == "autocast":
        is_open = LEFT_TO_LAUNCH in framework.attributes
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
        note_unseen(state, framework, call, [given])
        if not modules_in(given) and not state.audit and type(state.method(framework, "compute_loss")) is Function:
            run(state, framework, state.new_instance(call.node, "transformers.PreTrainedModel", True))
        for model in modules_in(given):
            if (
                name == "train"
                and trained_weights(model).dtype == "fp16"
                and TRUE_PRECISION not in framework.attributes
            ):
                note_use(
                    state, "transformers.Trainer", framework.made_at, call.node, UNKNOWN_TENSOR, trained_weights(model)
                )
            run(state, framework, model)
    return Unknown(name)


def _package_and_name(library: str) -> tuple[str, str]:
    return library.partition(".")[0], library.rpartition(".")[2]
