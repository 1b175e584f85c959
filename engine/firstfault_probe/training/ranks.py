"""Checks that data-parallel ranks keep the same weights. Ranks compare samples through the board, and never wait."""

from __future__ import annotations

import ast
import os
import zlib
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from firstfault_probe.crash.construction import built_sites
from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.identity import ById
from firstfault_probe.training import search, source
from firstfault_probe.training.atlas import built_line
from firstfault_probe.training.history import History
from firstfault_probe.training.loop import Loop, Observer
from firstfault_probe.training.optimizers import is_torchs
from firstfault_probe.training.parameters.evidence import Step
from firstfault_probe.training.readings import spread

TOPIC = "weights"
COMPARED_STEPS = (1, 3, 6)  # of each optimizer, and then 16, 32, 64 and so on, so that the board stays small
MAX_TENSORS = 12
MAX_VALUES = 8
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "recv", "broadcast")
_SETTING_WORDS = {"load", "init", "reset", "apply"}
_WEIGHT_WORDS = {"parameters", "params", "state_dict", "grad", "weight", "backward"}


class Ranks(Observer):
    def __init__(self, loop: Loop, history: History) -> None:
        super().__init__(loop)
        self._history = history
        self._calls: ById[Site | None] = ById()  # the line that last called each model with gradients
        self._numbers: ById[int] = ById()
        self._count = 0
        self._first_key: list[Any] = []
        self._is_done = False

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _is_distributed() and model.training:
            self._calls[model] = next(reversed(running_sites()), None)

    def judge(self, step: Step) -> None:
        count = step.making.steps
        is_due = count in COMPARED_STEPS or (count >= 16 and count & (count - 1) == 0)
        if self._is_done or not is_due or not _is_distributed():
            return
        if step.optimizer not in self._numbers:
            self._count += 1
            self._numbers[step.optimizer] = self._count
        plain = [each for each in step.held if type(each) is nn.Parameter and ("before", id(each)) in step.values]
        weights: list[Tensor] = spread(plain, MAX_TENSORS)
        if not weights:
            return
        # Launches of one script share the board.
        launch = [os.environ.get(name) for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")]
        shapes = zlib.crc32(str([tuple(each.shape) for each in step.held]).encode())
        key = [*launch, os.getppid(), self._numbers.get(step.optimizer), count, shapes]
        own = {kind: [_values(step, kind, each) for each in weights] for kind in ("before", "after", "peak")}
        self._first_key = key if count == 1 else self._first_key
        self.loop.board.post(TOPIC, key=key, **own)
        for note in self.loop.board.read(TOPIC):
            if note["key"] == key and note["rank"] != dist.get_rank() and not self._is_done:
                self._compare(step, weights, own, note)
                if any(map(_differ, own["after"], note["after"])):
                    break  # The next rank would be explained in the same way.

    def _compare(self, step: Step, weights: list[Tensor], own: dict[str, Any], other: dict[str, Any]) -> None:
        apart = [each for each, ours, theirs in zip(weights, own["after"], other["after"]) if _differ(ours, theirs)]
        owners = step.atlas.owners(apart)
        if not owners or not step.is_direct or not step.has_gradient:
            return
        ranks = "Ranks {} and {}".format(*sorted([dist.get_rank(), other["rank"]]))
        wrapper = next((each for each in step.atlas.lineage(owners[0]) if _is_ddp(each)), None)
        is_first = step.making.steps == 1
        began_apart = is_first and any(map(_differ, own["before"], other["before"]))
        if wrapper is not None:
            self._explain_wrapped(step, wrapper, owners, ranks)
        elif began_apart and own["peak"] == other["peak"] and all(own["peak"]):
            summary = f"{ranks} apply the same averaged gradients, but started from different weights."
            built = built_sites(step.atlas.root(owners[0]))
            origin = _seeding_by_rank(built) or _last_in_loop_scope(built)
            self._tell("ranks-start-apart", summary, step, origin, is_certain=True)
        elif (
            is_first
            and _is_plain(step)
            and not _exchanges_weights()
            and (not began_apart or search.is_said("DistributedSampler("))
        ):
            summary = f"{ranks} have different weights after a step: nothing averages their gradients."
            built = built_sites(step.atlas.root(owners[0]))
            dropped = source.running_line_with("DistributedDataParallel(", "DDP(")
            self._tell("ranks-never-sync", summary, step, dropped or _last_in_loop_scope(built))

    def _explain_wrapped(self, step: Step, wrapper: Any, owners: list[nn.Module], ranks: str) -> None:
        is_whole = dist.get_world_size(wrapper.process_group) == dist.get_world_size()
        if not is_whole or wrapper.parameters_to_ignore or not is_torchs(step.optimizer) or _averages_weights():
            self._is_done = True  # The ranks are meant to differ.
            return
        inner = (self._calls.get(each) for owner in owners for each in reversed(step.atlas.lineage(owner)))
        site = next(filter(None, inner), None)
        if id(wrapper) not in step.calls and site is not None:
            summary = f"{ranks} have different weights: the forward pass bypasses DDP, so gradients are never averaged."
            self._tell("ddp-bypassed", summary, step, site, is_certain=True, wrapped=built_line(wrapper))
        elif step.making.steps > 1 and not vars(wrapper).get("_comm_hooks"):
            summary = f"{ranks} have different weights in {step.atlas.names(owners)}, although DDP wraps the model."
            self._tell("ranks-drift-apart", summary, step, self._cause_of_drift(step, wrapper, owners[0]))

    def _cause_of_drift(self, step: Step, wrapper: Any, layer: nn.Module) -> Site | None:
        if not wrapper.require_forward_param_sync and not self.loop.is_compiled:  # as its last forward pass left it
            return source.running_line_with("no_sync(")
        if not set(map(id, layer.parameters())) <= set(map(id, wrapper._module_parameters)):
            attached = (self._history.attachments.get(each) for each in step.atlas.lineage(layer))
            return next((each.site for each in attached if each), None)
        for code, line in built_sites(wrapper)[-1:] if self._began_apart() else ():
            for statement in source.statements_of(code):
                if statement.node.lineno > line and source.words_in(statement.text) & _SETTING_WORDS:
                    return statement.site
        return None

    def _began_apart(self) -> bool:
        first = [note for note in self.loop.board.read(TOPIC) if note["key"] == self._first_key]
        return any(any(map(_differ, note["before"], first[0]["before"])) for note in first)

    def _tell(self, check: str, summary: str, step: Step, origin: Site | None, **facts: Any) -> None:
        self._is_done = True
        if not self.loop.board.read(check):
            self.loop.board.post(check)
            self.findings.tell(check, summary, origin=origin, at=step.site, step=step.making.steps, **facts)


def _is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def _is_ddp(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel)


def _values(step: Step, kind: str, parameter: Tensor) -> list[float]:
    return spread(step.values.get((kind, id(parameter)), []), MAX_VALUES)


def _differ(ours: list[float], theirs: list[float]) -> bool:
    return any(abs(one - other) > 1e-6 * abs(one) + 1e-9 for one, other in zip(ours, theirs))


def _is_plain(step: Step) -> bool:
    """Whether the loop is the user's own, with no library that shards the model or moves its gradients."""
    kinds = {type(module).__module__.partition(".")[0] for module, _ in step.calls.values()}
    is_parallel = kinds & {"megatron", "deepspeed", "fairscale", "colossalai"} or any(
        type(module).__module__.startswith("torch.distributed") or module._forward_pre_hooks
        for module in step.atlas.modules
    )
    is_own = source.if_it_says(step.backward_site, "backward") and source.if_it_says(step.site, "step")
    return bool(
        step.calls and is_own and is_torchs(step.optimizer) and not is_parallel and not search.is_said("ensemble")
    )


def _blocks_with_collectives() -> list[tuple[set[str], set[str]]]:
    """For each of the user's collectives, its name and the words of its statement, loop and small function."""
    found = []
    for path in search.files_matching("|".join(_COLLECTIVES)):
        for block in ast.walk(source.tree_of(path)):
            if isinstance(block, (*source.FUNCTIONS, ast.For, ast.Expr, ast.Assign)):
                names = {each.rpartition(".")[2] for each in source.names_in(block)} | {getattr(block, "name", "")}
                calls = {kind for kind in _COLLECTIVES if any(name.startswith((kind, f"i{kind}")) for name in names)}
                # The training loop itself mentions everything.
                if calls and not ("backward" in names and "step" in names):
                    found.append((calls, names))
    return found


def _exchanges_weights() -> bool:
    blocks = _blocks_with_collectives()
    moves_activations = any(calls & {"send", "recv", "all_to_all", "reduce_scatter"} for calls, _ in blocks)
    is_reduced = any(calls - {"broadcast"} and names & _WEIGHT_WORDS for calls, names in blocks)
    return moves_activations or is_reduced or _averages_weights()


def _averages_weights() -> bool:
    """Whether the ranks are meant to drift between averagings, as in local SGD."""
    if search.is_said("localsgd", "local_sgd", "averager", "average_parameters", "diloco"):
        return True
    blocks = _blocks_with_collectives()
    return any("all_reduce" in calls and names & _WEIGHT_WORDS and "grad" not in names for calls, names in blocks)


def _last_in_loop_scope(built: list[Site]) -> Site | None:
    """The line that built the model, in the innermost function that is still running."""
    running = {code for code, _ in running_sites()}
    return next((site for site in reversed(built) if site[0] in running), None)


def _seeding_by_rank(built: list[Site]) -> Site | None:
    """The last line that seeds the generator before the model is built, if it names the rank."""
    for code, line in reversed(built):
        before = [each for each in source.statements_of(code) if each.node.lineno < line]
        if seeds := [each for each in before if "seed(" in each.text and "Generator" not in each.text]:
            return seeds[-1].site if "rank" in seeds[-1].text.lower() else None
    return None
