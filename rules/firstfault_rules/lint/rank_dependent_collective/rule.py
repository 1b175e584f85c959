"""rank-dependent-collective: a collective that only some ranks reach."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.module import FunctionNode, last_name
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_rules.lint._training.formulas import (
    FirstRank,
    Flag,
    Formula,
    answered,
    can_hold,
    depends_on_rank,
    flags_of,
    negation,
    on_rank,
)
from firstfault_rules.lint._training.frames import Frame, ScopeNode
from firstfault_rules.lint._training.paths import Helper, Visit, Way, is_plain, scope_of, visits
from firstfault_rules.lint._training.ranks import SUGGESTS_RANK
from firstfault_rules.lint.rank_dependent_collective.collectives import Collective, collective_of

MAX_CALLERS = 8
_SHARDING = re.compile(r"(?i)fsdp|shard|deepspeed|zero_?(?:stage|3)|dtensor")
_DENIAL = re.compile(r"(?i)(?<![a-z])(?:no|non|disabled?)(?![a-z])| is None$")


class Site(NamedTuple):
    """A collective that one side of the ranks can reach without the other."""

    visit: Visit
    collective: Collective
    is_first: bool  # the side that reaches it
    is_certain: bool


def check(context: Context) -> None:
    walks = {scope: _visits(Frame(context, scope, is_job=True)) for scope in _scopes_that_test_ranks(context)}
    # The other ranks may meet it under another `if`, as when rank 0 downloads first and the others wait.
    lone = {scope: _unanswered(list(_sites(found))) for scope, found in walks.items()}
    everywhere = [site for sites in lone.values() for site in sites]
    for scope, sites in lone.items():
        for site in sites:
            is_met = _is_answered(site, everywhere) or _may_hide_one(site, walks[scope])
            if site.is_certain and not is_met and _survives_callers(site, scope) and not _is_met_in_helper(site, scope):
                _report(context, site)


def _scopes_that_test_ranks(context: Context) -> list[ScopeNode]:
    module = context.module
    tests = [node.test for node in module.nodes(ast.If)] + [node.test for node in module.nodes(ast.IfExp)]
    tests += [*module.nodes(ast.Compare), *module.nodes(ast.BoolOp)]
    scopes = [scope_of(module, test) for test in tests if SUGGESTS_RANK.search(module.source(test))]
    for function in module.nodes(ast.FunctionDef):
        if any(SUGGESTS_RANK.search(last_name(decorator)) for decorator in function.decorator_list):
            scopes.append(function)
    return list(dict.fromkeys(scopes))


def _visits(frame: Frame) -> list[Visit]:
    def find_helper(caller: Frame, call: ast.Call, way: Way) -> Helper | None:
        given = (*call.args, *(keyword.value for keyword in call.keywords))
        tests = (each for each in given if isinstance(caller.meaning(each)[1], ast.Compare))
        is_wanted = depends_on_rank(way.condition) or any(depends_on_rank(caller.condition(test)) for test in tests)
        return caller.context.definition(call) if is_wanted else None

    return visits(frame, find_helper)


def _sites(found: list[Visit]) -> Iterator[Site]:
    for visit in found:
        if depends_on_rank(visit.way.condition) and not visit.is_entered and (collective := collective_of(visit)):
            condition = _in_set_up(visit.way.condition, collective)
            for is_first in (True, False):
                own, other = on_rank(condition, is_first), on_rank(condition, not is_first)
                if can_hold(own, negation(other)):
                    yield Site(visit, collective, is_first, _is_certain(visit.way, collective, own, other))


def _in_set_up(condition: Formula, collective: Collective) -> Formula:
    """Returns the condition on a run in which the call is a collective."""

    def answer(leaf: Flag | FirstRank, _: bool) -> Formula:
        is_about_it = isinstance(leaf, Flag) and _SHARDING.search(leaf.text) and not _DENIAL.search(leaf.text)
        return True if is_about_it else leaf

    return answered(condition, answer) if collective.needs_sharding else condition


def _is_certain(way: Way, collective: Collective, own: Formula, other: Formula) -> bool:
    """Whether the ranks part whatever the relations between flags that the code does not show."""
    shown = flags_of(way.outermost)

    def at_worst(leaf: Flag | FirstRank, helps: bool) -> Formula:
        text = getattr(leaf, "text", "")
        chooses_set_up = collective.needs_sharding and (
            _SHARDING.search(text) or not collective.switches.isdisjoint(re.findall(r"\w+", text))
        )
        return leaf if leaf in shown and not chooses_set_up else not helps

    if not can_hold(answered(own, at_worst), answered(negation(other), at_worst)):
        return False
    # If both sides can reach it, the flags that decide may never be set apart.
    return not can_hold(own, other) or len(flags_of(own, other)) == 1


def _unanswered(sites: list[Site]) -> list[Site]:
    return [site for site in sites if not _is_answered(site, sites)]


def _is_answered(site: Site, others: list[Site]) -> bool:
    return any(other.is_first != site.is_first and other.collective.kind == site.collective.kind for other in others)


def _may_hide_one(site: Site, found: list[Visit]) -> bool:
    """Whether the other ranks run code out of view instead, which may hold the same collective."""
    for visit in found:
        if visit.is_entered or set(visit.way.splits).isdisjoint(site.visit.way.splits):
            continue
        condition = visit.way.condition
        if can_hold(on_rank(condition, not site.is_first), negation(on_rank(condition, site.is_first))):
            is_known = is_plain(visit.frame.module, visit.call) or collective_of(visit)
            if not is_known and not (visit.frame.context.callee(visit.call) or "").startswith("torch."):
                return True
    return False


def _is_met_in_helper(site: Site, scope: ScopeNode) -> bool:
    """Whether a helper that all ranks call makes the same collective on the other ranks alone."""
    root = Frame(_root(site).context, scope, is_job=True)
    sites = list(_sites(visits(root, lambda caller, call, _: caller.context.definition(call))))
    calls = {other.visit.outermost_call for other in sites}
    by_call = ([other for other in sites if other.visit.outermost_call is call] for call in calls)
    return any(_is_answered(site, _unanswered(group)) for group in by_call)


def _survives_callers(site: Site, scope: ScopeNode) -> bool:
    """Whether the ranks still part with the arguments of some caller, or of one out of view."""
    context = _root(site).context
    if not isinstance(scope, FunctionNode) or not 0 < len(places := context.callers(scope)) <= MAX_CALLERS:
        return True
    mentions = sum(name.id == scope.name for name in context.module.nodes(ast.Name))
    if mentions > len(context.module.calls(scope.name)):  # it is handed to something that calls it
        return True
    for place in places:
        there = context.at(place.path)
        call = there.module.expression_at(place.span) if there else None
        if there is None or not isinstance(call, ast.Call) or last_name(call) != scope.name:
            return True
        caller = Frame(there, scope_of(there.module, call), is_job=True)
        if any(each.visit.place == site.visit.place for each in _sites(_visits(Frame(context, scope, caller, call)))):
            return True
    return False


def _root(site: Site) -> Frame:
    frame = site.visit.frame
    while frame.caller:
        frame = frame.caller
    return frame


def _report(context: Context, site: Site) -> None:
    visit, collective = site.visit, site.collective
    if visit.way.calls and not depends_on_rank(visit.way.outermost) and _is_reported_inside(site):
        return
    related = [context.related(split, "the ranks part here") for split in visit.way.splits[:1]]
    if visit.way.calls:
        related.append(context.related(visit.place, f"{last_name(visit.call)} is called here"))
    message = f"Only some ranks reach this {collective.words}. They can wait for the others until the job times out."
    context.report(visit.outermost_call, message, related=related, severity=collective.severity)


def _is_reported_inside(site: Site) -> bool:
    """Whether the helper shows the fault by itself, without the test of the rank that it is handed."""
    frame = site.visit.frame
    return any(
        own.visit.call is site.visit.call for own in _sites(_visits(Frame(frame.context, frame.scope, is_job=True)))
    )


RULE = Rule(
    name="rank-dependent-collective",
    summary="A collective is reached by only some ranks.",
    explanation="""\
Flags a collective that some ranks reach and the others cannot: under a test of the rank, after an early return on \
some ranks or in a `rank_zero_only` function, directly or in a helper. Constant arguments are respected, and so is a \
flag that is tested twice.

Besides those of `torch.distributed`, it knows the calls that hide one:

| Library | Calls |
|---|---|
| torch | making a `DistributedDataParallel`; distributed checkpoint's `save` and `load`; `consolidate_state_dict` |
| FSDP | `state_dict`, `summon_full_params`, `optim_state_dict`, a full `get_model_state_dict`, `full_tensor` |
| accelerate | `wait_for_everyone`, `gather`, `reduce`; with a plugin that shards, `save_state` and `get_state_dict` |
| transformers | a Trainer's `train`, `evaluate` and `predict`; with `fsdp=`, its `save_model` |
| Lightning | `save_checkpoint`, `all_gather`, `log(sync_dist=True)`, Fabric's `save` and `load` |
| DeepSpeed | `save_checkpoint` |
| torchmetrics | `compute` |

Every rank must make the same collectives in the same order. The ranks that enter one wait until the timeout, or \
are paired with the others' next collective and exchange the wrong data.

Not flagged: a collective with its own `group`; one that the other ranks make in another branch, as when rank 0 \
downloads first; one in a helper under a condition that the caller does not show; `send` and `recv`; a save \
of accelerate or a Trainer whose sharding is chosen only at launch.

Move the collective out of the branch, and keep only the logging or saving in it.""",
    bad="""\
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
loss = torch.ones(1)
if dist.get_rank() == 0:
    dist.all_reduce(loss)  # the others never come
    print(loss.item())
dist.destroy_process_group()
""",
    good="""\
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(seconds=20))
loss = torch.ones(1)
dist.all_reduce(loss)
if dist.get_rank() == 0:
    print(loss.item())
dist.destroy_process_group()
""",
    check=check,
    needles=("rank", "RANK", "main_process", "master", "is_main", "global_zero", "process_zero", "process_index"),
)
