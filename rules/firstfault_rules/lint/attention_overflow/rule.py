"""attention-overflow: a product of two activations reaches a softmax in fp16."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import Helper, modules_on_the_way, stored_as
from firstfault_engine.analysis.def_use.kinds import is_upcast
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.module import FunctionNode, Module, last_name
from firstfault_engine.analysis.operator_table import VIEWS
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.fixes.rewriting.upcasting import is_wide_already
from firstfault_engine.model.findings import Offer, Severity
from firstfault_rules.lint._attention.sites import SAME_VALUES, AttentionSite, find_sites
from firstfault_rules.lint._casts.bf16 import bf16_fix
from firstfault_rules.lint._norms.calls import is_norm, is_normed
from firstfault_rules.lint.attention_overflow.fp32 import fp32_fix
from firstfault_rules.lint.attention_overflow.sdpa.fix import SDPA, sdpa_fix

_CHOICES = (ast.If, ast.ExceptHandler)
_FUSED = re.compile(rf"^_?(?:{SDPA}|flash_att\w*|memory_efficient_attention|sageattn\w*|flex_attention)$")
_SDPA_BY_DEFAULT = (2, 1)  # the torch from which transformers takes it
_CHOOSES_EAGER = re.compile(r"""(?<!`)attn_implementation\s*=\s*["']eager""")


def check(context: Context) -> None:
    def_use = DefUse(context)
    sites = [site for site in find_sites(def_use) if site.precision.is_at_risk]
    for site in sites:
        meeting = [other for other in sites if not set(other.score_flow.exposed).isdisjoint(site.score_flow.exposed)]
        fixes = _fixes(context, site, meeting)
        context.report(site.node, _message(def_use, site), site.precision, fixes, severity=_severity(def_use, site))


def _fixes(context: Context, site: AttentionSite, meeting: list[AttentionSite]) -> Iterator[Offer]:
    if not _has_sdpa_path(site):  # else the message says to select that
        yield sdpa_fix(site, meeting)
    yield fp32_fix(meeting)
    yield bf16_fix(context, site.precision)


def _message(def_use: DefUse, site: AttentionSite) -> str:
    message = "In fp16 these attention scores can overflow: one beyond 65,504 is Inf, which the softmax turns into NaN."
    if site.helper is None and all(is_wide_already(def_use, side) for side in (site.product.left, site.product.right)):
        return f"{message} Autocast casts the upcast operands down again."
    if _has_sdpa_path(site):
        return f"{message} This is the fallback beside an SDPA path, which does not overflow: select that one."
    return message if site.score_flow.narrow else f"{message} The upcast comes after the product, which is too late."


def _has_sdpa_path(site: AttentionSite) -> bool:
    module = site.def_use.module
    function = module.function_of(site.score_flow.exposed[0].call)
    if function and function.name == "eager_attention_forward":  # the name by which transformers selects it
        return True
    if function and SDPA in module.text and _stands_in_for_sdpa(module, function):
        return True
    calls = (call for call in module.calls(SDPA) if module.qualified(call.func))
    branches = {outer for outer in module.ancestors(site.score_flow.exposed[0].call) if isinstance(outer, ast.If)}
    return any(not branches.isdisjoint(module.ancestors(call)) for call in calls)


def _stands_in_for_sdpa(module: Module, function: FunctionNode) -> bool:
    """Whether one statement chooses between it and SDPA, so that it may run where torch has none, or in its place."""
    passed_on = [name for name in module.nodes(ast.Name) if name.id == function.name and not _is_called(module, name)]
    choices: set[ast.AST] = {module.statement_of(name) for name in passed_on}
    choices |= {outer for node in (function, *choices) if isinstance(outer := module.parent(node), _CHOICES)}
    choices |= {outer for node in choices if isinstance(outer := module.parent(node), ast.Try)}
    parts = (node for choice in choices for node in ast.walk(choice))
    return any(SDPA in (getattr(node, "attr", None), literal(node)) or _imports_sdpa(node) for node in parts)


def _is_called(module: Module, name: ast.Name) -> bool:
    return getattr(module.parent(name), "func", None) is name


def _imports_sdpa(node: ast.AST) -> bool:
    return isinstance(node, ast.alias) and node.name == SDPA


def _severity(def_use: DefUse, site: AttentionSite) -> Severity | None:
    """A hint where SDPA usually runs instead, or a learned norm or an upcast under a setting keeps it in range."""
    is_by_project = site.precision.is_supposed or not site.precision.is_assumed
    if is_by_project and (_is_eager_choice(site) or _is_open_fallback(site)):
        return "hint"
    if site.helper:
        return None
    sides = (site.product.left, site.product.right)
    are_normed = all(is_normed(def_use, side, SAME_VALUES) for side in sides)
    may_be_upcast = all(any(is_upcast(def_use, found) for found in def_use.sources(side, VIEWS)) for side in sides)
    are_normed = are_normed or _is_normed_by_callers(def_use, site.product.left)
    return "hint" if are_normed or (may_be_upcast and site.precision.is_assumed) else None


def _is_open_fallback(site: AttentionSite) -> bool:
    """Whether a fused kernel is the other branch, which the same 16 bits can take and no run is seen to pass by."""
    context, module = site.def_use.context, site.def_use.module
    softmax = site.score_flow.exposed[0].call
    function = module.function_of(softmax)
    for call in ast.walk(function) if function else ():
        if isinstance(call, ast.Call) and _FUSED.match(last_name(call)) and _are_alternatives(module, call, softmax):
            given = (*call.args, *(keyword.value for keyword in call.keywords))
            is_reached = any(context.precision(query).dtype == "fp16" for query in given[:1])
            if is_reached and not context.is_switched_off(call) and not context.is_passed_by(call):
                return True
    return False


def _are_alternatives(module: Module, first: ast.AST, second: ast.AST) -> bool:
    """Whether they are in different branches of an `if`, or the first is in one that returns before the second."""
    around_first, around_second = set(module.ancestors(first)), set(module.ancestors(second))
    for choice in (node for node in around_first if isinstance(node, ast.If)):
        is_in_body = not around_first.isdisjoint(choice.body)
        if choice not in around_second:
            if is_in_body and isinstance(choice.body[-1], ast.Return):
                return True
        elif is_in_body == around_second.isdisjoint(choice.body):
            return True
    return False


def _is_eager_choice(site: AttentionSite) -> bool:
    """Whether transformers' setting chooses between it and SDPA, which is the default, and nothing chooses it."""
    context, module = site.def_use.context, site.def_use.module
    if "_attn_implementation" not in module.text or (context.torch_version or _SDPA_BY_DEFAULT) < _SDPA_BY_DEFAULT:
        return False
    function, owner = module.function_of(site.node), module.class_of(site.node)
    heirs = (each for each in module.nodes(ast.ClassDef) if owner in site.def_use.family(each)[1:])
    is_eager = function is not None and function.name == "eager_attention_forward"
    if not is_eager and not any(SDPA in module.source(heir) for heir in heirs):
        return False
    return not any(_CHOOSES_EAGER.search(each.text) for each in modules_on_the_way(context, site.precision))


def _is_normed_by_callers(def_use: DefUse, query: ast.expr) -> bool:
    """Whether every caller puts what it passes through a norm first, as models with QK-norm do."""
    module = def_use.module
    function, parameter = module.function_of(query), def_use.parameter(def_use.root(query, SAME_VALUES))
    if function is None or parameter is None or "Norm" not in module.text:
        return False
    # A function that is chosen among several is called through the variable that holds the choice.
    mentions = (name for name in module.nodes(ast.Name) if name.id == function.name)
    calls = module.calls(*{variable for name in mentions for variable in stored_as(def_use, name)})
    passed = [Helper(def_use, function, call).arguments().get(parameter) for call in calls]
    return bool(passed) and all(isinstance(name, ast.Name) and _was_normed(def_use, name) for name in passed)


def _was_normed(def_use: DefUse, name: ast.Name) -> bool:
    body = getattr(def_use.module.function_of(name), "body", [])
    values = (binding.value for binding in def_use.scope(name).named(name.id) if binding.site in body)
    return any(isinstance(value, ast.expr) and is_norm(def_use, def_use.root(value, SAME_VALUES)) for value in values)


RULE = Rule(
    name="attention-overflow",
    summary="Hand-written attention computes its scores in fp16.",
    explanation="""\
Flags a product of two activations that reaches a softmax through scaling, masks and bias, in any spelling: \
`@`, `matmul`, `bmm`, `baddbmm`, `einsum`, `F.linear` or `(q * k).sum(-1)`, in one expression, in many statements \
or through helper functions. The softmax may be written out by hand, or be that of a graph library.

fp16 ends at 65,504. A score beyond that becomes Inf inside the product, and the softmax makes NaN of its whole \
row. Scaling afterwards, `softmax(dtype=torch.float32)` and subtracting the maximum all come too late. \
Scaling q first only postpones it. Under autocast, `q.float() @ k.float()` still runs in fp16.

Not flagged: a product with a weight, as in a router, or with a mask; normalised or float64 operands; \
scores that tanh or a clamp makes finite. Queries and keys that come from a learned norm get a hint, \
and so do the eager attention of a transformers model and the fallback beside a fused kernel, unless the code \
selects them.

The fixes are `scaled_dot_product_attention`, where it computes the same thing, and fp32 scores with autocast off.""",
    bad="""\
import torch


def attend(q, k, v):
    scores = q @ k.transpose(-2, -1) * q.size(-1) ** -0.5
    return scores.softmax(dim=-1) @ v


x = torch.full((1, 4, 64), 40.0).half()
result = attend(x, x, x)  # NaN
""",
    good="""\
import torch
import torch.nn.functional as F


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


x = torch.full((1, 4, 64), 40.0).half()
result = attend(x, x, x)
""",
    check=check,
    needs_16_bits=True,
    needles=("@", "mm", "matmul", "einsum", "oftmax"),
)
