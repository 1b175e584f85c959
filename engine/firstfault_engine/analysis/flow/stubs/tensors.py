"""Models what torch's operations do to the precision of their operands."""

import ast
from collections.abc import Iterable, Sequence

from firstfault_engine.analysis.flow.core.recording import precision_of
from firstfault_engine.analysis.flow.core.state import Call, Frame, State
from firstfault_engine.analysis.flow.core.values import (
    FOREIGN,
    INTEGERS,
    NONE,
    NUMBER,
    UNKNOWN_TENSOR,
    WEIGHTS,
    Const,
    DType,
    ListValue,
    Method,
    Plain,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    constants,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.stubs.arithmetic import fits_fp16, with_facts
from firstfault_engine.analysis.flow.stubs.autocast import policy_of
from firstfault_engine.analysis.flow.stubs.casts import CAST_METHODS, cast_tensor, requested_dtype
from firstfault_engine.analysis.flow.stubs.demands import note_call
from firstfault_engine.analysis.flow.stubs.dtypes import as_dtype
from firstfault_engine.analysis.operator_table import (
    COPIES,
    COPYING_FACTORIES,
    FACTORIES,
    MULTIPLIES,
    NORMS,
    OPERATORS,
    PARTS,
    RANGES,
    REDUCTIONS,
    SYNONYMS,
    VIEWS,
    names,
)
from firstfault_engine.analysis.precision import NARROW, NO_FACTS, WIDE, CallSite, LayerUse, Place, bf16_origin

_LIKE_THEIR_INPUT = VIEWS | PARTS | COPIES | names("dropout neg abs")  # in all but their facts
_PRODUCTS = MULTIPLIES - {"dot"}
_KEEP_FIRST_DTYPE, _INTEGER_RESULTS, _PLAIN_RESULTS = (
    frozenset(name for name, operator in OPERATORS.items() if operator.result == result)
    for result in ("first", "integers", "plain")
)
_OF_A_HALF = {"element_size": Const(2), "is_floating_point": Const(True)}  # code asks these before it upcasts
OPERATIONS = (
    _LIKE_THEIR_INPUT | _PRODUCTS | CAST_METHODS | _KEEP_FIRST_DTYPE | _INTEGER_RESULTS | REDUCTIONS | RANGES.keys()
    | SYNONYMS.keys() | names("size clamp nan_to_num hardtanh cumsum backward numpy")
) - names("put sort topk dist")  # fmt: skip


def tensor_attribute(state: State, tensor: Tensor, name: str) -> Value:
    if name == "dtype":
        return DType(tensor.dtype, tensor.origin, varies=tensor.varies)
    if name == "device" and not (state.is_local or state.has_left_the_cpu or tensor.guessed or state.audit):
        return Const("cpu")
    if name in ("shape", "ndim", "device"):
        return NUMBER
    if state.audit and name in OPERATORS and not tensor.guessed:
        return Method(tensor, name)
    if name in ("T", "mT"):
        return with_facts(state, name, Call(None, [tensor]), tensor)
    if name == "indices":
        return INTEGERS
    if name in ("data", "real", "values"):
        return tensor
    return tensor._replace(facts=NO_FACTS) if tensor.guessed or name in ("H", "mH", "grad") else Unknown(name)


def operate(state: State, name: str, call: Call) -> Value:
    """Models a function of torch, or a tensor's method with the tensor as its first argument."""
    is_in_place = name.endswith("_")
    name = name.rstrip("_")
    result = _operate(state, name, call, is_in_place)
    if type(result) is not Tensor:
        return result
    only_moves = name in CAST_METHODS and (result is UNKNOWN_TENSOR or result is call.get(0))
    result = with_facts(state, "clone" if only_moves else name, call, result, is_in_place)
    return result._replace(casts=frozenset()) if result.casts and fits_fp16(result) else result


def _operate(state: State, name: str, call: Call, is_in_place: bool) -> Value:
    first = call.get(0, "input", "tensor")
    subject = as_tensor(first) or UNKNOWN_TENSOR
    if (
        state.audit
        and (call.args or first)
        and name not in CAST_METHODS
        and (name in OPERATORS or name not in FACTORIES)
    ):
        note_call(state, name, call, is_in_place)
    if name == "pad" and constants(call.get(2, "mode")) in (["reflect"], ["replicate"]):
        return under_autocast(state, "reflection_pad", subject)
    if SYNONYMS.get(name, name) in _LIKE_THEIR_INPUT:
        return subject._replace(unscaled=None) if name == "detach" else subject
    if name in CAST_METHODS:
        dtype = requested_dtype(state, name, call._replace(args=call.args[1:]))
        return subject if dtype is None else cast_tensor(state, subject, dtype, call.node)
    if name in _OF_A_HALF and subject.dtype == "fp16" and not subject.guessed:
        return _OF_A_HALF[name]
    if name == "is_floating_point" and state.audit and subject.dtype not in ("unknown", "other"):
        return Const(True)
    if name == "numpy":
        return FOREIGN
    if name in _PLAIN_RESULTS:
        return NUMBER
    if name in _INTEGER_RESULTS:
        return INTEGERS
    if name == "backward":
        calls, place = state.recording.backward_calls, state.place(call.node)
        calls[place] = bool(calls.get(place) or subject.dtype == "fp16" or subject.unscaled or subject.product)
        return NONE
    if name == "normal" and as_tensor(first):
        return Tensor(subject.dtype, subject.origin, varies=subject.varies)
    if name in FACTORIES or name in COPYING_FACTORIES or name.endswith("_like") or name.startswith("new"):
        return _make(state, name, call, subject)
    if name == "meshgrid" and not state.audit and all(type(each) is Tensor for each in call.args) and call.args[1:]:
        return ListValue([with_facts(state, "expand", Call(call.node, [each]), each) for each in _tensors(call.args)])
    if name in ("topk", "sort"):
        return ListValue([with_facts(state, name, call, subject), INTEGERS])
    given = [*call.args, *(value for key, value in call.keywords.items() if key not in ("dtype", "out"))]
    if name == "embedding":
        given = given[1:2]
    elif name == "where":
        given = given[1:] or [INTEGERS]
    written = subject if is_in_place else as_tensor(call.get(None, "out"))
    leader = written or (subject if name in _KEEP_FIRST_DTYPE else None)
    result = compute(state, name, given, call.node, leader, is_in_place=written is not None)
    if name in REDUCTIONS and len(call.args) + len(call.keywords.keys() - {"p", "ord", "dtype", "unbiased"}) == 1:
        result = result._replace(scalar=True)
    elif name in REDUCTIONS and state.audit and "keepdim" not in call.keywords:
        result = result._replace(lost_an_axis=True)
    stated = as_dtype(state, call.get(2 if name == "softmax" else None, "dtype"), call.node)
    if stated and stated.dtype != result.dtype:
        result = result._replace(dtype=stated.dtype, origin=stated.origin)
    return result._replace(varies=stated.varies) if stated else result


def compute(
    state: State,
    name: str,
    given: Sequence[Value],
    node: ast.expr | None,
    leader: Tensor | None = None,
    is_in_place: bool = False,
) -> Tensor:
    """Returns the result of an operation. It has the dtype of its `leader`, or else the widest among its operands."""
    operands = list(_tensors(given))
    result = promote(operands, given)
    first = next((operand for operand in operands if operand.dtype != "other" and not operand.learned), None)
    if state.audit and first and first.dtype == "unknown" and result.dtype in NARROW:
        result = result._replace(dtype="unknown")  # an input from out of view; a later operand is mostly a mask
    if result.learned and _has_input(state, given):
        result = result._replace(learned=False)
    if leader is not None:
        result = result._replace(dtype=leader.dtype, origin=leader.origin, varies=leader.varies)
    for operand in operands:
        state.recording.sources.update(operand.casts)
    is_layer = name in _PRODUCTS or name in NORMS or name == "embedding" or name.endswith(("_loss", "entropy"))
    if is_layer:
        if name in NORMS and operands and not fits_fp16(leader or operands[0]):
            note_use(state, f"torch.nn.functional.{name}", None, node, leader or operands[0], operands[-1])
        note_work(state, operands, node)
        if name in OPERATORS and OPERATORS[name].cuda == "refused":
            state.recording.refusals.add(state.site(node))
        result = result._replace(casts=frozenset(), product=name in _PRODUCTS)
    if state.audit and (name == "dot" or name.endswith(("_loss", "entropy"))) and Const("none") not in given:
        result = result._replace(scalar=True)
    if policy_of(state.autocast, name) == "widest" and leader and not is_in_place:
        widest = promote(operands, given)
        return result._replace(dtype=widest.dtype, origin=widest.origin, varies=widest.varies)
    return result if is_in_place else under_autocast(state, name, result)


def _has_input(state: State, given: Sequence[Value]) -> bool:
    """Whether an operand of which nothing is known is what a module is run on, and so is no number."""
    function = state.frame.function
    if function is None or getattr(function.node, "name", "") != "forward":
        return False
    inputs = [state.frame.scope.names.get(parameter.arg) for parameter in function.node.args.args[1:2]]
    return any(type(value) is Unknown and value in inputs for value in given)


def under_autocast(state: State, name: str, result: Tensor) -> Tensor:
    autocast = state.autocast
    policy = policy_of(autocast, name)
    if autocast is None or autocast.dtype is None or policy is None or result.dtype == "fp64":
        return result
    if policy in ("lower", "lowered inside"):
        result = result._replace(varies=not autocast.certain)
        if autocast.dtype == "fp16" and autocast.origin:
            state.recording.sources.add(autocast.origin)
            unscaled = autocast.origin if autocast.origin.kind == "autocast" and state.records_gradients else None
            return result._replace(dtype="fp16", origin=autocast.origin, unscaled=unscaled)
        is_kept = result.dtype == "fp16" and not autocast.certain
        bf16 = bf16_origin(result.dtype, result.origin) if autocast.dtype == "unknown" else None  # it may be off
        return result if is_kept else result._replace(dtype=autocast.dtype, origin=autocast.origin or bf16)
    is_own_doing = autocast.certain or result.origin is autocast.origin or "fp16" not in (result.dtype, autocast.dtype)
    if is_own_doing and result.dtype != "other" and policy != "widest":
        varies = policy == "mostly fp32" and (result.varies or result.dtype != "fp32")
        return result._replace(dtype="fp32", origin=None, varies=varies)
    return result


def promote(operands: Sequence[Tensor], given: Sequence[Value]) -> Tensor:
    floats = [tensor for tensor in operands if tensor.dtype != "other"]
    if not floats:
        if not operands or any(type(option) is Unknown for value in given for option in options(value)):
            return Tensor("unknown")
        return Tensor("fp32") if any(type(c) is float for value in given for c in constants(value)) else INTEGERS
    if len(floats) == 1:
        only = floats[0]
        casts, product = (frozenset(), False) if only.learned else (only.casts, only.product)
        return Tensor(
            only.dtype,
            only.origin,
            casts,
            only.unscaled,
            NO_FACTS,
            only.learned,
            product,
            scalar=only.scalar,
            varies=only.varies,
            lost_an_axis=only.lost_an_axis,
        )
    wide = [tensor for tensor in floats if not tensor.scalar] or floats
    dtypes = {tensor.dtype for tensor in wide}
    leader = next(t for d in ("fp64", "fp32", "fp16", "bf16", "unknown") if d in dtypes for t in wide if t.dtype == d)
    activations = [tensor for tensor in wide if not tensor.learned]
    is_direct = all(tensor.casts or tensor.dtype != "fp16" for tensor in activations)
    return Tensor(
        "fp32" if {"fp16", "bf16"} <= dtypes and "fp64" not in dtypes else leader.dtype,
        leader.origin,
        frozenset().union(*(tensor.casts for tensor in activations)) if is_direct else frozenset(),
        next((tensor.unscaled for tensor in floats if tensor.unscaled), None),
        learned=all(tensor.learned for tensor in floats),
        product=bool(activations) and all(tensor.product for tensor in activations),
        scalar=leader.scalar,
        varies=_may_differ(wide, leader),
    )


def _may_differ(operands: Sequence[Tensor], leader: Tensor) -> bool:
    """Whether promotion can give another dtype than that of the leader, as where that turns out to be a scalar."""
    is_mixed = len({tensor.dtype for tensor in operands} - {"unknown"}) > 1
    doubts = [(tensor.dtype, tensor.varies or (is_mixed and tensor.lost_an_axis)) for tensor in operands]
    return (leader.dtype, False) not in doubts if leader.dtype in WIDE else any(doubt for _, doubt in doubts)


def _tensors(values: Iterable[Value]) -> Iterable[Tensor]:
    for value in values:
        for item in value.items if type(value) is ListValue else (value,):
            if tensor := as_tensor(item):
                yield tensor


def _make(state: State, name: str, call: Call, model: Tensor) -> Tensor:
    dtype = as_dtype(state, call.get(None, "dtype"), call.node)
    data = call.get(0, "data") or NONE
    is_scalar = name in ("tensor", "as_tensor", "scalar_tensor") and (
        type(data) is Const or (type(data) is Plain and data.what == NUMBER.what)
    )
    is_random = name.startswith("rand") or name == "normal"
    if dtype is not None:
        made = cast_tensor(state, Tensor("fp32", scalar=is_scalar), dtype, call.node)
        if made.casts and not (is_random or name in ("tensor", "as_tensor", "asarray")):
            state.recording.sources.update(made.casts)
            return made._replace(casts=frozenset())  # zeros, ones and ranges hold no Inf
        return made
    if name.endswith("_like") or name.startswith("new") or (name in COPYING_FACTORIES and type(data) is Tensor):
        return Tensor(model.dtype, model.origin, varies=model.varies)
    default = state.process[WEIGHTS]
    assert type(default) is DType
    if name in COPYING_FACTORIES and not (default.dtype == "fp16" and name == "tensor" and data == NUMBER):
        numbers = list(call.args) if name == "arange" and call.args else [data]
        while type(numbers[0]) is ListValue and numbers[0].items:
            state.spend()
            numbers = numbers[0].items
        if not any(type(number) is float for value in numbers for number in constants(value)):
            is_whole = name == "arange" or all(type(value) is Const for value in numbers)
            return Tensor("other" if is_whole else "unknown", scalar=is_scalar)
    if is_random and not state.running and state.supposed_weights and state.supposed_weights.origin:
        default = state.supposed_weights
    if is_random and default.dtype == "fp16" and default.origin and default.origin.kind == "default":
        return Tensor("fp16", default.origin, frozenset({default.origin}))
    return Tensor(default.dtype, default.origin, scalar=is_scalar)


def unknown_result(state: State, call: Call, name: str = "") -> Value:
    """Returns the likeliest result of code out of view: something in the dtype of its first tensor."""
    operands = list(_tensors([*call.args, *call.keywords.values()]))
    for operand in operands:
        state.recording.sources.update(operand.casts)
    first = next((tensor for tensor in operands if tensor.dtype != "other"), None)
    autocast = state.frame.call_context.autocast
    unscaled = next((tensor.unscaled for tensor in operands if tensor.unscaled), None)
    if (
        autocast
        and autocast.kind == "autocast"
        and state.records_gradients
        and (call.args or call.keywords or call.is_open)
    ):
        state.recording.sources.add(autocast)
        unscaled = autocast
    if "scale" in name.lower():
        unscaled = None
    if state.audit and first and state.autocast and state.autocast.dtype:
        return Tensor(state.autocast.dtype, guessed=True, varies=True)
    if first is None or (autocast and first.dtype == "fp32"):
        return UNKNOWN_TENSOR._replace(unscaled=unscaled) if unscaled else Unknown(name)
    varies = any(tensor.varies or tensor.dtype not in (first.dtype, "unknown", "other") for tensor in operands)
    return Tensor(first.dtype, first.origin, unscaled=unscaled, guessed=True, varies=varies)


def note_use(
    state: State, name: str, made_at: Place | None, node: ast.expr | None, given: Tensor, weights: Tensor
) -> None:
    call_context = state.frame.call_context
    if given.dtype == "fp16" or given.casts or weights.dtype == "fp16" or call_context.autocast:
        called_at = state.place(node) if node else None
        model = state.running[0][0].made_at if state.running else None
        precisions = precision_of(given, call_context), precision_of(weights, call_context)
        state.recording.uses.append(LayerUse(name, made_at or state.place(node), called_at, *precisions, model))


def note_work(state: State, operands: Sequence[Tensor], node: ast.expr | None) -> None:
    """Notes which casts a computation rests on, and the expression that would need an autocast without them."""
    origins = [tensor.origin for tensor in operands if tensor.dtype == "fp16" and tensor.origin]
    origins += [cast for tensor in operands for cast in tensor.casts]
    state.recording.sources.update(origins)
    if origins and state.autocast is None:
        state.recording.sites.add(_site(state, node))


def _site(state: State, node: ast.expr | None) -> CallSite:
    """The call of the halved module, or else the expression in the function that cast the operands."""
    for module, site in state.running:
        if weights_of(module).dtype == "fp16":
            return site
    site = state.site(node) or (state.running[-1][1] if state.running else ())
    frame: Frame | None = state.frame
    while frame and not frame.has_cast:
        frame = frame.caller
    return site[: len(frame.call_context.calls) + 1] if frame else state.running[0][1] if state.running else site
