"""Tells an evaluation from the other passes without gradients, by what the user's code calls it."""

from __future__ import annotations

import ast
import enum
import re

from firstfault_probe.crash.frames import Site
from firstfault_probe.training import source

HELD_OUT = {"val", "valid", "validate", "validation", "test", "testing", "evaluate", "evaluation", "holdout", "held"}
MEASURING = {"eval", "dev", "acc", "accuracy", "correct", "score", "metric", "metrics", "predict", "infer", "inference"}
# Passes that want dropout or batch statistics.
ON_PURPOSE = {
    *("mc", "monte", "uncertainty", "uncertainties", "std", "var", "variance", "stochastic", "bald", "posterior"),
    *("pseudo", "unlabeled", "unlabelled", "teacher", "rollout", "calibrate", "recalibrate", "bn", "adapt", "tta"),
}
_COUNTS_HITS = re.compile(r"argmax\(.*(==|\.eq\()")
_SWITCHES = ("no_grad", "inference_mode")
_PLAIN = {"testloader": "test", "valloader": "val", "validloader": "val", "testset": "test", "valset": "val"}


class Purpose(enum.IntEnum):
    OTHER = 0
    MEASURES = 1  # which a training step may do too
    EVALUATES = 2


def purpose_of(stack: list[Site], training: set[Site]) -> Purpose:
    """Judge a model's call by its own lines, which are those that the calls in training do not share."""
    texts = []
    for site in stack:
        if site in training:
            continue
        is_own_function = site[0].co_name != "<module>" and not any(code is site[0] for code, _ in training)
        texts += [site[0].co_name] if is_own_function else []
        if not (around := source.enclosing(site)):
            continue
        call, blocks = around[-1], list(filter(_is_switch, around))
        loops = (each for each in around if isinstance(each.node, source.LOOPS))
        own_loops = [each for each in loops if not _holds_any(each, site, training)]
        texts += [ast.unparse(each.node) for each in blocks[:1]] + [each.text for each in own_loops]
        texts += [source.text_at(site)]
        if any(map(_repeats, ast.walk(call.node))) or any(_redraws(each, call) for each in own_loops[-1:]):
            return Purpose.OTHER
        whole = [call.scope] if is_own_function and call.scope else [each.node for each in (*blocks[:1], call)]
        texts += ["accuracy" for each in whole if _COUNTS_HITS.search(ast.unparse(each))]
    words = {_PLAIN.get(word, word) for word in source.words_in(*texts)}
    if words & ON_PURPOSE:
        return Purpose.OTHER
    return Purpose.EVALUATES if words & HELD_OUT else Purpose.MEASURES if words & MEASURING else Purpose.OTHER


def _is_switch(block: source.Statement) -> bool:
    return isinstance(block.node, ast.With) and any(word in block.text for word in _SWITCHES)


def _holds_any(loop: source.Statement, site: Site, sites: set[Site]) -> bool:
    return any(code is site[0] and loop.spans(line) for code, line in sites)


def _redraws(loop: source.Statement, call: source.Statement) -> bool:
    """Whether the loop counts, and gives the call nothing new in each round."""
    if not (isinstance(loop.node, ast.For) and ast.unparse(loop.node.iter).startswith("range(")):
        return False
    bound = [target for each in (loop, *loop.body) if each is not call for target in each.targets]
    is_fetching = source.words_in(ast.unparse(call.node)) & {"next", "batch", "get", "sample"}
    return not (is_fetching or source.names_in(call.node) & set().union(*map(source.names_in, bound)))


def _repeats(node: ast.AST) -> bool:
    """Whether it is a loop such as `[model(x) for _ in range(20)]`, which draws samples for one input."""
    if not isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        return False
    return any(ast.unparse(each.target) not in source.names_in(node.elt) for each in node.generators)
