"""Reads the precision of Lightning's Trainer and Fabric, from arguments, flags and its command line."""

from firstfault_engine.analysis.configuration import DATA_SUFFIXES
from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    AUTOCAST,
    DEFAULT_DTYPE,
    NONE,
    Const,
    DictValue,
    Instance,
    ListValue,
    Unknown,
    Value,
    constants,
    elements,
    join_all,
    options,
)
from firstfault_engine.analysis.flow.stubs import deepspeed
from firstfault_engine.analysis.flow.stubs.autocast import switch_on
from firstfault_engine.analysis.flow.stubs.choices import chosen, modules_in
from firstfault_engine.analysis.flow.stubs.command_line import option_value
from firstfault_engine.analysis.flow.stubs.configuration import (
    configured,
)
from firstfault_engine.analysis.flow.stubs.trainers import (
    ONLY_OFFERED,
    TRUE_PRECISION,
    is_left_to_the_user,
    keep_riskiest,
    note_unseen,
    run,
)

_OFFERED_16 = "16, if the user asks"

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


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
    set_lightning_precision(state, trainer, Call(call.node, (), flags | call.keywords))
    return trainer


def set_lightning_precision(state: State, trainer: Instance, call: Call) -> None:
    plugins = call.get(None, "plugins") or NONE
    named = (
        each.attributes.get("precision")
        for each in (*options(plugins), *elements(plugins).items)
        if type(each) is Instance
    )
    given = call.get(None, "precision") or next(
        filter(None, named), Unknown("config.precision") if call.is_open else NONE
    )
    if call.is_open and type(given) is Const and given.place and given.place.path.suffix in DATA_SUFFIXES:
        given = join_all([given, Unknown("config.precision")])  # another file may override it
    elif "precision" in call.keywords and is_left_to_the_user(state, given):
        given = join_all([given, Const(_OFFERED_16, state.place(call.node))])
    choices = options(configured(state, given))
    if [word for each in choices for word in constants(each) if str(word).startswith("16")] == [_OFFERED_16]:
        trainer.attributes[ONLY_OFFERED] = Const(True)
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
            keep_riskiest(trainer, TRUE_PRECISION, dtype)
            if not is_halved:
                keep_riskiest(trainer, DEFAULT_DTYPE, dtype)
        elif dtype and (dtype.origin or TRUE_PRECISION not in trainer.attributes):
            keep_riskiest(trainer, AUTOCAST, switch_on(state, dtype, call.node))


def run_cli(state: State, call: Call) -> Value:
    """Models LightningCLI.

    It builds the model and a Trainer, from its defaults and a configuration file, and runs them.
    """
    defaults = call.get(None, "trainer_defaults")
    trainer = state.new_instance(call.node, "lightning.Trainer", False)
    set_lightning_precision(
        state, trainer, Call(call.node, (), dict(defaults.entries) if type(defaults) is DictValue else {}, True)
    )
    built = state.call(call.get(0, "model_class") or Unknown(), Call(call.node, is_open=True))
    note_unseen(state, trainer, call, [built])
    for model in modules_in(built):
        run(state, trainer, model)
    return Unknown()


# By package and last name.
FUNCTIONS = {(package, "LightningCLI"): run_cli for package in PACKAGES}
