"""Tells which calls every rank has to make: the collectives, and the libraries' calls that hide one."""

import ast
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from firstfault_engine.analysis.module import Module, argument, last_name, span_of
from firstfault_engine.model.findings import Severity
from firstfault_rules.lint._training.makers import makers, making_calls, modules_on_runs
from firstfault_rules.lint._training.paths import Visit, scope_of

# Each collective, and the position of its `group`.
_COLLECTIVES = {
    "barrier": 0,
    "monitored_barrier": 0,
    "all_reduce": 2,
    "broadcast": 2,
    "all_gather": 2,
    "reduce": 3,
    "all_gather_object": 2,
    "all_gather_into_tensor": 2,
    "broadcast_object_list": 2,
    "gather": 3,
    "scatter": 3,
    "gather_object": 3,
    "scatter_object_list": 3,
    "reduce_scatter": 3,
    "reduce_scatter_tensor": 3,
    "all_to_all": 2,
    "all_to_all_single": 4,
}
_FSDP = "FullyShardedDataParallel"
_LIGHTNING = r"(?:pytorch_)?lightning(?:_fabric)?\.(?:.*\.)?"
# The class of an object that is passed in under its usual name, in a file that names the library.
_USUAL_NAMES = {
    "accelerator": [("accelerat", "accelerate.Accelerator")],
    "fabric": [("fabric", "lightning.Fabric")],
    "trainer": [("pytorch_lightning", "pytorch_lightning.Trainer"), ("lightning", "lightning.Trainer")],
    "strategy": [("lightning", "lightning.Strategy")],
    "pl_module": [("lightning", "lightning.LightningModule")],
}

SetUp = tuple[Module, ast.AST]  # what makes a call a collective


class Collective(NamedTuple):
    kind: str  # what the other ranks have to call
    words: str
    needs_sharding: bool = False
    switches: frozenset[str] = frozenset()  # the names in the conditions under which the model is sharded
    severity: Severity = "warning"


class _Hidden(NamedTuple):
    pattern: str  # for the dotted name of a function, or of a class with its method
    kind: str
    applies: Callable[[Visit], object] = lambda _: True
    sharded_by: Callable[[Visit], Iterator[SetUp]] | None = None
    severity: Severity = "warning"


def collective_of(visit: Visit) -> Collective | None:
    call, name = visit.call, last_name(visit.call)
    qualified = visit.frame.module.qualified(call.func) or ""
    package, _, last = qualified.rpartition(".")
    if re.fullmatch(r"torch\.distributed(?:\.distributed_c10d)?", package) and last in _COLLECTIVES:
        return Collective(last, last) if _is_default(visit, _COLLECTIVES[last], "group") else None
    if (last or name) not in _HIDING_NAMES:
        return None
    names = [qualified] if qualified else list(_method_names(visit))
    for hidden in _HIDDEN:
        if any(re.fullmatch(hidden.pattern, each) for each in names) and hidden.applies(visit):
            words = name if name == hidden.kind else f"{name}, which makes a collective ({hidden.kind})"
            if hidden.sharded_by is None:
                return Collective(hidden.kind, words, severity=hidden.severity)
            if set_up := next(hidden.sharded_by(visit), None):
                return Collective(hidden.kind, f"{words} on a sharded model", True, _switches(*set_up))
    return None


def _method_names(visit: Visit) -> Iterator[str]:
    if not isinstance(method := visit.call.func, ast.Attribute):
        return
    if followed := visit.frame.context.callee(visit.call):
        yield followed
    classes = makers(visit.frame, method.value)
    if not classes:
        usual = _USUAL_NAMES.get(last_name(method.value).lstrip("_"), [])
        classes = set([kind for word, kind in usual if word in visit.frame.module.text][:1])
    yield from (f"{kind}.{method.attr}" for kind in (*classes, "?"))


def _switches(module: Module, set_up: ast.AST) -> frozenset[str]:
    tests = (outer.test for outer in module.ancestors(set_up) if isinstance(outer, ast.If | ast.IfExp))
    nodes = (node for test in tests for node in ast.walk(test))
    return frozenset(last_name(node) for node in nodes if not isinstance(module.parent(node), ast.Attribute))


def _is_default(visit: Visit, position: int | None, *keywords: str) -> bool:
    """Whether the call surely leaves these arguments at None or False, or names the group of all ranks."""
    call = visit.call
    if any(isinstance(each, ast.Starred) for each in call.args) or any(not each.arg for each in call.keywords):
        return False
    given = filter(None, (argument(call, position, keyword) for keyword in keywords))
    return all(ast.unparse(visit.frame.meaning(each)[1]).endswith(("None", "False", "WORLD")) for each in given)


def _has_all_ranks(visit: Visit) -> bool:
    return _is_default(visit, None, "group", "process_group", "device_mesh", "no_dist", "use_collectives") and (
        argument(visit.call, None, "use_collectives") is None
    )


def _syncs_its_log(visit: Visit) -> bool:
    flag = argument(visit.call, None, "sync_dist")
    is_on = flag is not None and visit.frame.constant(flag) == (True,)
    return is_on and _is_default(visit, None, "rank_zero_only", "sync_dist_group")


def _syncs_its_metric(visit: Visit) -> bool:
    """A metric keeps its result, so only the first `compute` gathers."""
    module, text = visit.frame.module, ast.unparse(visit.call)
    same = [call for call in module.calls("compute") if ast.unparse(call) == text]
    is_first = next(call for call in same if scope_of(module, call) is visit.frame.scope) is visit.call
    return is_first and not re.search(r"sync_on_compute|_to_sync|process_group=|dist_sync_fn|available_fn", module.text)


def _made(*names: str) -> Callable[[Visit], Iterator[SetUp]]:
    def find(visit: Visit) -> Iterator[SetUp]:
        for name in names:
            for module in modules_on_runs(visit.frame.context, name):
                yield from ((module, call) for call in module.calls(name))

    return find


def _fsdp_settings(module: Module) -> Iterator[SetUp]:
    """A file that reads these is written to be launched with FSDP."""
    return ((module, node) for node in module.nodes(ast.Attribute) if node.attr in ("fsdp_plugin", "is_fsdp_enabled"))


def _gathering_plugins(visit: Visit) -> Iterator[SetUp]:
    """DeepSpeed shards the weights only at stage 3."""
    for module, call in _made(f"{_FSDP}Plugin", "DeepSpeedPlugin")(visit):
        if re.search(rf"{_FSDP}|zero_stage=3", ast.unparse(call)):
            yield module, call
    yield from _fsdp_settings(visit.frame.module)


def _trainer_settings(visit: Visit) -> Iterator[SetUp]:
    module = visit.frame.module
    for keyword in module.nodes(ast.keyword):
        if keyword.arg == "fsdp" and isinstance(keyword.value, ast.Constant) and keyword.value.value:
            yield module, keyword
    yield from _fsdp_settings(module)


def _fsdp_wraps(visit: Visit) -> Iterator[SetUp]:
    """Yields what shows that the receiver is wrapped by the time of the call."""
    frame, call = visit.frame, visit.call
    model = call.func.value if isinstance(call.func, ast.Attribute) else call.func
    if re.search("NO_SHARD|LOCAL_STATE_DICT", frame.module.text) or last_name(model) in ("module", "_orig_mod"):
        return
    wraps = [(there.module, made) for there, made in making_calls(frame, model)]
    for setting in frame.module.calls("state_dict_type", "set_state_dict_type"):
        if scope_of(frame.module, setting) is frame.scope and ast.unparse(model) in map(ast.unparse, setting.args[:1]):
            yield frame.module, setting
    # A model that is handed around is also seen before its wrapping, where weights are loaded and not saved.
    is_saved = any(scope_of(frame.module, save) is frame.scope for save in frame.module.calls("save", "save_file"))
    place = frame.context.wrapped_at(model) if is_saved else None
    if place and (module := frame.context.module_at(place.path)):
        wraps += [(module, made) for made in module.calls(_FSDP) if span_of(made) == place.span]
    for module, wrap in wraps:
        uses = (
            use
            for use in (*visit.way.calls, call)
            if module.parent(use) and scope_of(module, use) is scope_of(module, wrap)
        )
        is_early = any(span_of(use) < span_of(wrap) for use in uses)
        if wrap in module.calls(_FSDP) and not is_early and argument(wrap, 1, "process_group") is None:
            yield module, wrap


def _asks_for_full_state(visit: Visit) -> bool:
    options = argument(visit.call, None, "options")
    return options is not None and "full_state_dict=True" in ast.unparse(visit.frame.meaning(options)[1])


_ACCELERATE = r"accelerate\.(?:.*\.)?"
_CHECKPOINT = r"torch\.distributed\.checkpoint\.(?:.*\.)?"
_GET_STATE = rf"{_CHECKPOINT}(?:get_state_dict|get_model_state_dict|get_optimizer_state_dict)"
_TRAINER = r"(?:transformers|trl)\.(?:.*\.)?\w*Trainer\."
_HIDDEN = (
    _Hidden(r"torch\.nn\.parallel\.(?:distributed\.)?DistributedDataParallel", "broadcast", _has_all_ranks),
    _Hidden(rf"{_CHECKPOINT}(?:save|async_save|load|save_state_dict|load_state_dict)", "gather", _has_all_ranks),
    _Hidden(_GET_STATE, "all_gather", sharded_by=_made(_FSDP)),
    _Hidden(_GET_STATE, "all_gather", _asks_for_full_state, _made("fully_shard")),
    _Hidden(_GET_STATE, "all_gather", _asks_for_full_state, severity="hint"),
    _Hidden(
        rf"torch\..*{_FSDP}\.(?:summon_full_params|optim_state_dict|full_optim_state_dict)",
        "all_gather",
        _has_all_ranks,
    ),
    _Hidden(r"torch\..*ZeroRedundancyOptimizer\.consolidate_state_dict", "broadcast"),
    _Hidden(r"\?\.(?:state_dict|summon_full_params)", "all_gather", sharded_by=_fsdp_wraps),
    _Hidden(r"\?\.full_tensor", "all_gather", sharded_by=_made("fully_shard")),
    _Hidden(rf"{_ACCELERATE}(?:wait_for_everyone|main_process_first)", "barrier"),
    _Hidden(rf"{_ACCELERATE}(?:gather|gather_for_metrics|pad_across_processes)", "all_gather"),
    _Hidden(rf"{_ACCELERATE}gather_object", "all_gather_object"),
    _Hidden(rf"{_ACCELERATE}(?:reduce|check_trigger)", "all_reduce"),
    _Hidden(rf"{_ACCELERATE}broadcast", "broadcast"),
    _Hidden(rf"{_ACCELERATE}broadcast_object_list", "broadcast_object_list"),
    _Hidden(rf"{_ACCELERATE}save_state", "barrier", sharded_by=_made(f"{_FSDP}Plugin", "DeepSpeedPlugin")),
    _Hidden(rf"{_ACCELERATE}(?:get_state_dict|save_model)", "all_gather", sharded_by=_gathering_plugins),
    _Hidden(rf"{_TRAINER}(?:train|evaluate|predict)", "all_gather"),
    _Hidden(rf"{_TRAINER}save_model", "all_gather", sharded_by=_trainer_settings),
    _Hidden(r"deepspeed\.(?:initialize|(?:.*\.)?DeepSpeedEngine)\.save_checkpoint", "barrier"),
    # Much code under the older package name is pinned to a release whose save has no barrier.
    _Hidden(r"pytorch_lightning\.(?:.*\.)?Trainer\.save_checkpoint", "barrier", severity="hint"),
    _Hidden(rf"{_LIGHTNING}(?:Trainer\.save_checkpoint|Fabric\.(?:save|load)|(?:Fabric|Strategy)\.barrier)", "barrier"),
    _Hidden(rf"{_LIGHTNING}(?:LightningModule|Fabric|Strategy)\.all_gather", "all_gather", _has_all_ranks),
    _Hidden(rf"{_LIGHTNING}(?:Fabric\.all_reduce|Strategy\.reduce)", "all_reduce", _has_all_ranks),
    _Hidden(rf"{_LIGHTNING}(?:Fabric|Strategy)\.broadcast", "broadcast_object_list"),
    _Hidden(rf"{_LIGHTNING}LightningModule\.(?:log|log_dict)", "all_reduce", _syncs_its_log),
    _Hidden(r"torchmetrics\..*\.compute", "all_gather", _syncs_its_metric),
)
# Every word of the patterns, to pass over other calls without following any code.
_HIDING_NAMES = {word for hidden in _HIDDEN for word in re.findall(r"\w+", hidden.pattern)}
