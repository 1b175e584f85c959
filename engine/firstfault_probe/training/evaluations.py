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
        around = source.enclosing(site)
        blocks = [each for each in around if isinstance(each, ast.With) and _is_switch(each)]
        is_own_function = site[0].co_name != "<module>" and not any(code is site[0] for code, _ in training)
        own_loops = [each for each in around if isinstance(each, source.LOOPS) and not _holds_any(each, site, training)]
        texts += [site[0].co_name] if is_own_function else []
        texts += [ast.unparse(each) for each in blocks[:1]] + [source.head_of(each) for each in own_loops]
        texts += [source.text_at(site)]
        if around and (
            any(map(_repeats, ast.walk(around[-1]))) or any(_redraws(each, around[-1]) for each in own_loops[-1:])
        ):
            return Purpose.OTHER
        whole = [source.scope_of(site)] if is_own_function else blocks[:1] + around[-1:]
        texts += ["accuracy" for each in whole if _COUNTS_HITS.search(ast.unparse(each))]
    words = {_PLAIN.get(word, word) for word in source.words_in(*texts)}
    if words & ON_PURPOSE:
        return Purpose.OTHER
    return Purpose.EVALUATES if words & HELD_OUT else Purpose.MEASURES if words & MEASURING else Purpose.OTHER


def _is_switch(block: ast.With) -> bool:
    return any(word in source.head_of(block) for word in _SWITCHES)


def _holds_any(loop: ast.stmt, site: Site, sites: set[Site]) -> bool:
    return any(code is site[0] and loop.lineno <= line <= (loop.end_lineno or 0) for code, line in sites)


def _redraws(loop: ast.For | ast.While, call: ast.stmt) -> bool:
    """Whether the loop counts, and gives the call nothing new in each round."""
    if not (isinstance(loop, ast.For) and ast.unparse(loop.iter).startswith("range(")):
        return False
    others = (each for each in source.statements_in(loop) if each is not call)
    bound = [loop.target, *(target for each in others for target in source.targets_of(each))]
    is_fetching = source.words_in(ast.unparse(call)) & {"next", "batch", "get", "sample"}
    return not (is_fetching or source.names_in(call) & set().union(*map(source.names_in, bound)))


def _repeats(node: ast.AST) -> bool:
    """Whether it is a loop such as `[model(x) for _ in range(20)]`, which draws samples for one input."""
    if not isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        return False
    return any(ast.unparse(each.target) not in source.names_in(node.elt) for each in node.generators)
