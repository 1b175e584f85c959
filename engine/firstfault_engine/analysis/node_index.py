"""The parent of each node of a tree, and its nodes by type."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from typing import cast

_LEAF_FIELDS = {"ctx", "op", "ops", "id", "attr", "arg", "name", "kind", "type_comment", "conversion", "is_async"}
_child_fields: dict[type, tuple[str, ...]] = {ast.Constant: (), str: (), type(None): (), int: (), bool: ()}

_ByType = dict[type, list[ast.AST]]


class NodeIndex:
    """Is kept by top-level statement. What an `earlier` one knows of the same statements is taken over."""

    def __init__(self, tree: ast.Module, earlier: "NodeIndex | None" = None) -> None:
        self.parents: dict[ast.AST, ast.AST] = dict(earlier.parents) if earlier else {}
        known = earlier._parts if earlier else {}
        for gone in known.keys() - tree.body:
            for nodes in known[gone].values():
                for node in nodes:
                    self.parents.pop(node, None)
        self.parents.update(dict.fromkeys(tree.body, tree))
        self._parts: dict[ast.stmt, _ByType] = {top: known.get(top) or self._walk(top) for top in tree.body}
        self._by_type: _ByType = {}

    def nodes(self, kind: type) -> list[ast.AST]:
        if kind not in self._by_type:
            self._by_type[kind] = [node for part in self._parts.values() for node in part.get(kind, ())]
        return self._by_type[kind]

    def only(self, tops: Iterable[ast.stmt]) -> "NodeIndex":
        """Returns an index that lists the nodes of just these statements, but still knows every parent and class."""
        index = copy(self)
        index._parts = {top: self._parts[top] for top in tops}
        index._by_type = {ast.ClassDef: self.nodes(ast.ClassDef)}
        return index

    def move_lines(self, tops: Iterable[ast.stmt], by: int) -> None:
        """Renumbers the nodes of these statements."""
        for top in tops:
            for kind, nodes in self._parts[top].items():
                if "lineno" in getattr(kind, "_attributes", ()):
                    for node in cast("list[ast.expr]", nodes):
                        node.lineno += by
                        node.end_lineno += by  # type: ignore[operator]

    def _walk(self, top: ast.stmt) -> _ByType:
        # It takes a third of the time of `ast.walk`.
        parents = self.parents
        by_type: _ByType = defaultdict(list)
        queue: list[ast.AST] = [top]
        for node in queue:
            kind = type(node)
            by_type[kind].append(node)
            fields = _child_fields.get(kind)
            if fields is None:
                fields = _child_fields[kind] = tuple(name for name in node._fields if name not in _LEAF_FIELDS)
            for name in fields:
                child = getattr(node, name)
                if type(child) is list:
                    for item in child:
                        parents[item] = node
                    queue += child
                elif child is not None:
                    parents[child] = node
                    queue.append(child)
        return by_type
