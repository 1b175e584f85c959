"""Checks the products of pixel coordinates that are no box's area: image sizes, offsets and projections."""

import ast
import re
from collections.abc import Iterator

from firstfault_engine.analysis.def_use.chains import DefUse
from firstfault_engine.analysis.def_use.operations import literal
from firstfault_engine.analysis.def_use.products import find_products
from firstfault_engine.analysis.module import argument, last_name
from firstfault_engine.analysis.precision import FP16_MAX, NARROW, SMALL
from firstfault_engine.model.findings import Offer
from firstfault_rules.lint._rounding.spelling import names_of, scope_name
from firstfault_rules.lint._sizes.steps import SAME, steps_after
from firstfault_rules.lint._sizes.upcast import upcast_fix

_LARGE_OFFSET = 1024  # pixels
_SHIFT_BOXES = ("torchvision.ops.", "mmcv.ops.")
_TO_PIXELS = re.compile(r"intrins(?:ics?)?(?:\b|_(?:mat|inv))|(?:cam|lidar|ego|world)2img")


def check_coordinates(def_use: DefUse) -> None:
    _check_image_sizes(def_use)
    _check_offsets(def_use)
    _check_batched_nms(def_use)
    _check_projections(def_use)


def _check_projections(def_use: DefUse) -> None:
    """Reports a product with a camera's matrix, whose entries are focal lengths in pixels."""
    context = def_use.context
    for product in find_products(def_use) if _TO_PIXELS.search(context.module.text) else ():
        if any(_TO_PIXELS.search(name) for name in names_of(def_use, product.left)):
            precision = context.precision(product.node)
            if precision.dtype in NARROW and not context.precision(product.right).learned:
                harm = (
                    "1,100 pixels at a depth of 60 are Inf"
                    if precision.dtype == "fp16"
                    else "a pixel past 1,024 is off by up to 4"
                )
                message = f"In {precision.dtype} this projection can be wrong: {harm}. Keep camera geometry in fp32."
                context.report(product.node, message, precision, bf16_harms=True)


def _check_image_sizes(def_use: DefUse) -> None:
    """Reports `height * width` of two fp16 tensors."""

    def is_of_sides(node: ast.expr) -> bool:
        sides = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
        keys = (
            getattr(side.slice, "value", "") if isinstance(side, ast.Subscript) else last_name(side) for side in sides
        )
        return {str(key).rpartition("_")[2] for key in keys} == {"height", "width"}

    for way in def_use.context.operations("mul", where=is_of_sides) if "height" in def_use.module.text else ():
        are_halved = all(each.dtype == "fp16" and each.is_tensor for each in way.operands)
        if are_halved and not way.result.range.is_within(FP16_MAX):
            message = "In fp16 this area can overflow: 256 x 256 pixels make it Inf."
            def_use.context.report(way.node, message, way.result, _fixes(def_use, way.node))


def _check_offsets(def_use: DefUse) -> None:
    """Reports the offsets by which NMS keeps the boxes of each class apart."""
    context = def_use.context

    def shifts_boxes(node: ast.expr) -> bool:
        if "nms" not in scope_name(context.module, node).lower() and "nms(" not in _source_around(def_use, node):
            return False
        sums = (step.node for _, step in steps_after(def_use, node, SAME) if step.name == "add")
        return any("box" in context.module.source(context.module.statement_of(each)) for each in sums)

    for way in context.operations("mul", where=shifts_boxes) if "nms" in context.module.text else ():
        is_far = any((each.number or 0) >= _LARGE_OFFSET or each.facts.meaning == "pixels" for each in way.operands)
        is_size = any(each.number is not None or each.facts.axes == () for each in way.operands)
        if is_far and is_size and way.result.dtype in NARROW:
            message = (
                f"In {way.result.dtype} these offsets can round the boxes that they are added to by 8 pixels or more "
                "beyond 8,192, so NMS drops and keeps the wrong ones. Upcast the boxes first."
            )
            context.report(way.node, message, way.result, bf16_harms=True)


def _check_batched_nms(def_use: DefUse) -> None:
    """Reports 16-bit boxes for a library's NMS that parts the classes by offsets, in the boxes' own dtype."""
    context = def_use.context
    for call in context.module.calls("batched_nms"):
        boxes = argument(call, 0, "boxes")
        if literal(argument(call, 4, "class_agnostic")):  # mmcv then shifts nothing
            continue
        if boxes and (context.module.qualified(call.func) or "").startswith(_SHIFT_BOXES):
            precision = context.precision(boxes)
            if precision.dtype in NARROW and precision.range.size > SMALL:
                message = (
                    f"In {precision.dtype} this NMS can drop and keep the wrong boxes: it shifts each class by the "
                    "largest coordinate, which rounds them by 8 pixels or more beyond 8,192. Upcast the boxes first."
                )
                context.report(call, message, precision, bf16_harms=True)


def _source_around(def_use: DefUse, node: ast.expr) -> str:
    function = def_use.module.function_of(node)
    return def_use.module.source(function) if function else def_use.module.text


def _fixes(def_use: DefUse, product: ast.expr) -> Iterator[Offer]:
    if step := def_use.operation(product):
        yield upcast_fix(def_use, {product: step.args[:1]})
