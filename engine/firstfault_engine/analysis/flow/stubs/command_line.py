"""Models the options that a program declares with argparse, click, typer or absl, and their values."""

from collections.abc import Callable

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    NONE,
    NUMBER,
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

PARSER = "argparse.ArgumentParser"
ABSL_FLAGS = "absl.flags.FLAGS"


def option_value(name: str, default: Value, choices: Value | None = None, is_switch: bool = False) -> Value:
    """Returns any of an option's choices. Without those, its default or whatever the user types."""
    if choices is not None:
        return join_all([*elements(choices).items, default])
    if type(default) is not Const:
        return default
    if is_switch or type(default.value) is bool:
        return Unknown(f"args.{name}")
    return join_all([default, NUMBER if type(default.value) in (int, float) else Unknown(f"args.{name}")])


def with_parents(parser: Instance, call: Call) -> Instance:
    """Gives a new parser the options of its `parents`."""
    for parent in elements(call.get(None, "parents") or NONE).items:
        parser.attributes |= parent.attributes if type(parent) is Instance else {}
    return parser


def call_parser(state: State, parser: Instance, method: str, call: Call) -> Value:
    """Models a method of an argparse parser, which stands for its groups and for what it parses, too."""
    if method == "add_argument" and (name := _destination(call)):
        _add_argument(state, parser, name, call)
    elif method == "set_defaults":
        for name, default in call.keywords.items():
            _set_default(state, parser, name, default)
    return ListValue([parser, NUMBER]) if method == "parse_known_args" else parser


def _add_argument(state: State, parser: Instance, name: str, call: Call) -> None:
    earlier, is_declared = parser.attributes.get(name), _choices_key(name) in parser.attributes
    default = call.get(None, "default") or (earlier if earlier and not is_declared else NONE)
    choices = call.get(None, "choices")
    if "const" in call.keywords and choices is None:
        choices = ListValue([call.keywords["const"], *(options(earlier) if earlier else ())])
    value = option_value(name, default, choices, "action" in call.keywords)
    if earlier and is_declared and "const" not in call.keywords and constants(earlier) != constants(value):
        # Another subcommand has it too. Which of them runs what is not followed, so only what they share is known.
        shared = [option for option in options(value) if type(option) is Const and option.value in constants(earlier)]
        value = join_all([*shared, Unknown()])
    state.write(parser.attributes, name, value)
    state.write(parser.attributes, _choices_key(name), choices or NONE)


def _set_default(state: State, parser: Instance, name: str, default: Value) -> None:
    choices = parser.attributes.get(_choices_key(name))
    if choices is None:  # it is no option, so the user can change it only by choosing another subcommand
        value = join_all([parser.attributes.get(name, default), default])
    else:
        value = option_value(name, default, None if choices == NONE else choices)
    state.write(parser.attributes, name, value)


def _choices_key(name: str) -> str:
    return f"<the choices of {name}>"


def absl_flags(state: State) -> Unknown:
    flags = state.process.setdefault(ABSL_FLAGS, Unknown("FLAGS"))
    assert type(flags) is Unknown
    return flags


def _destination(call: Call) -> str:
    """Returns the name under which an option is stored.

    A bare name wins over a long flag, and that over a short one. click writes a switch as `--on/--off`.
    """
    flags = [flag for arg in call.args for flag in constants(arg) if isinstance(flag, str)]
    by_rank = sorted(flags, key=lambda flag: (flag.startswith("-"), not flag.startswith("--")))
    names = constants(call.get(None, "dest")) or by_rank or [""]
    return str(names[0]).partition("/")[0].lstrip("-").replace("-", "_")


def _click_option(state: State, call: Call) -> Value:
    """The argument that this decorator passes to its command."""
    name, kind = _destination(call), call.get(None, "type")
    choices = kind if type(kind) is ListValue else None
    return DictValue({name: option_value(name, call.get(None, "default") or NONE, choices, "is_flag" in call.keywords)})


def _typer_option(state: State, call: Call) -> Value:
    """Returns the value of a typer option, which stands where the parameter's default would."""
    return option_value("option", call.get(0, "default") or NONE)


def _define_flag(state: State, call: Call, choices: Value | None = None) -> Value:
    name = _destination(Call(None, [call.get(0, "name") or NONE]))
    value = option_value(name, call.get(1, "default") or NONE, choices)
    state.write(absl_flags(state).attributes, name, value)
    return Unknown("flag", {"value": value})


# By package and last name.
FUNCTIONS: dict[tuple[str, str], Callable[[State, Call], Value]] = {
    **{("click", name): _click_option for name in ("option", "argument")},
    **{("typer", name): _typer_option for name in ("Option", "Argument")},
    ("click", "Choice"): lambda _, call: elements(call.get(0, "choices") or Unknown()),
    **{("absl", f"DEFINE_{kind}"): _define_flag for kind in ("string", "integer", "float", "bool", "boolean")},
    ("absl", "DEFINE_enum"): lambda state, call: _define_flag(state, call, call.get(2, "enum_values")),
    ("absl", "run"): lambda state, call: state.call(call.get(0, "main") or Unknown(), Call(call.node, [NUMBER])),
}
