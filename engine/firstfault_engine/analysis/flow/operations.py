"""Finds the expressions of a file that may be given operations, by how they are written."""

import ast
from collections.abc import Collection, Iterator

from firstfault_engine.analysis.module import Module
from firstfault_engine.analysis.operator_table import CASTS, SYMBOLS, SYNONYMS


def written_as(module: Module, names: Collection[str]) -> Iterator[ast.expr]:
    """Yields the calls and operators with these names. The target of `x += y` stands for that statement."""
    spellings = {*names, *(other for other, name in SYNONYMS.items() if name in names)}
    spellings |= CASTS if "cast" in names else set()
    spellings |= {name.removesuffix("imum") for name in names}
    yield from module.calls(*spellings, *(f"{name}_" for name in spellings))
    symbols = tuple(symbol for symbol, name in SYMBOLS.items() if name in names)
    symbols += (ast.Pow,) if "sqrt" in names or "rsqrt" in names else ()
    if symbols:
        yield from (node for node in module.nodes(ast.BinOp) if isinstance(node.op, symbols))
        yield from (node.target for node in module.nodes(ast.AugAssign) if isinstance(node.op, symbols))
