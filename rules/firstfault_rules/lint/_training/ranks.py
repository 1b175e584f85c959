"""Recognises conditions that hold on some ranks and not on others."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.rule import Context

_RANK_NAME = re.compile(r"(?i)_?(?:get_)?(?:(?:local|global|world|ddp|ddp_local)_rank|(?:local_)?process_index)")
_MAIN_NAME = re.compile(
    r"(?i)_?(?:is_(?:local_)?(?:main|master)(?:_process)?|(?:main|master)_process|is_global_zero|is_rank_?(?:0|zero)"
    r"|is_(?:world|local)_process_zero)"
)
SUGGESTS_RANK = re.compile(
    r"(?i)(?<![a-z])(?:rank|main|master|lead|chief|primary|(?:global|process)_zero|process_index)"
)
_MAX_DEPTH = 3


def rank_test(context: Context, test: ast.expr, trusts_names: bool, depth: int = _MAX_DEPTH) -> bool | None:
    """Whether a condition that parts the ranks holds on the first of them. None if it does not part them.

    With `trusts_names`, whatever is called `rank` is taken for one. Without, it might be the rank of a matrix.
    """
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = rank_test(context, test.operand, trusts_names, depth)
        return None if inner is None else not inner
    if isinstance(test, ast.BoolOp):
        # `rank == 0 or gather_everywhere` may be true on all ranks; `rank == 0 or not distributed` only when alone.
        parts = [part for part in test.values if isinstance(test.op, ast.And) or not _means_one_process(part)]
        found = [rank_test(context, part, trusts_names, depth) for part in parts]
        if isinstance(test.op, ast.Or) and None in found:
            return None
        return next((side for side in found if side is not None), None)
    if isinstance(test, ast.Compare):
        return _comparison(context, test, trusts_names)
    if _MAIN_NAME.fullmatch(last_name(test)):
        return True
    if is_rank(context, test, trusts_names=False):
        return False
    # A constant is the value for a run of one process, as in `master_process = True`.
    computed = (pair for pair in _meanings(context, test) if depth and not isinstance(pair[1], ast.Constant))
    meanings = {rank_test(where, node, trusts_names, depth - 1) for where, node in computed}
    return meanings.pop() if len(meanings) == 1 else None


def is_rank(context: Context, node: ast.expr, trusts_names: bool) -> bool:
    name = last_name(node)
    if _RANK_NAME.fullmatch(name) or name == "get_rank" or (trusts_names and name.lower().lstrip("_") == "rank"):
        return True
    return isinstance(node, ast.Name | ast.Attribute | ast.Call) and context.is_rank(node)


def _comparison(context: Context, test: ast.Compare, trusts_names: bool) -> bool | None:
    left, kind, right = test.left, test.ops[0], test.comparators[0]
    if isinstance(left, ast.Constant):
        left, right = right, left
    subject = left.left if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod) else left
    try:
        value = ast.literal_eval(right)
    except (ValueError, TypeError):
        return None
    numbers = list(value) if isinstance(value, list | tuple | set) else [value]
    # -1 stands for "not distributed", and every rank is at least 0.
    splits = any(type(number) is int and number >= 0 for number in numbers) and len(test.ops) == 1
    if (
        not splits
        or (numbers == [0] and isinstance(kind, ast.GtE | ast.Lt))
        or not is_rank(context, subject, trusts_names)
    ):
        return None
    if isinstance(kind, ast.Eq | ast.In | ast.NotEq | ast.NotIn):
        return (0 in numbers) == isinstance(kind, ast.Eq | ast.In)
    return isinstance(kind, ast.Lt | ast.LtE)


def _means_one_process(test: ast.expr) -> bool:
    return (
        re.search(
            r"(?i)^not .*(?:distributed|initialized|available|ddp)|size(?:\(\))? (?:== 1|< 2|<= 1)$|rank == -1$",
            ast.unparse(test)[:200],
        )
        is not None
    )


def _meanings(context: Context, node: ast.expr) -> Iterator[tuple[Context, ast.expr]]:
    """What a variable is assigned in this file, or what a function returns."""
    if isinstance(node, ast.Name | ast.Attribute):
        name = ast.unparse(node)
        for assignment in context.module.nodes(ast.Assign):
            target = assignment.targets[0]
            is_in_scope = "." in name or context.module.function_of(assignment) in (
                None,
                context.module.function_of(node),
            )
            if last_name(target) == last_name(node) and ast.unparse(target) == name and is_in_scope:
                yield context, assignment.value
    elif isinstance(node, ast.Call) and not node.args and (found := context.definition(node)):
        where = context.at(found[0].path)
        returns = (inner.value for inner in ast.walk(found[1]) if isinstance(inner, ast.Return) and inner.value)
        yield from ((where, value) for value in returns if where)
