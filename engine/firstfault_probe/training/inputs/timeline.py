"""Finds the user's line that made a node of the autograd graph, with no hook on the operations themselves.

Nodes are numbered as they are made. The number at each module's call and return tells between which two of the user's
lines a node was made, and the source between them is searched for its operation.
"""

from __future__ import annotations

import ast
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from firstfault_probe.crash.construction import built_sites
from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.training import search, source
from firstfault_probe.training.graph import Graph, Node, kind_of

MAX_MARKS = 20_000


class Mark(NamedTuple):
    number: int  # of the next node
    sites: list[Site]
    module: weakref.ref[nn.Module] | None  # the innermost that runs from here on


class Timeline:
    def __init__(self) -> None:
        self._marks: list[Mark] = []

    def mark(self, module: nn.Module | None) -> None:
        if len(self._marks) >= MAX_MARKS:
            del self._marks[: MAX_MARKS // 2]
        reference = None if module is None else weakref.ref(module)
        self._marks.append(Mark(torch._C._autograd._get_sequence_nr(), running_sites(), reference))

    def clear(self) -> None:
        self._marks.clear()

    def layer_of(self, node: Node) -> nn.Module | None:
        """The module without children, from a library, that made the node."""
        module = self._running(node)
        is_layer = module is not None and not module._modules and not search.body_of(type(module), "forward")
        return module if is_layer else None

    def line_of(self, graph: Graph, node: Node, test: search.Test) -> Site | None:
        """The line that called the node's layer, or else the one whose operation passes the test."""
        before, after = self._around(node)
        if self.layer_of(node) is not None:
            return next(reversed(before.sites), None)
        twins = [each._sequence_nr() for each in graph.of_kind(kind_of(node))]
        twins = sorted(number for number in twins if before.number <= number < after.number)
        for statements in self._stretches(node):
            found = search.matching(statements, test) or search.matching(search.called_from(statements), test)
            if found:
                return found[twins.index(node._sequence_nr())] if len(found) == len(twins) else search.only(found)
        return None

    def origin_of(self, graph: Graph, node: Node, test: search.Test) -> Site | None:
        """The line that built the node's layer, or else the one whose operation passes the test."""
        layer = self.layer_of(node)
        return self.line_of(graph, node, test) if layer is None else built_site(layer)

    def _running(self, node: Node) -> nn.Module | None:
        reference = self._around(node)[0].module
        return None if reference is None else reference()

    def _around(self, node: Node) -> tuple[Mark, Mark]:
        number = node._sequence_nr()
        marks = [Mark(0, [], None), *self._marks, Mark(2**64, running_sites(), None)]
        later = next(at for at, mark in enumerate(marks) if mark.number > number)
        return marks[later - 1], marks[later]

    def _stretches(self, node: Node) -> list[list[source.Statement]]:
        """The statements that may have run between the two marks: first those of the calls that began or ended."""
        before, after = (mark.sites for mark in self._around(node))
        shared = next((at for at, (a, b) in enumerate(zip(before, after)) if a != b), min(len(before), len(after)))
        before, after = before[shared:], after[shared:]
        if not before and not after:
            module = self._running(node)
            is_whole_call = module is not None and not any(module.children())
            if is_whole_call:
                return [search.body_of(type(module), "forward")]
            return [_between(site, site[1], site[1]) for site in self._around(node)[0].sites[-1:]]
        statements = []
        if before and after and before[0][0] is after[0][0] and before[0][1] <= after[0][1]:
            statements, before, after = _between(before[0], before[0][1], after[0][1]), before[1:], after[1:]
        ended = [each for site in reversed(before) for each in _between(site, site[1], 2**31)]
        begun = [each for site in after for each in _between(site, 0, site[1])]
        callers = [_between(site, site[1], site[1]) for site in self._around(node)[0].sites[:shared][-1:]]
        return [ended + statements + begun, *callers]


def built_site(module: Any) -> Site | None:
    """The user's line that built a layer. A layer that was made within `nn.Sequential(...)` has its own line."""
    sites = built_sites(module)
    is_its_call = search.calls(type(module).__name__)
    # A layer without parameters is first seen when it is registered: in a list, or in a function that it was passed to.
    for site in reversed(sites) if not module._parameters else ():
        if statement := source.statement_at(site):
            # Of equal activations in a row of layers, the last makes the output.
            if lines := [part.lineno for part in statement.parts if isinstance(part, ast.Call) and is_its_call(part)]:
                return site[0], max(lines)
            earlier = [each for each in statement.siblings if each.node.lineno < site[1]]
            if found := search.only(search.matching(earlier, is_its_call)):
                return found
    return next(reversed(sites), None)


def _between(site: Site, first: int, last: int) -> list[source.Statement]:
    return [each for each in source.statements_beside(site) if each.node.lineno <= last and _last_line(each) >= first]


def _last_line(statement: source.Statement) -> int:
    return max([statement.node.lineno, *(getattr(part, "end_lineno", 0) for part in statement.parts)])
