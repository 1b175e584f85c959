"""Reads the autograd graph of a loss, before the backward pass frees it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from firstfault_probe.training.readings import plain_tensors

Node = Any

# They move values, or choose among them, and change none.
_MOVES = re.compile(
    "Alias|Cat|Clone|Index|IndexSelect|MaskedSelect|Permute|ReshapeAlias|Reshape|Select|Slice|Split|SplitWithSizes"
    "|Squeeze|Stack|T|ToCopy|Transpose|Unbind|UnsafeView|Unsqueeze|View"
)
_SUFFIX = re.compile(r"(2D)?Backward\d*$")


class Graph:
    def __init__(self, roots: list[Tensor], may_have_hooks: bool) -> None:
        self._may_have_hooks = may_have_hooks
        self._by_kind: dict[str, list[Node]] = {}
        self._roots = [root.grad_fn for root in roots if root.grad_fn is not None]
        self.users: dict[Node, list[Node]] = {root: [] for root in self._roots}
        waiting = list(self.users)
        while waiting:
            node = waiting.pop()
            self._by_kind.setdefault(kind_of(node), []).append(node)
            for each in operands(node):
                if each not in self.users:
                    waiting.append(each)
                self.users.setdefault(each, []).append(node)

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for kind in kinds for node in self._by_kind.get(kind, ())]

    def is_whole_loss(self, terms: list[Node]) -> bool:
        """Whether no gradient reaches a weight but through these nodes."""
        seen, waiting = set(terms), list(self._roots)
        while waiting:
            if (node := waiting.pop()) not in seen:
                if not operands(node):
                    return False
                seen.add(node)
                waiting += operands(node)
        return True

    def saved(self, node: Node, name: str) -> Tensor | None:
        """A tensor that the node saved, unless to unpack it would run a hook, as that of a checkpoint."""
        if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", self._may_have_hooks):
            return None
        return next((each.detach() for each in plain_tensors(getattr(node, f"_saved_{name}"))), None)


def nodes_under(roots: Iterable[Node]) -> set[Node]:
    """The nodes of the autograd graph, from these down."""
    nodes = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [each for each, _ in node.next_functions]
    return nodes


def leaves_of(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def kind_of(node: Node) -> str:
    """Its operation, such as "Softmax"."""
    return _SUFFIX.sub("", type(node).__name__)


def operands(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def path_to_maker(node: Node) -> list[Node]:
    """From the first operand back to the operation that computed its values, which is last. None for a constant."""
    path = [node.next_functions[0][0]]
    while _MOVES.fullmatch(kind_of(path[-1])):
        parts = operands(path[-1])
        if len(parts) > 1 and len({kind_of(_before_moves(each)) for each in parts}) > 1:
            break  # Things of several kinds were joined, and any of them may have been taken out again.
        path.append(parts[0])
    return path


def _before_moves(node: Node) -> Node:
    while _MOVES.fullmatch(kind_of(node)):
        node = operands(node)[0]
    return node


def maker(node: Node) -> Node:
    return path_to_maker(node)[-1]


def shape_of(node: Node) -> tuple[int, ...] | None:
    """That of its result. Older releases of torch do not show it."""
    metadata = getattr(node, "_input_metadata", [])
    return tuple(metadata[0].shape) if len(metadata) == 1 else None
