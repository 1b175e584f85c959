"""log-probs-half: log-probabilities in 16 bits are compared with others, or added up over a sequence."""

import ast
import re

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import PARTS
from firstfault_engine.analysis.precision import Evaluation, Precision
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_rules.lint._rounding.formats import coarsest, format_of, held_in
from firstfault_rules.lint._rounding.spelling import SAME_VALUES, names_of, near, scope_name, steps_to

_LOG_PROBS = re.compile(r"log_?prob|logp|log_softmax|logsumexp")
_OF_TOKENS = re.compile(r"(?i)logps|token_log_?p|(?:action|seq\w*)_log_?p")
_LIKELIHOOD = re.compile(r"(?i)log_?probs?|logps?|likelihood|selective_log")
_PICKS = ("gather", "take_along_dim")
_STEP = {"bf16": "0.06", "fp16": "0.008"}  # between neighbouring values near -10


def check(context: Context) -> None:
    def_use = DefUse(context)
    is_near = near(context.module, _LOG_PROBS)
    reported: set[ast.AST | None] = set()  # one finding for a function: one upcast mends it

    def report(node: ast.expr, precision: Precision, harm: str) -> None:
        function = context.module.function_of(node) or node
        if function not in reported:
            reported.add(function)
            step = _STEP[format_of(precision)]
            message = (
                f"These log-probabilities {held_in(precision)}, whose values near -10 are {step} apart, so {harm}."
            )
            context.report(node, message, precision)

    for each in context.operations("log_softmax", "sub", where=is_near):
        precision = coarsest(each.result)
        if precision and precision.dtype != "fp16" and _gives_likelihoods(def_use, each):
            report(each.node, precision, "a ratio or a sum that is taken from them is mostly noise")
    for each in context.operations("sub", "sum", where=lambda node: is_near(node) or _subtracts_parts(def_use, node)):
        if any(operand.facts.meaning != "log-probabilities" for operand in each.operands):
            continue
        roundings = [operand.facts.rounded for operand in each.operands if operand.facts.rounded]
        own = next((rounding for rounding in roundings if context.node_at(rounding.place)), None)
        # After an upcast, only the place that rounded them is left to mend.
        precision = coarsest(own.precision if own and own.dtype != "unknown" else each.result)
        source = (own and context.node_at(own.place)) or each.node
        if precision is None:
            continue
        if each.name == "sub" and precision.dtype != "fp16":
            report(source, precision, "the difference of two that are close is mostly noise")
        elif each.name == "sum" and precision.dtype != "unknown" and _is_of_tokens(def_use, each.node):
            if _gives_perplexity(def_use, each.node):
                continue  # the mean is as exact as one term, and shows no margin
            report(source, precision, "their sum over a sequence is off by more than the margins that it is to show")


def _subtracts_parts(def_use: DefUse, node: ast.expr) -> bool:
    """Whether it is a difference of variables that hold log-probabilities under other names."""
    if not isinstance(node, ast.BinOp) or not isinstance(node.left, ast.Name) or not isinstance(node.right, ast.Name):
        return False
    return any(_LOG_PROBS.search(last_name(step)) for step in steps_to(def_use, node.left, SAME_VALUES | PARTS))


def _gives_likelihoods(def_use: DefUse, operation: Evaluation) -> bool:
    """Whether it makes the log-probabilities of chosen tokens, in a function that is there to hand those out."""
    module, facts = def_use.module, operation.result.facts
    is_made_here = facts.meaning == "log-probabilities" and not any(each.facts.meaning for each in operation.operands)
    function = module.function_of(operation.node)
    if not is_made_here or function is None or not _LIKELIHOOD.search(scope_name(module, operation.node)):
        return False
    return any(module.function_of(call) is function for call in module.calls(*_PICKS))


def _gives_perplexity(def_use: DefUse, total: ast.expr) -> bool:
    """Whether all that is done with a sum is to divide it and take the exponential."""
    outer = def_use.module.parent(total)
    signed = outer if isinstance(outer, ast.UnaryOp) else total
    means = [use for _, use in def_use.consumers(signed)]
    if not all(mean and mean.name == "div" for mean in means):
        return False
    uses = [use for mean in means if mean for _, use in def_use.consumers(mean.node)]
    return bool(uses) and all(use and use.name == "exp" for use in uses)


def _is_of_tokens(def_use: DefUse, total: ast.expr) -> bool:
    """Whether a sum is over tokens that were picked, and not over the classes of one distribution."""
    steps = list(steps_to(def_use, total, SAME_VALUES | {"sum", "mul", "masked_fill"}))
    names = (name for step in steps if isinstance(step, ast.Name) for name in names_of(def_use, step))
    return any(def_use.name_of(step) in _PICKS for step in steps) or any(map(_OF_TOKENS.search, names))


RULE = Rule(
    name="log-probs-half",
    summary="Log-probabilities in 16 bits are subtracted from one another, or summed over a sequence.",
    explanation="""\
Flags log-probabilities in bf16 that are subtracted from others, as in the ratios and KL terms of PPO, GRPO and \
DPO, and a function that hands out those of chosen tokens in bf16. It also flags their sum over a sequence, in fp16 \
too.

Two policies give nearly the same log-probability, so their difference is smaller than bf16's rounding of either. A \
sum near -500 is held to the nearest 2.

Not flagged: `log_softmax` under CUDA's autocast, which runs in fp32; a plain cross-entropy; a perplexity.

Upcast the logits before `log_softmax`, or pass it `dtype=torch.float32`. An upcast afterwards is too late. There \
is no fix, since it doubles the memory of the largest tensor of the model, which may call for working in chunks.""",
    bad="""\
import torch


def token_log_probs(logits, tokens):
    return logits.log_softmax(-1).gather(-1, tokens)


old = torch.zeros(1, 32000, dtype=torch.bfloat16)
new = old.index_fill(1, torch.tensor([0]), 0.01)
tokens = torch.tensor([[0]])
result = token_log_probs(new, tokens) - token_log_probs(old, tokens)  # 0, not 0.01
""",
    good="""\
import torch


def token_log_probs(logits, tokens):
    return logits.float().log_softmax(-1).gather(-1, tokens)


old = torch.zeros(1, 32000, dtype=torch.bfloat16)
new = old.index_fill(1, torch.tensor([0]), 0.01)
tokens = torch.tensor([[0]])
result = token_log_probs(new, tokens) - token_log_probs(old, tokens)
""",
    check=check,
    needs_16_bits=True,
    needles=("log_prob", "logprob", "logp", "log_softmax", "logsumexp"),
    bf16_harms=True,
)
