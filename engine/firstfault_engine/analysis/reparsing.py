"""Parses an edited file again, only from the last definition before the edit to the first one after it."""

import ast
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.analysis.module import FunctionNode, Module, line_starts_of, parse
from firstfault_engine.errors import InputError


class _Cut(NamedTuple):
    """A place between two top-level statements."""

    statement: int
    line: int
    offset: int


def reparsed(old: Module, text: str) -> Module:
    """Returns what `Module(old.path, text)` would. It takes over nodes of `old`, which is of no use afterwards.

    Raises InputError, and leaves `old` as it is, if the text does not parse.
    """
    head, tail = common_ends(old.text, text)
    cuts, body = list(_cuts(old)), old.tree.body
    first = next((cut for cut in reversed(cuts) if cut.offset < head), _Cut(0, 1, 0))
    last = next((cut for cut in cuts if cut.offset > len(old.text) - tail), _Cut(len(body), 0, len(old.text)))
    middle = "\n" * (first.line - 1) + text[first.offset : last.offset + len(text) - len(old.text)]
    try:
        tree = parse(middle)
    except InputError:  # the edit may reach further, as an opened string does
        return Module(old.path, text)
    added_lines = len(line_starts_of(middle)) - last.line
    return old.with_replaced(text, first.statement, last.statement, tree.body, added_lines)


def common_ends(old: str, new: str) -> tuple[int, int]:
    """Returns how many characters an edit has left as they were at the start, and at the end."""
    shortest = min(len(old), len(new))
    head = _common_length(old, new, shortest)
    return head, _common_length(old[::-1], new[::-1], shortest - head)


def _common_length(one: str, other: str, most: int) -> int:
    return bisect_left(range(most), True, key=lambda index: not other.startswith(one[: index + 1]))


def _cuts(module: Module) -> Iterator[_Cut]:
    """Yields a cut before each definition, since that never shares a logical line with what precedes it."""
    for index, node in enumerate(module.tree.body):
        if isinstance(node, FunctionNode | ast.ClassDef):
            line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            offset = module.line_starts[line - 1]
            if not node.decorator_list or module.text.startswith("@", offset):
                yield _Cut(index, line, offset)
