"""Finds where the user's source seeds a generator, and the loops that a training step runs in."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from firstfault_probe.crash.frames import Site
from firstfault_probe.crash.objects import attribute
from firstfault_probe.training import search, source
from firstfault_probe.training.source import Statement

_SEEDS = re.compile(r"(^|_)seeds?($|_)|^(default_rng|RandomState|Random)$")
_MAKES_GENERATOR = search.calls("default_rng", "RandomState", "Random", "manual_seed")
_ORDERS = search.calls("randperm", "permutation", "shuffle")
_DRAWS = re.compile(r"^(rand|permut|shuffle|choice|sample|integers|normal|uniform|standard_normal|multinomial)")
_NEW_RUN = re.compile(r"^(Adam|SGD|RMSprop|Adagrad|LBFGS|Trainer|load_state_dict|reset_parameters)|(?i:optimizer$)")
_RESTORES = search.calls("fork_rng", "set_rng_state", "setstate", "set_state")


class LoopBody(NamedTuple):
    header: Statement
    before: list[Statement]  # what runs in each round before the site, also in the calls that are under way
    after: list[Statement]


class Reset(NamedTuple):
    """A line that sets the same seed in each round of a loop."""

    site: Site
    is_in_loop_itself: bool  # and not in a function that may stand for a fixed data set
    shuffles: bool


def loops_around(sites: list[Site]) -> list[LoopBody]:
    """Innermost first, through all the running calls."""
    loops: list[LoopBody] = []
    inner: list[Statement] = []
    for around in filter(None, map(source.enclosing, reversed(sites))):
        line = around[-1].node.lineno
        for header in (each for each in reversed(around) if isinstance(each.node, source.LOOPS)):
            body = header.body
            before = [each for each in body if each.node.lineno < line]
            loops.append(LoopBody(header, before + inner, [each for each in body if each.node.lineno > line]))
        inner = [each for each in around[-1].siblings if each.node.lineno < line] + inner
    return loops


def reset_in(sites: list[Site], *, or_after: bool = False) -> Reset | None:
    """The seeding that comes again in a loop around these lines, short of one whose every round is a new run."""
    for loop in loops_around(sites):
        own = loop.before + loop.after * or_after
        called = search.called_from(own)
        if any(_NEW_RUN.search(search.called_name(part)) for each in own + called for part in each.parts):
            return None
        if not any(_DRAWS.match(search.called_name(part)) for each in own + called for part in each.parts) | or_after:
            continue
        varying = {name for each in (loop.header, *loop.before, *loop.after) for name in each.bound}
        for statement in (each for each in own + called if seedings([each])):
            scope = statement.scope
            is_elsewhere = scope is not loop.header.scope
            # An argument may differ from call to call, and so may whatever is computed in a function.
            local = _locals_of(statement) if is_elsewhere else set()
            found = _constant_seeding(statement, varying | local)
            if found and not any(isinstance(each, ast.If) for each in _blocks_within(statement, loop)):
                if search.matching(statement.siblings, _RESTORES):
                    continue
                shuffles = bool(search.matching(statement.siblings, _ORDERS))
                return Reset(found, statement in own, shuffles)
    return None


def same_for_each_sample(dataset: object) -> Site | None:
    """The only seeding in the data set's `__getitem__`, if every call makes it with the same seed."""
    body = search.body_of(type(dataset), "__getitem__")
    found = [each for each in body if seedings([each])]
    if len(found) != 1 or found[0].blocks or search.matching(body, _RESTORES):
        return None
    [seeding] = found
    if not (isinstance(seeding.node, ast.Expr) or search.matching(found, _MAKES_GENERATOR)):
        return None  # It asks for a seed, and sets none.
    fields = (each for each in seeding.parts if isinstance(each, ast.Attribute))
    unset = {ast.unparse(each) for each in fields if attribute(dataset, each.attr) is None}
    return _constant_seeding(seeding, _locals_of(seeding) | unset)


def seedings(statements: list[Statement]) -> list[Site]:
    return search.matching(statements, _is_seeding)


def seeding_for_all_ranks(statements: list[Statement]) -> Site | None:
    """The one seeding among these that does not know the rank. A helper's own calls are one with the helper's."""
    outer = [each for each in statements if not _SEEDS.search(each.function)]
    return search.only(search.matching(outer, lambda node: _is_seeding(node) and "rank" not in ast.unparse(node)))


def _is_seeding(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call)
        and bool(_SEEDS.search(search.called_name(node)))
        # With no seed, or None, the system gives a fresh one.
        and any(ast.unparse(each) != "None" for each in (*node.args, *(one.value for one in node.keywords)))
    )


def _constant_seeding(statement: Statement, varying: set[str]) -> Site | None:
    def is_constant(node: ast.AST) -> bool:
        if not (isinstance(node, ast.Call) and _is_seeding(node)):
            return False
        parts = [part for each in (*node.args, *node.keywords) for part in ast.walk(each)]
        names = {ast.unparse(part) for part in parts if isinstance(part, (ast.Name, ast.Attribute))}
        is_counter = any(re.search(r"epoch|step|iter", name) for name in names)
        return not (names & varying or is_counter or any(isinstance(part, ast.Call) for part in parts))

    return next(iter(search.matching([statement], is_constant)), None)


def _locals_of(statement: Statement) -> set[str]:
    arguments = getattr(statement.scope, "args", None)
    if arguments is None:
        return set()
    names = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    required = set(names[: len(names) - len(arguments.defaults)]) - {"self", "args", "cfg", "config"}
    # One with a default is constant only if no call gives it.
    calls = [part for each in search.nearby_statements() for part in each.parts if isinstance(part, ast.Call)]
    calls = [call for call in calls if search.called_name(call) == statement.function]
    given = {name for call in calls for name in names[names[:1] == ["self"] :][: len(call.args)]}
    given |= {each.arg for call in calls for each in call.keywords if each.arg}
    bound = {name for each in statement.siblings for name in each.bound}
    return required | (given - {"args", "cfg", "config"}) | bound


def _blocks_within(statement: Statement, loop: LoopBody) -> tuple[ast.stmt, ...]:
    """The blocks around a statement that lie within the loop or within its own function."""
    blocks, header = statement.blocks, loop.header.node
    return blocks[blocks.index(header) + 1 :] if header in blocks else blocks
