"""The rules of torch's losses."""

from dataclasses import replace
from functools import partial
from typing import Any

from firstfault_engine.analysis.origin.core.stubs import Call, attempt, stub
from firstfault_engine.analysis.origin.core.values import Operation, Tensor, Value, same_size
from firstfault_engine.analysis.origin.library.arithmetic import broadcast
from firstfault_engine.analysis.origin.library.tensors import (
    FLOATS,
    derive,
    need_dtype,
    need_within,
    size_of,
)


def _loss(call: Call, each: list[Value] | None) -> Tensor:
    reduction = call.get("reduction")
    if not reduction or reduction.data != "none":
        return derive(call, [])
    result = derive(call, each)
    result.layout = Value(result, replace(reduction.made, by="reduction"))
    return result


@stub("rule.class_loss")
def class_loss(call: Call) -> Any:
    machine, scores, target = call.machine, call["input"], call["target"]
    sizes, labels = scores.data.sizes, target.data.sizes
    operands = {"input": scores, "target": target, "loss": call.new(call.name)}
    need_dtype(call, "scores", scores, FLOATS, target=target)
    is_soft = "nll" not in call.name.lower() and target.data.dtype.data in FLOATS
    if sizes is None or labels is None:
        machine.need("targets", None, **operands)
        machine.need("batch", None, got=sizes[0] if sizes else None, **operands)
    elif is_soft and len(sizes) == len(labels) and same_size(sizes[-1], labels[-1]) is not False:
        return _loss(call, None)
    elif len(sizes) == 1 and labels:
        machine.need("targets", False, **operands)
        return _loss(call, None)
    else:
        wanted = [sizes[0], *sizes[2:]] if len(sizes) > 1 else []
        if labels:
            machine.need("batch", same_size(sizes[0], labels[0]), got=sizes[0], wanted=labels[0], **operands)
        fits = len(wanted) == len(labels) and False not in map(same_size, wanted[1:], labels[1:])
        machine.need("targets", fits, **operands)
    need_dtype(call, "label", target, ("int64", "uint8"), scores=scores)
    classes = sizes[min(1, len(sizes) - 1)] if sizes else size_of(call, None)
    with attempt():
        need_dtype(call, "weight", call["weight"], [scores.data.dtype.data])
        count = call.sizes("weight")[0]
        machine.need("weights", same_size(count, classes), weight=call["weight"], got=count, wanted=classes)
    ignored = call.get("ignore_index")
    if not (ignored and ignored.number in (target.data.span.data.low, target.data.span.data.high)):
        need_within(
            call, "label", target, classes, scores=scores, loss=call.layer or call.new(call.name), ignored=ignored
        )
    return _loss(call, labels)


@stub("rule.binary_loss")
def binary_loss(call: Call) -> Any:
    scores, target = call["input"], call["target"]
    sizes, labels = scores.data.sizes, target.data.sizes
    fits = None
    if sizes is not None and labels is not None:
        fits = len(sizes) == len(labels) and False not in map(same_size, sizes, labels)
    call.machine.need("same-shape", fits, input=scores, target=target, loss=call.name)
    if takes_probabilities := "logits" not in call.name.lower():
        made_by = _last_computation(scores.data.operation)
        call.machine.need("probabilities", None, input=scores, target=target, layer=call.layer, made_by=made_by)
    _need_float_target(call, is_exact=takes_probabilities)
    return _loss(call, sizes)


def _last_computation(operation: Operation | None) -> str | None:
    """The call that gave the values, whatever has rearranged them since."""
    while operation and not operation.saved and len(operation.inputs) == 1:
        operation = operation.inputs[0][1]
    return operation.step.by if operation else None


@stub("rule.distance_loss")
def distance_loss(call: Call) -> Any:
    call.machine.deferred.append(partial(_need_float_target, call, is_exact=True))
    return _loss(call, broadcast(call, call["input"], call["target"]))


def _need_float_target(call: Call, is_exact: bool) -> None:
    dtype = call.tensor().dtype.data
    wanted, is_binary = [dtype] if is_exact and dtype in FLOATS else FLOATS, call.row["rule"] == "binary_loss"
    need_dtype(call, "target", call["target"], wanted, scores=call["input"], is_binary=call.new(is_binary))
