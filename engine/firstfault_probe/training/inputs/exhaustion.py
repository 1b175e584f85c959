"""A loop over the batches has some in each epoch, which it has not where it reads an iterator that was made once."""

from __future__ import annotations

import ast
import sys
from types import FrameType, GeneratorType
from typing import Any

from torch import Tensor
from torch.utils.data.dataloader import _BaseDataLoaderIter

from firstfault_probe.crash.frames import Call, calls_of, running_sites
from firstfault_probe.crash.objects import is_a
from firstfault_probe.crash.statements import named_values
from firstfault_probe.training import search
from firstfault_probe.training.inputs import seeds
from firstfault_probe.training.loop import Observer
from firstfault_probe.training.source import Statement

_ONE_SHOT: tuple[type, ...] = (
    GeneratorType,
    zip,
    map,
    filter,
    enumerate,
    type(iter([])),
    type(iter(())),
    _BaseDataLoaderIter,
)


class Exhaustion(Observer):
    def before_backward(self, roots: list[Tensor]) -> None:
        if self.loop.passes:
            return
        loops = seeds.loops_around(running_sites())
        if len(loops) < 2:
            return
        batches, epochs = loops[:2]
        if any(isinstance(each.node, (ast.Break, ast.Return, ast.Raise)) for each in batches.before + batches.after):
            return  # It may be read in chunks.
        name = _iterated(batches.header)
        iterator = _values_at(batches.header).get(name)
        if not is_a(iterator, _ONE_SHOT) or _rounds(epochs.header) < 2:
            return
        # The loop of epochs must hold that very iterator, under a name that it does not assign to.
        body = epochs.header.body
        held = {key for each in body for key, value in _values_at(each).items() if value is iterator}
        if held and not any(held & set(each.bound) for each in (epochs.header, *body)):
            makers = [each.site for each in epochs.header.siblings if held & set(each.bound)]
            self.findings.tell(
                "loader-exhausted",
                f"The batches come from one `{type(iterator).__name__}`, which the first epoch uses up.",
                origin=search.only(makers),
                at=batches.header.site,
                step=self.loop.step,
            )


def _iterated(header: Statement) -> str:
    """What a `for` reads to its end, as text."""
    node = getattr(header.node, "iter", None)
    while isinstance(node, ast.Call) and search.called_name(node) in ("enumerate", "tqdm") and node.args:
        node = node.args[0]
    return ast.unparse(node) if node else ""


def _rounds(header: Statement) -> int:
    """How often a `for` over a `range` goes round, or 0 where that is not plain."""
    node = getattr(header.node, "iter", None)
    if not (isinstance(node, ast.Call) and search.called_name(node) == "range"):
        return 0
    values = _values_at(header)

    def number(part: ast.expr) -> Any:
        if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Add):
            terms = [number(part.left), number(part.right)]
            return sum(terms) if all(type(each) is int for each in terms) else None
        return part.value if isinstance(part, ast.Constant) else values.get(ast.unparse(part))

    bounds = list(map(number, node.args))
    return len(range(*bounds)) if all(type(each) is int for each in bounds) else 0


def _values_at(statement: Statement) -> dict[str, Any]:
    call = _running_call(statement)
    return named_values(call._replace(line=statement.node.lineno)) if call else {}


def _running_call(statement: Statement) -> Call | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != (statement.path, statement.function):
        frame = frame.f_back
    return calls_of([(frame, 0)])[0] if frame else None
