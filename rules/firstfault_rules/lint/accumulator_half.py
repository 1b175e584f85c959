"""accumulator-half: a running total is kept in 16 bits."""

import ast
import math
import re
from collections.abc import Iterator
from itertools import takewhile

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.def_use.operations import Operation, literal
from firstfault_engine.analysis.module import FunctionNode, last_name
from firstfault_engine.analysis.operator_table import ARITHMETIC, VIEWS
from firstfault_engine.analysis.precision import FP16_MAX, NARROW, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer
from firstfault_rules.lint._sizes.steps import SAME, may_be_lifted, parts_of
from firstfault_rules.lint._sizes.upcast import upcast_fix

_STALLS_AFTER = {"fp16": 2048, "bf16": 256}  # terms of one size
_OVERLAPS = 8  # of tiles in three dimensions
_ACTIVATION = 10  # the logit of a confident model
_MANY_ROUNDS = re.compile(r"(?i)loader|dataset|batches|(?:^|_)(?:dl|seq_?len|seq_length|eval_iters|max_steps)$")
_ZEROS = ("zeros", "zeros_like", "new_zeros")
_BY_INDEX = ("index_add", "scatter_add")


def check(context: Context) -> None:
    if not context.meets_16_bits:
        return
    def_use = DefUse(context)
    for addition, total in _additions(def_use):
        if (loops := _loops_around(def_use, addition, total)) is not None:
            _check_total(def_use, addition, total, loops)
    for call in context.module.calls(*_BY_INDEX, *(f"{name}_" for name in _BY_INDEX)):
        _check_count(def_use, call)


def _additions(def_use: DefUse) -> Iterator[tuple[Operation, ast.expr]]:
    """Yields each `x += y`, `x.add_(y)` and `x = x + y`, with the variable or attribute that x is, or is a part of."""
    module = def_use.module
    written_out = (
        each.value
        for each in module.nodes(ast.Assign)
        if isinstance(each.value, ast.BinOp) and last_name(each.value.left) == last_name(each.targets[0]) != ""
    )
    for node in (*module.nodes(ast.AugAssign), *module.calls("add_"), *written_out):
        step = def_use.operation(node)
        if step and step.name == "add" and len(step.args) == 2:
            yield step, def_use.root(step.args[0])


def _is_zeros(step: Operation | None) -> bool:
    return step is not None and (step.name in _ZEROS or (step.name == "tensor" and literal(step.subject) == 0))


def _starts(def_use: DefUse, total: ast.expr) -> Iterator[Node]:
    """Yields what a total is first given; for a list or dict of totals, what each is."""
    for origin in filter(None, def_use.origins(total, SAME)):
        yield origin.value if isinstance(origin, ast.DictComp) else getattr(origin, "elt", origin)


def _loops_around(def_use: DefUse, addition: Operation, total: ast.expr) -> list[ast.For] | None:
    """Returns the loops that a total outlasts, or none for an attribute that outlasts the call.

    None if it outlasts nothing, or does not start at zero, as a residual stream does not.
    """
    module = def_use.module
    inner = takewhile(lambda outer: not isinstance(outer, FunctionNode), module.ancestors(addition.node))
    loops = [outer for outer in inner if isinstance(outer, ast.For)]
    starts = _starts(def_use, total) if loops or isinstance(total, ast.Attribute) else ()
    zeros = [start for start in starts if literal(start) == 0 or _is_zeros(def_use.operation(start))]
    around = {outer for zero in zeros for outer in module.ancestors(zero)}
    if not zeros:
        return None
    if isinstance(total, ast.Attribute) and module.function_of(addition.node) not in around:
        return []
    return [loop for loop in loops if loop not in around] or None


def _check_total(def_use: DefUse, addition: Operation, total: ast.expr, loops: list[ast.For]) -> None:
    context, node, term = def_use.context, addition.node, addition.args[1]
    place = node.target if isinstance(node, ast.AugAssign) else node
    is_buffer = any(_is_zeros(def_use.operation(start)) for start in _starts(def_use, total))
    is_long = not loops or any(_has_many_rounds(def_use, loop, _STALLS_AFTER["bf16"]) for loop in loops)
    if not is_buffer and (not is_long or kind_of(def_use, term) == "number"):
        return
    # In place a buffer keeps its dtype. A number takes that of the terms.
    precision = context.precision(term if not is_buffer else addition.args[0] if addition.in_place else place)
    if precision.dtype not in NARROW or not (is_buffer or _is_surely_narrow(def_use, term)):
        return
    fixes = () if is_buffer else _fixes(def_use, node, term)
    size = _size_of(def_use, term)
    if precision.dtype == "fp16" and size * _OVERLAPS > FP16_MAX:
        count = math.floor(FP16_MAX / size) + 1
        message = f"In fp16 this total can overflow: {count} terms of {size:,.0f} pass 65,504, and it is Inf."
        context.report(place, message, precision, fixes)
    elif not loops or any(_has_many_rounds(def_use, loop, _STALLS_AFTER[precision.dtype]) for loop in loops):
        context.report(place, _stalling("total", precision), precision, fixes)


def _is_surely_narrow(def_use: DefUse, term: ast.expr) -> bool:
    """Whether its 16 bits are seen, and not guessed of code out of view, whose losses are mostly fp32."""
    parts = parts_of(def_use, term, VIEWS | ARITHMETIC | {"mean", "sum"})
    found = (def_use.context.precision(part) for part in parts if isinstance(part, ast.expr))
    return all(each.is_tensor and not may_be_lifted(each) for each in found if each.dtype in NARROW)


def _size_of(def_use: DefUse, term: ast.expr) -> float:
    """Returns the largest that a term is known to get. With no bound, it is an activation times its weights."""
    facts = def_use.context.precision(term).facts
    size = facts.range.size
    if math.isfinite(size) and size != FP16_MAX:
        return size
    is_weighted = any(source.name == "mul" for source in def_use.sources(term, SAME))
    return _ACTIVATION * facts.gain if is_weighted else 0


def _has_many_rounds(def_use: DefUse, loop: ast.For, many: int) -> bool:
    """Whether it runs over a data set or a sequence, or a constant number of times that is at least `many`."""
    if isinstance(loop.iter, ast.Call) and last_name(loop.iter) == "range" and loop.iter.args:
        if len(loop.iter.args) == 3:  # chunks, which are few
            return False
        if counts := def_use.numbers(loop.iter.args[-1]):
            return max(counts) >= many
    values = (origin for origin in def_use.origins(loop.iter) if origin)
    names = (last_name(part) for whole in (loop.iter, *values) for part in ast.walk(whole))
    return any(_MANY_ROUNDS.search(name) for name in names)


def _check_count(def_use: DefUse, call: ast.Call) -> None:
    """Reports ones that are added up by an index, as to count the members of each group."""
    step = def_use.operation(call)
    source = step and step.argument(3, "src", "source")
    is_count = source and any(each.name in ("ones", "ones_like", "new_ones") for each in def_use.sources(source, SAME))
    if is_count and (precision := def_use.context.precision(call)).dtype in NARROW:
        def_use.context.report(call, _stalling("count", precision), precision)


def _stalling(what: str, precision: Precision) -> str:
    terms = _STALLS_AFTER[precision.dtype]
    message = f"In {precision.dtype} this {what} can stop growing: after {terms:,} like terms, each is rounded away."
    return f"{message} Beyond 65,504 it is Inf." if (what, precision.dtype) == ("total", "fp16") else message


def _fixes(def_use: DefUse, addition: Node, term: ast.expr) -> Iterator[Offer]:
    yield upcast_fix(def_use, {addition: [term]})


RULE = Rule(
    name="accumulator-half",
    summary="A running total or a count is kept in fp16 or bf16.",
    explanation="""\
Flags `total += x`, `add_` and `total = total + x` where the total starts at zero, is in 16 bits, and gets many \
terms: in a loop over a data loader, a sequence or a large range, or as an attribute that each call adds to. So are \
ones that `index_add` or `scatter_add` count into a 16-bit tensor, and terms so large that eight overflow fp16, \
such as logits under a weight of 1,000.

Each step rounds the total. After 256 terms of one size in bf16, or 2,048 in fp16, a further one changes nothing, so \
a mean loss comes out too low. A total that starts as the number 0 takes the dtype of its first term.

Not flagged: residual streams; loops over layers, experts or chunks; terms from `.item()`; an unknown precision.

The fix upcasts the term, where the total starts as a number. Make a buffer in fp32.""",
    bad="""\
import torch

loss, total = torch.tensor(2.0).bfloat16(), 0.0
for step in range(1000):
    total += loss
result = total / 1000  # 0.51
""",
    good="""\
import torch

loss, total = torch.tensor(2.0).bfloat16(), 0.0
for step in range(1000):
    total += loss.float()
result = total / 1000
""",
    check=check,
    needs_16_bits=True,
    needles=("+", "add"),
    bf16_harms=True,
)
