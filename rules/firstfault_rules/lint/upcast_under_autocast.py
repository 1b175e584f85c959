"""upcast-under-autocast: both operands of a product are upcast, and autocast casts them down again."""

import ast
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.kinds import is_double
from firstfault_engine.analysis.def_use.products import find_products
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.autocast_off import autocast_off_fix
from firstfault_engine.fixes.rewriting.upcasting import is_wide_already
from firstfault_engine.model.findings import Offer
from firstfault_rules.lint._attention.sites import find_sites


def check(context: Context) -> None:
    def_use = DefUse(context)
    for node, left, right in _lowered_operations(def_use):
        if not (is_wide_already(def_use, left) and is_wide_already(def_use, right)) or is_double(def_use, left):
            continue
        precision = context.precision(node)
        is_lowered = precision.autocast and precision.dtype == "fp16"
        if is_lowered and all(site.product.node is not node for site in find_sites(def_use)):
            message = "Autocast casts both upcast operands back to fp16 here, so the product can still overflow."
            context.report(node, message, precision, _fixes(def_use, node, left, right))


def _fixes(def_use: DefUse, product: ast.expr, left: ast.expr, right: ast.expr) -> Iterator[Offer]:
    yield autocast_off_fix(def_use, product, left, right)


def _lowered_operations(def_use: DefUse) -> Iterator[tuple[ast.expr, ast.expr, ast.expr]]:
    yield from ((product.node, product.left, product.right) for product in find_products(def_use) if not product.addend)
    for call in def_use.module.calls("linear"):
        operation = def_use.operation(call)
        if operation and operation.name == "linear" and len(operation.args) == 2 and not operation.keywords:
            yield call, operation.args[0], operation.args[1]


RULE = Rule(
    name="upcast-under-autocast",
    summary="A product whose operands are upcast to fp32 still runs in fp16, because autocast is on.",
    explanation="""\
Flags a matrix product or `F.linear` whose two operands are cast to fp32 while fp16 autocast is on.

Autocast runs these operations in fp16 whatever their inputs are. The upcast says that the author wanted the range or \
the digits of fp32, and gets neither. Where the product is attention scores, `attention-overflow` reports it instead.

The fix switches autocast off around the product.""",
    bad="""\
import torch

x = torch.full((2, 64), 40.0)
with torch.autocast("cpu", dtype=torch.float16):
    result = x.float() @ x.float().T  # Inf
""",
    good="""\
import torch

x = torch.full((2, 64), 40.0)
with torch.autocast("cpu", dtype=torch.float16):
    with torch.autocast(x.device.type, enabled=False):
        result = x.float() @ x.float().T
""",
    check=check,
    needs_16_bits=True,
    needles=("float",),
)
