"""area-overflow: pixel coordinates are multiplied in 16 bits."""

import ast
import re
from collections.abc import Callable, Iterator
from functools import cache

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.helpers import helper_of
from firstfault_engine.analysis.def_use.kinds import kind_of
from firstfault_engine.analysis.module import FunctionNode, last_name, span_of
from firstfault_engine.analysis.precision import FP16_MAX, NARROW, SMALL, Evaluation, Place
from firstfault_engine.analysis.rule import Context, Rule
from firstfault_engine.model.findings import Offer
from firstfault_rules.lint._sizes.coordinates import check_coordinates
from firstfault_rules.lint._sizes.steps import divisions_of
from firstfault_rules.lint._sizes.upcast import upcast_fix

_PRODUCTS = ("mul", "prod", "pow", "square")
_HELPER_NAME = re.compile(r"(?i)iou|area|overlap")
_OF_BOXES = re.compile(r"box|xyxy|xywh|rois|y_?(?:2|max) ?- ?\w*y_?(?:1|min)|\[(?:[:.]+, ?)*2:?4?\]")
_NORMALISED_FORMAT = "cxcywh_to_xyxy"  # DETR and its descendants keep boxes between 0 and 1
_OVERFLOW = "In fp16 {} can overflow: a box of 256 x 256 pixels has the area Inf, and its IoU is NaN or 0."
_ROUNDING = {
    "fp16": "In fp16 the corners for {} are rounded to half a pixel beyond 512, so an IoU can exceed 1.",
    "bf16": "In bf16 the corners for {} are rounded to 4 pixels beyond 512, so a small box's IoU is far off.",
}


def check(context: Context) -> None:
    def_use, module = DefUse(context), context.module
    if _NORMALISED_FORMAT in module.text:
        return

    @cache
    def has_boxes(function: FunctionNode | None) -> bool:
        if _is_helper(function):
            return True
        return context.meets_16_bits and bool(_OF_BOXES.search(module.source(function) if function else module.text))

    by_function: dict[FunctionNode | None, list[Evaluation]] = {}
    for way in _areas(def_use, has_boxes):
        by_function.setdefault(module.function_of(way.node), []).append(way)
    for function, ways in by_function.items():
        if not (function and _is_up_to_callers(def_use, function, ways) and context.callers(function)):
            _check_function(def_use, ways)
    for call in module.nodes(ast.Call) if context.meets_16_bits else ():
        if _HELPER_NAME.search(last_name(call)) and not _is_helper(module.function_of(call)):
            _check_call(def_use, call)
    if context.meets_16_bits:
        check_coordinates(def_use)


def _is_helper(function: FunctionNode | None) -> bool:
    return function is not None and _HELPER_NAME.search(function.name) is not None


def _areas(def_use: DefUse, is_wanted: Callable[[FunctionNode | None], bool]) -> list[Evaluation]:
    """Returns the products of pixel coordinates in these functions that are not known to fit fp16."""

    def may_be_area(node: ast.expr) -> bool:
        step = def_use.operation(node) if is_wanted(def_use.module.function_of(node)) else None
        return step is not None and not any(kind_of(def_use, arg) for arg in step.args[: 1 + (step.name == "mul")])

    return [
        way
        for way in def_use.context.operations(*_PRODUCTS, where=may_be_area)
        if (way.operands[0].facts.meaning, way.result.facts.meaning) == ("pixels", "areas")
        and way.result.range.size > FP16_MAX
    ]


def _is_up_to_callers(def_use: DefUse, function: FunctionNode, ways: list[Evaluation]) -> bool:
    """Whether a helper's callers have to mend it: others give it fp32, or the harm is that the boxes are rounded."""
    if not _is_helper(function):
        return False
    halved = {way.node for way in ways if way.result.dtype == "fp16"}
    if halved:
        return any(way.node in halved and way.operands[0].dtype == "fp32" for way in ways)
    return bool(_rounded(def_use, ways))


def _rounded(def_use: DefUse, ways: list[Evaluation]) -> list[Evaluation]:
    """Returns the areas in a ratio whose sides are differences of 16-bit coordinates."""
    narrow = (way for way in ways if way.operands[0].dtype in NARROW and way.operands[0].range.zero == "exact")
    return [way for way in narrow if divisions_of(def_use, way.node)]


def _check_function(def_use: DefUse, ways: list[Evaluation]) -> None:
    """Reports the first of a function's areas."""
    context = def_use.context
    if halved := [way for way in ways if way.result.dtype == "fp16"]:
        context.report(halved[0].node, _OVERFLOW.format("this area"), halved[0].result, _fixes(def_use, halved))
    elif rounded := _rounded(def_use, ways):
        sides = rounded[0].operands[0]
        context.report(rounded[0].node, _ROUNDING[sides.dtype].format("this area"), sides, bf16_harms=True)
    elif _is_helper(context.module.function_of(ways[0].node)):
        unknown = (way for way in ways if way.result.dtype == "unknown" and divisions_of(def_use, way.node))
        if first := next(unknown, None):
            context.report(first.node, _OVERFLOW.format("this area"), first.result)


def _check_call(def_use: DefUse, call: ast.Call) -> None:
    """Reports a call that passes 16-bit boxes to a helper which multiplies them as they come."""
    context = def_use.context
    given = {arg: context.precision(arg) for arg in (*call.args, *(keyword.value for keyword in call.keywords))}
    boxes = {arg: each for arg, each in given.items() if each.dtype in NARROW and each.range.size > SMALL}
    helper = helper_of(def_use, call) if boxes else None
    if helper is None:
        return
    ways = _areas(helper.def_use, lambda function: function is helper.function)
    first = next(iter(boxes.values()))
    is_up_to_callers = _is_up_to_callers(helper.def_use, helper.function, ways)
    # The helper's own file may know nothing of the run that this call is part of.
    is_unseen = first.facts.meaning == "pixels" and {way.operands[0].dtype for way in ways} == {"unknown"}
    if is_up_to_callers or is_unseen:
        message = _OVERFLOW if first.dtype == "fp16" and not first.autocast else _ROUNDING[first.dtype]
        place = Place(helper.def_use.module.path, span_of(ways[0].node))
        related = [context.related(place, "the coordinates are multiplied here")]
        context.report(call, message.format(f"the areas in `{last_name(call)}`"), first, (), related, bf16_harms=True)


def _fixes(def_use: DefUse, ways: list[Evaluation]) -> Iterator[Offer]:
    steps = filter(None, (def_use.operation(way.node) for way in ways))
    yield upcast_fix(def_use, {step.node: step.args[:1] for step in steps})


RULE = Rule(
    name="area-overflow",
    summary="The area of a box is worked out from pixel coordinates in 16 bits.",
    explanation="""\
Flags a product or a square of pixel coordinates in fp16. They are known by names such as `boxes` and `xyxy`, and by \
differences of corners such as `a[:, 2:] - a[:, :2]`.

256 x 256 is beyond 65,504, so the area of a larger box is Inf, and its IoU is NaN or 0. Where the product itself is \
safe, in bf16 or as a `prod` under autocast, its corners are still rounded, and a ratio of such areas is flagged.

`height * width` of two fp16 tensors is flagged too, as are 16-bit offsets that part the classes for NMS, also \
inside the `batched_nms` of torchvision or mmcv, and a 16-bit product with a camera's `intrinsics` or `lidar2img`.

Where a helper is also given fp32, or only the rounding harms, the warning is at the call that passes the boxes.

Not flagged: coordinates that a sigmoid or a division has normalised; boxes that are upcast first; files that \
use DETR's `box_cxcywh_to_xyxy`, whose boxes are normalised.

The fix upcasts the sides, and leaves the areas in fp32. Better still, keep boxes in fp32 throughout.""",
    bad="""\
import torch

boxes = torch.tensor([[10.0, 10.0, 400.0, 400.0]]).half()
result = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])  # Inf
""",
    good="""\
import torch

boxes = torch.tensor([[10.0, 10.0, 400.0, 400.0]])
result = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
""",
    check=check,
    needs_16_bits=True,
    needles=(
        "box",
        "xyxy",
        "xywh",
        "iou",
        "area",
        "2:]",
        " 2] - ",
        "rois",
        "y2 - ",
        "ymax",
        "y_max",
        "height",
        "intrins",
        "2img",
        "batched_nms",
    ),
)
