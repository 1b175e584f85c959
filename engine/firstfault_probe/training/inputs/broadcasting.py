"""A loss compares each prediction with its own target, and not with every target of the batch."""

from __future__ import annotations

import ast
import functools
import math
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.training import search
from firstfault_probe.training.graph import Graph, Node, kind_of, operands, shape_of
from firstfault_probe.training.inputs.timeline import Timeline
from firstfault_probe.training.loop import Loop

CHECK = "loss-broadcast"
_LOSSES = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_LOSS_CALLS = search.calls("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_ROUNDING = 8  # units in the last place


def check_broadcasting(loop: Loop, timeline: Timeline, graph: Graph) -> None:
    """The mean over all pairs is least where every prediction is the same, so nobody can mean it as the whole loss.

    A pairwise loss that is meant weighs its pairs, takes their minimum, or also compares predictions with each other.
    """
    differences = graph.of_kind("Sub")
    if any(len(operands(node)) == 2 and all(_spread(node, each) for each in operands(node)) for node in differences):
        return
    for node in graph.of_kind(*_LOSSES) + differences:
        is_library = kind_of(node) != "Sub"
        if len(operands(node)) != 1 and not is_library:
            continue
        error = node if is_library else _magnitude(graph, node)
        if error is None or (weights := _weights_in_mean(graph, error)) is None:
            continue
        given = operands(node)[0]
        is_expanded = kind_of(given) == "Expand"
        if is_library:
            values = graph.saved(node, "target" if node.next_functions[0][0] is given else "self")
        else:
            values = graph.saved(error, "self")
        own = tuple(given._saved_self_sym_sizes) if is_expanded else shape_of(given)
        if values is None or own is None or (axes := _crossed_axes(whole := tuple(values.shape), own)) is None:
            continue
        size = whole[axes[0]]
        if any(shape.count(size) > 1 for shape in weights):  # one for each pair
            continue
        site = timeline.line_of(graph, node, _LOSS_CALLS if is_library or is_expanded else _is_error_term)
        summary = (
            f"Predictions of shape {list(own)} and their targets are broadcast to {list(whole)}, so the loss "
            "compares each prediction with every target."
        )
        facts: dict[str, Any] = {"is_certain": graph.is_whole_loss([node]), "shape": list(own), "size": size}
        tell = functools.partial(_tell_if_outer, loop, summary, origin=site, step=loop.step, **facts)
        loop.readings.ask([_is_outer(values, *axes)], tell)


def _tell_if_outer(loop: Loop, summary: str, is_outer: list[float], **facts: Any) -> None:
    if is_outer[0]:
        loop.findings.tell(CHECK, summary, **facts)


def _spread(node: Node, operand: Node) -> bool:
    return math.prod(shape_of(node) or ()) > math.prod(shape_of(operand) or ())


def _magnitude(graph: Graph, difference: Node) -> Node | None:
    """The square or the absolute value that is all that is taken of it."""
    users = set(graph.users[difference])
    user = users.pop() if len(users) == 1 else None
    is_square = kind_of(user) == "Mul" and operands(user) == [difference, difference]
    return user if is_square or kind_of(user) in ("Pow", "Abs") else None


def _weights_in_mean(graph: Graph, node: Node) -> list[torch.Size] | None:
    """The shapes of the constants by which the errors are scaled. None if more is done to them than to average them."""
    shapes = []
    while not _is_reduced(node):
        users = graph.users[node]
        if len(users) != 1:
            return None
        node = users[0]
        if (factor := _constant_factor(graph, node)) is not None:
            shapes.append(factor.shape)
        elif kind_of(node) not in ("Mean", "Sum", "View", "Squeeze", "ToCopy"):
            return None
        elif kind_of(node) == "View" and not all(map(_is_reduced, graph.users[node])):
            return None  # A weight's shape would no longer tell whether it is one for each pair.
    return shapes


def _is_reduced(node: Node) -> bool:
    is_total = kind_of(node) in ("Mean", "Sum") and not hasattr(node, "_saved_dim")
    return is_total or bool(getattr(node, "_saved_reduction", 0)) or shape_of(node) == ()


def _constant_factor(graph: Graph, node: Node) -> Tensor | None:
    if kind_of(node) not in ("Mul", "Div") or len(operands(node)) != 1 or not hasattr(node, "_raw_saved_other"):
        return None
    if node.next_functions[0][0] is not None:
        return graph.saved(node, "other")
    return graph.saved(node, "self") if kind_of(node) == "Mul" else None


def _crossed_axes(whole: tuple[int, ...], own: tuple[int, ...]) -> tuple[int, int] | None:
    """The one axis along which the predictions are repeated, and the one of the same size on which they lie."""
    padded = (1,) * (len(whole) - len(own)) + own
    repeated = [axis for axis, size in enumerate(whole) if size > 1 and padded[axis] == 1]
    if len(repeated) != 1:
        return None
    same = (axis for axis, size in enumerate(padded) if size == whole[repeated[0]])
    return next(((repeated[0], axis) for axis in sorted(same, key=lambda axis: abs(axis - repeated[0]))), None)


def _is_outer(values: Tensor, repeated: int, own: int) -> Tensor:
    """Whether the targets differ along the one axis, and by the same for every prediction on the other."""
    rounding = _ROUNDING * torch.finfo(values.dtype).eps * values.abs().amax()
    steps = values - values.narrow(repeated, 0, 1)
    return ((steps - steps.narrow(own, 0, 1)).abs().amax() <= rounding) & (steps.abs().amax() > rounding)


def _is_error_term(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        return not isinstance(node.left, ast.Constant) and not isinstance(node.right, ast.Constant)
    return search.called_name(node) in ("sub", "subtract")
