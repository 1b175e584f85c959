"""Finds the steps that SDPA does by itself: the usual scale, and a causal mask over queries and keys of one length."""

import ast
from dataclasses import dataclass, field

from firstfault_engine.analysis.def_use.bindings import Node
from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.module import last_name
from firstfault_engine.analysis.operator_table import VIEWS
from firstfault_engine.model.findings import Proof
from firstfault_rules.lint._attention.fill_values import hides_key
from firstfault_rules.lint.attention_overflow.sdpa.chain import Chain, Ending, Step
from firstfault_rules.lint.attention_overflow.sdpa.hiding import survives_scaling
from firstfault_rules.lint.attention_overflow.sdpa.layout import Layout, Operand
from firstfault_rules.lint.attention_overflow.sdpa.triangles import triangle_of
from firstfault_rules.lint.attention_overflow.shapes.inference import Shapes, Variable
from firstfault_rules.lint.attention_overflow.shapes.sizes import (
    ONE,
    Shape,
    Size,
    are_equal,
    product,
    smaller,
    unknown,
    unknown_shape,
)
from firstfault_rules.lint.attention_overflow.shapes.variables import set_once

_LENGTH = "verified_length"


@dataclass
class Shortcuts:
    causal: Step | None = None
    scales: list[Step] = field(default_factory=list)  # together they are SDPA's default

    @property
    def steps(self) -> list[Step]:
        return [*self.scales, *filter(None, [self.causal])]


def take_shortcuts(def_use: DefUse, chain: Chain, ending: Ending, layout: Layout) -> Shortcuts:
    """Takes such steps out of the chain, and their operands out of the code."""
    given: dict[Variable, tuple[Shape, Size]] = {}
    shapes = Shapes(def_use, given=given)
    rows, columns = (_size_of(shapes, side, -2) for side in (layout.query, layout.key))
    if not layout.is_turned and not chain.of_kind("reshape"):
        scores = unknown_shape(chain.product.node, None)
        scores = scores.with_axes(-2, len(scores.sizes), rows, columns)
        given |= {binding: (scores, unknown(binding)) for binding in chain.bindings}
    # There are as many values as keys, and they seldom go through what hides the keys' shape, such as a rotation.
    lengths = [columns, *([] if ending.product.pattern else [_size_of(shapes, layout.value, -2)])]
    is_square = any(are_equal(rows, length) for length in lengths) and not layout.is_turned
    found = Shortcuts(
        causal=_causal_mask(def_use, shapes, chain, lengths) if is_square else None,
        scales=_default_scale(def_use, shapes, chain, layout),
    )
    chain.steps = [step for step in chain.steps if step not in found.steps]
    chain.dropped += (step.operand for step in found.steps if step.operand)
    return found


def with_stand_ins(proof: Proof, shortcuts: Shortcuts) -> Proof:
    """Returns the proof with these steps' real values. `verify` would make up random masks and scales."""
    stand_ins = {
        ast.unparse(step.operand): f"{_LENGTH} ** {(0.5 if step.is_inverse else -0.5) / len(shortcuts.scales)}"
        for step in shortcuts.scales
        if step.operand
    }
    if (causal := shortcuts.causal) and causal.operand:
        future = f"torch.ones({_LENGTH}, {_LENGTH}, dtype=torch.bool).triu(1)"
        bias = f"torch.zeros((), dtype=verified_dtype).masked_fill({future}, -torch.inf)"
        stand_ins[ast.unparse(causal.operand)] = bias if causal.kind == "bias" else "~" * causal.is_inverse + future
    callees = {last_name(getattr(step.operation.node, "func", step.operation.node)) for step in shortcuts.steps}
    before, after = (_substituted(code, stand_ins, callees) for code in (proof.before, proof.after))
    read = {ast.unparse(node) for tree in (before, after) for node in ast.walk(tree) if isinstance(node, ast.expr)}
    inputs = proof.inputs | {_LENGTH: "size", "verified_dtype": "dtype"}
    changes = {"before": ast.unparse(before), "after": ast.unparse(after)}
    return proof.model_copy(update={**changes, "inputs": {text: inputs[text] for text in inputs if text in read}})


def _substituted(code: str, stand_ins: dict[str, str], callees: set[str]) -> ast.Module:
    """Returns the tree with its substitutions.

    Only among the operands of arithmetic and of `callees`: a scale of `2` is not the `2` that names an axis.
    """

    def swapped(node: ast.expr) -> ast.expr:
        text = stand_ins.get(ast.unparse(node))
        return ast.parse(text, mode="eval").body if text else node

    tree = ast.parse(code)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.BinOp):
            node.left, node.right = swapped(node.left), swapped(node.right)
        elif isinstance(node, ast.AugAssign):
            node.value = swapped(node.value)
        elif isinstance(node, ast.Call) and last_name(node.func) in callees:
            node.args = [swapped(argument) for argument in node.args]
            for keyword in node.keywords:
                keyword.value = swapped(keyword.value)
    return tree


def _size_of(shapes: Shapes, operand: Operand, place: int) -> Size:
    """The length of the axis that SDPA will have at this place."""
    shape, axis = shapes.shape(operand.node), operand.wanted[place]
    found = shape.place(operand.axes.index(axis) - len(operand.axes)) if axis in operand.axes else None
    return unknown(operand.node, axis) if found is None else shape.sizes[found]


def _default_scale(def_use: DefUse, shapes: Shapes, chain: Chain, layout: Layout) -> list[Step]:
    steps = chain.of_kind("scale")
    order = [step.kind for step in chain.of_kind("scale", "bias")]
    if not steps or any(step.conditions for step in steps) or "bias" in order[: len(steps)]:
        return []
    factors = {step: step.operand for step in steps if step.operand}
    width = product(shapes.number(factor) ** (2 if step.is_inverse else -2) for step, factor in factors.items())
    features = [_size_of(shapes, side, -1) for side in (layout.query, layout.key)]
    is_default = any(width in (size, size.floor()) for size in features)
    return steps if is_default and all(_is_left_alone(def_use, factor) for factor in factors.values()) else []


def _causal_mask(def_use: DefUse, shapes: Shapes, chain: Chain, lengths: list[Size]) -> Step | None:
    """Returns the step that `is_causal` can replace. SDPA takes no other mask beside `is_causal`."""
    masks = chain.of_kind("bias", "fill")
    triangle = triangle_of(def_use, masks[0]) if len(masks) == 1 else None
    if triangle is None or triangle.diagonal != 0 or (mask := (step := masks[0]).operand) is None:
        return None
    # With a scale that is not positive, the CPU's causal kernel gives NaN.
    numbers = (number for scale in chain.of_kind("scale") for number in def_use.numbers(scale.operand))
    if (step.fill and not hides_key(def_use, step.fill)) or not survives_scaling(def_use, chain, step):
        return None
    if any(number <= 0 for number in numbers):
        return None
    made, used = shapes.shape(triangle.matrix).sizes[-2:], shapes.shape(mask).sizes[-2:]
    # An axis of length 1 is broadcast, and then hides nothing. One that is made ahead of the call is not that short.
    is_made_ahead = def_use.module.function_of(triangle.matrix) is not def_use.module.function_of(chain.product.node)
    spans = [
        any(part.if_divisible() == length.if_divisible() or are_equal(part, length) for length in lengths)
        or (whole != ONE and (is_made_ahead or whole.whole is not None) and _is_cut_to(part, whole, lengths))
        for whole, part in zip(made, used, strict=False)
    ]
    return step if spans == [True, True] and _is_left_alone(def_use, mask) else None


def _is_cut_to(part: Size, whole: Size, lengths: list[Size]) -> bool:
    cuts = (smaller(whole, size) for length in lengths for size in (length, length.if_divisible()))
    return part == whole or part in cuts


def _is_left_alone(def_use: DefUse, value: Node) -> bool:
    """Whether nothing changes the attributes or the module's constants that it is made from after they are set."""
    pending = [value]
    for node in (inner for each in pending for inner in ast.walk(each)):
        if not isinstance(node, ast.Name | ast.Attribute) or _only_gives_form(def_use, node):
            continue
        is_local = isinstance(node, ast.Name) and bool(def_use.bindings(node))
        values = [each for each in def_use.values(node) if each and each is not node]
        if values and not is_local and not (set_once(def_use, node) and _is_only_read(def_use, node)):
            return False
        pending += (each for each in values if each not in pending)
    return True


def _only_gives_form(def_use: DefUse, node: ast.expr) -> bool:
    return def_use.name_of(def_use.consumer(node)) in ("shape", "size", "device", "dtype", "ones_like", "full_like")


def _is_only_read(def_use: DefUse, node: ast.Name | ast.Attribute) -> bool:
    module, name = def_use.module, last_name(node)
    owner = module.class_of(node) or ast.ClassDef(name="", bases=[], keywords=[], body=[], decorator_list=[])
    mentions: list[ast.expr] = (
        [*module.nodes(ast.Name)] if isinstance(node, ast.Name) else [*module.nodes(ast.Attribute)]
    )
    for mention in mentions:
        if last_name(mention) == name and (not isinstance(mention, ast.Attribute) or def_use.is_self(mention.value)):
            while (use := def_use.operation(def_use.consumer(mention))) and use.subject is mention:
                if use.in_place:
                    return False
                if use.name not in VIEWS or not isinstance(use.node, ast.expr):
                    break
                mention = use.node
    return not def_use.context.is_written_elsewhere(owner, name)
