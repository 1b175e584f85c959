"""Models the built-in functions and containers that models are put together with."""

import ast
import math
from collections.abc import Callable
from functools import reduce

from firstfault_engine.analysis.flow.core.state import Call, State
from firstfault_engine.analysis.flow.core.values import (
    MAX_ITEMS,
    NONE,
    NUMBER,
    RANK,
    Class,
    Const,
    DictValue,
    DType,
    Function,
    Instance,
    Library,
    ListValue,
    Package,
    Partial,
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
)
from firstfault_engine.analysis.flow.stubs.casts import CAST_METHODS
from firstfault_engine.analysis.flow.stubs.configuration import (
    configured,
    environment_variable,
    section_item,
    set_environment_variable,
)
from firstfault_engine.analysis.flow.stubs.demands import note_read
from firstfault_engine.analysis.flow.stubs.dtypes import DTYPES, as_dtype
from firstfault_engine.analysis.flow.stubs.modules import COMPUTED, set_computed_attribute
from firstfault_engine.analysis.flow.stubs.operators import table_item
from firstfault_engine.analysis.flow.stubs.reflection import named_in
from firstfault_engine.analysis.flow.stubs.tensors import compute, unknown_result
from firstfault_engine.analysis.module import last_name

_MAX_UNROLLED_RANGE = 4  # enough for `q, k, v = (... for _ in range(3))`
_TEXT_METHODS = frozenset(
    {"split", "rsplit", "partition", "rpartition", "removeprefix", "replace", "startswith", "endswith"}
)
_CONTAINER_TYPES = {"builtins.list": ListValue, "builtins.tuple": ListValue, "builtins.dict": DictValue}


def call_container_method(state: State, container: ListValue | DictValue | Section, name: str, call: Call) -> Value:
    first = call.get(0) or Unknown()
    if type(container) is Section:
        keys = constants(first) if name == "get" else []
        return section_item(state, container, str(keys[0]), call.get(1) or NONE) if keys else Unknown("config")
    if type(container) is DictValue:
        return _table_method(state, container, name, call)
    assert type(container) is ListValue
    if name in ("append", "insert", "extend") and call.args:
        added = elements(first) if name == "extend" else ListValue([call.args[-1]])
        position = 0 if name == "insert" and first == Const(0) else len(container.items)
        container.items[position:position] = added.items[: max(0, MAX_ITEMS - len(container.items))]
        container.exact = False  # it may have been done in a loop, or in one branch
        return NONE
    return join_all(container.items) if name == "pop" else container if name == "copy" else Unknown()


def call_text_method(text: Const, name: str, call: Call) -> Value:
    """Models a method of `str`. The text keeps its place, as in `getattr(torch, name.split(".")[-1])`."""
    if name in ("read", "read_text", "open", "resolve", "lower", "strip"):
        return text
    given = [arg.value for arg in call.args if type(arg) is Const]
    named = {key: arg.value for key, arg in call.keywords.items() if type(arg) is Const}
    is_known = type(text.value) is str and len(text.value) <= MAX_ITEMS and len(named) == len(call.keywords)
    if name not in _TEXT_METHODS or not is_known or len(given) != len(call.args) or not (given and given[0]):
        return NUMBER
    try:
        result = getattr(text.value, name)(*given, **named)
    except (TypeError, OverflowError):
        return NUMBER
    if isinstance(result, list | tuple):
        return ListValue([Const(part, text.place) for part in result])
    return Const(result, text.place)


def _table_method(state: State, table: DictValue, name: str, call: Call) -> Value:
    first = call.get(0) or Unknown()
    if name in ("get", "pop", "setdefault"):
        return table_item(table, first, call.get(1) or NONE)
    if name == "update":
        added = _dict(state, call)
        for key, value in added.entries.items():
            state.write(table.entries, key, value)
        table.exact &= added.exact
        return NONE
    keys = [key if type(key) is Unknown else Const(key) for key in table.entries]
    views: dict[str, list[Value]] = {
        "keys": list(keys),
        "values": list(table.entries.values()),
        "items": [ListValue([key, value]) for key, value in zip(keys, table.entries.values(), strict=True)],
    }
    if name in views:
        return ListValue(views[name] or ([] if table.exact else [Unknown()]), table.exact)
    return DictValue(dict(table.entries), table.exact) if name == "copy" else Unknown()


def _dict(state: State, call: Call) -> DictValue:
    table = DictValue({}, not call.is_open)
    source = call.get(0)
    if type(source) is DictValue:
        table = DictValue(dict(source.entries), source.exact and table.exact)
    elif source is not None:
        pairs = elements(source)
        table.exact &= pairs.exact
        for pair in (option for item in pairs.items for option in options(item)):
            if type(pair) is ListValue and len(pair.items) == 2:
                key, value = pair.items
                table.entries[key.value if type(key) is Const else Unknown()] = value
    table.entries |= call.keywords
    return table


def _list(state: State, call: Call) -> Value:
    known = elements(call.args[-1]) if call.args else ListValue([])
    return ListValue(list(known.items), known.exact)


def _zip(state: State, call: Call) -> ListValue:
    columns = [elements(arg) for arg in call.args]
    exact = [column for column in columns if column.exact]
    count = min(len(column.items) for column in exact) if exact else max((len(c.items) for c in columns), default=0)
    rows: list[Value] = [
        ListValue([c.items[row] if c.exact or len(c.items) == count else join_all(c.items) for c in columns])
        for row in range(count)
    ]
    return ListValue(rows, bool(exact))


def _map(state: State, call: Call) -> Value:
    rows = _zip(state, Call(None, call.args[1:]))
    return ListValue([state.call(call.args[0], Call(None, elements(row).items)) for row in rows.items], rows.exact)


def _reduce(state: State, call: Call) -> Value:
    known = elements(call.get(1) or Unknown())
    items = [*call.args[2:], *known.items]
    if not (known.exact and items):
        return unknown_result(state, call)
    return reduce(lambda result, item: state.call(call.args[0], Call(None, [result, item])), items)


def _enumerate(state: State, call: Call) -> Value:
    known = elements(call.get(0) or Unknown())
    return ListValue([ListValue([NUMBER, item]) for item in known.items], known.exact)


def _range(state: State, call: Call) -> Value:
    count = call.args[0].value if len(call.args) == 1 and type(call.args[0]) is Const else None
    if type(count) is int and count <= _MAX_UNROLLED_RANGE and not state.running and not state.is_local:
        return ListValue([Const(index) for index in range(count)])
    return ListValue([NUMBER], exact=False)


def _getattr(state: State, call: Call) -> Value:
    if len(call.args) < 2:
        return Unknown()
    owner, name = call.args[:2]
    if owner == Library("torch"):
        dtype = as_dtype(state, name, call.node)
        if dtype and (dtype.dtype != "unknown" or not constants(name)):
            return dtype
    if type(owner) is Package:
        return named_in(state, owner, configured(state, name))
    found = []
    for option in options(configured(state, name)):
        if type(option) is Const and isinstance(option.value, str):
            look_up = state.method if option.value in CAST_METHODS else state.attribute
            found.append(look_up(owner, option.value, call.node))
        elif type(owner) is Instance and COMPUTED in owner.attributes:
            found.append(owner.attributes[COMPUTED])
    value = join_all(found)
    return join_all([value, call.args[2]]) if len(call.args) > 2 and type(value) is Unknown else value


def _setattr(state: State, call: Call) -> Value:
    if len(call.args) == 3 and type(owner := call.args[0]) is Instance:
        if type(call.args[1]) is Const:
            state.write(owner.attributes, call.args[1].value, call.args[2])
        else:
            set_computed_attribute(state, owner, call.args[2])
    return NONE


def _hasattr(state: State, call: Call) -> Value:
    owner = call.get(0)
    # Code asks this of torch to learn whether it is new enough, and every supported release is.
    is_torch = type(owner) is Library and owner.name.startswith("torch")
    is_torch = is_torch and (not state.is_local or state.supposed_model is not None)
    return Const(True) if is_torch and constants(call.get(1)) == ["scaled_dot_product_attention"] else Unknown()


def _isinstance(state: State, call: Call) -> Value:
    if len(call.args) != 2:
        return Unknown()
    kinds = call.args[1].items if type(call.args[1]) is ListValue else [call.args[1]]
    if any(
        type(kind) is Library and kind.name.rpartition(".")[2] in DTYPES and "Tensor" in kind.name for kind in kinds
    ):
        note_read(state, call.args[0], "dtype")  # as with `torch.HalfTensor`
    answers = set()
    for value in options(call.args[0]):
        each = {_is_a(state, value, kind) for kind in kinds}
        answers.add(True if True in each else None if None in each else False)
    return Const(answers.pop()) if len(answers) == 1 and None not in answers else Unknown()


def _is_a(state: State, value: Value, kind: Value) -> bool | None:
    if type(value) is Instance and isinstance(kind, Class | Library):
        order = state.lineage(value.kind) if value.kind else [Library(value.library)]
        if kind in order or kind == Library("torch.nn.Module"):
            return kind in order or value.is_module
        is_base_class = type(kind) is Library and (
            "._" in kind.name or not kind.name.startswith(("torch.", "builtins."))
        )
        return None if is_base_class else False
    if type(kind) is not Library or isinstance(value, Unknown | Plain) or (type(value) is Tensor and value.guessed):
        return None
    if kind.name == "torch.Tensor":
        return type(value) is Tensor
    if kind.name in _CONTAINER_TYPES and type(value) is not _CONTAINER_TYPES[kind.name]:
        return False
    return type(value.value).__name__ == kind.name.removeprefix("builtins.") or None if type(value) is Const else None


def _super(state: State, call: Call) -> Value:
    frame = state.frame
    function = frame.function
    if type(function) is not Function or function.owner is None or not function.node.args.args:
        return Unknown()
    return Super(frame.scope.names.get(function.node.args.args[0].arg) or Unknown(), function.owner)


def _number(convert: Callable[[float], float]) -> Callable[[State, Call], Value]:
    def apply(state: State, call: Call) -> Value:
        if call.args and RANK in options(call.args[0]):
            return RANK
        try:
            return Const(convert(call.args[0].value)) if len(call.args) == 1 and type(call.args[0]) is Const else NUMBER
        except (ArithmeticError, TypeError, ValueError):
            return NUMBER

    return apply


def _sum(state: State, call: Call) -> Value:
    given = call.get(0) or NONE
    return compute(state, "add", [given], call.node) if as_tensor(given) else Unknown()


def _environment(state: State, call: Call) -> Value:
    return environment_variable(state, call.get(0, "key") or NONE, call.get(1, "default") or NONE)


def _set_environment_default(state: State, call: Call) -> Value:
    value = _environment(state, call)
    set_environment_variable(state, call.get(0, "key") or NONE, value)
    return value


def _pop_environment(state: State, call: Call) -> Value:
    value = _environment(state, call)
    set_environment_variable(state, call.get(0, "key") or NONE, NONE)
    return value


def _update_environment(state: State, call: Call) -> Value:
    for name, value in _dict(state, call).entries.items():
        set_environment_variable(state, Const(name), value)
    return NONE


def _namespace(state: State, call: Call) -> Value:
    return Unknown("options" if call.is_open else "", dict(call.keywords))


def _field(state: State, call: Call) -> Value:
    factory = call.get(None, "default_factory", "factory") or Unknown()
    return call.get(0, "default") or state.call(factory, Call(None))


def _as_dict(state: State, call: Call) -> Value:
    """Models `vars` and `asdict`. A dataclass keeps the defaults that it was not given in its class."""
    owner = call.get(0)
    if type(owner) is not Instance or owner.is_module:
        return owner if type(owner) is Package else Unknown()
    body = owner.kind.node.body if owner.kind else []
    fields = [last_name(statement.target) for statement in body if isinstance(statement, ast.AnnAssign)]
    names = [*fields, *(name for name in owner.attributes if type(name) is str and name.isidentifier())]
    return DictValue({name: state.attribute(owner, name) for name in names}, exact=False)


def _replace(state: State, call: Call) -> Value:
    original = call.get(0)
    if type(original) is not Instance:
        return Unknown()
    changed = state.new_instance(call.node, original.library, original.is_module, original.kind)
    changed.attributes |= original.attributes | call.keywords
    return changed


def _start(state: State, call: Call) -> Value:
    """Models a thread or a process, which is taken to be started. It does not inherit autocast."""
    given, outer = elements(call.get(None, "args") or ListValue([])), state.autocast
    is_open = not given.exact or "kwargs" in call.keywords
    state.set_autocast(None)
    state.call(call.get(None, "target") or Unknown(), Call(call.node, given.items, {}, is_open))
    state.set_autocast(outer)
    return Unknown()


def first_argument(state: State, call: Call) -> Value:
    return call.get(0, "module", "model") or Unknown()


def _last_argument(state: State, call: Call) -> Value:
    """Returns the call's last argument. In an audit, the name of a dtype stands for it."""
    kept = (Const, DType) if state.audit else (Const,)
    return call.args[-1] if call.args and type(call.args[-1]) in kept else NUMBER


FUNCTIONS: dict[str, Callable[[State, Call], Value]] = {
    **dict.fromkeys(["builtins.list", "builtins.tuple", "builtins.iter", "builtins.sorted", "builtins.filter"], _list),
    **dict.fromkeys(["builtins.len", "builtins.max", "builtins.min", "builtins.round"], lambda *_: NUMBER),
    **dict.fromkeys(["builtins.dict", "collections.OrderedDict"], _dict),
    **dict.fromkeys(["types.SimpleNamespace", "argparse.Namespace"], _namespace),
    **dict.fromkeys(["os.getenv", "os.environ.get"], _environment),
    **dict.fromkeys(["builtins.open", "builtins.bool", "tqdm.tqdm", "tqdm.auto.tqdm", "copy.copy"], first_argument),
    **dict.fromkeys(["pathlib.Path", "os.path.join", "builtins.str", "torch.device"], _last_argument),
    "builtins.reversed": lambda state, call: ListValue(elements(first_argument(state, call)).items[::-1], False),
    "builtins.next": lambda state, call: join_all(elements(first_argument(state, call)).items),
    "os.environ.setdefault": _set_environment_default,
    "os.environ.pop": _pop_environment,
    "os.environ.update": _update_environment,
    **dict.fromkeys(["builtins.vars", "dataclasses.asdict"], _as_dict),
    "dataclasses.replace": _replace,
    "builtins.zip": _zip,
    "builtins.map": lambda state, call: _map(state, call) if call.args else Unknown(),
    "builtins.enumerate": _enumerate,
    "builtins.range": _range,
    "builtins.getattr": _getattr,
    "builtins.setattr": _setattr,
    "builtins.hasattr": _hasattr,
    "builtins.isinstance": _isinstance,
    "builtins.super": _super,
    "builtins.sum": _sum,
    "builtins.print": lambda *_: NONE,
    "builtins.float": _number(float),
    "builtins.int": _number(int),
    "math.sqrt": _number(math.sqrt),
    "math.log": _number(math.log),
    "itertools.chain": lambda _, call: ListValue(
        [item for arg in call.args for item in elements(arg).items][:MAX_ITEMS], False
    ),
    "functools.reduce": _reduce,
    "functools.partial": lambda state, call: Partial(first_argument(state, call), [*call.args[1:]], call.keywords),
    **dict.fromkeys(["dataclasses.field", "pydantic.Field", "attrs.field", "attr.field", "attr.ib"], _field),
    **dict.fromkeys(["threading.Thread", "multiprocessing.Process", "torch.multiprocessing.Process"], _start),
    "typing.cast": lambda _, call: call.get(1) or Unknown(),
}
