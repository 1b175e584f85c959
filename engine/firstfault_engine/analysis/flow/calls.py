"""Calls the project's functions, classes and modules, and hands every other call to the stubs."""

import ast
from collections.abc import Iterator
from functools import partial

from firstfault_engine.analysis.flow.attributes import lineage, method
from firstfault_engine.analysis.flow.budget import is_beside_the_point, is_too_deep
from firstfault_engine.analysis.flow.core.recording import CallContext, EntryPoint
from firstfault_engine.analysis.flow.core.snapshots import MAX_SNAPSHOTS, save_snapshot
from firstfault_engine.analysis.flow.core.state import NO_GRADIENTS, Call, Exit, Frame, State
from firstfault_engine.analysis.flow.core.values import (
    NONE,
    Autocast,
    Class,
    Const,
    Function,
    Instance,
    Library,
    ListValue,
    Method,
    OneOf,
    Partial,
    Scope,
    Super,
    Tensor,
    Unknown,
    Value,
    as_tensor,
    join_all,
    weights_of,
)
from firstfault_engine.analysis.flow.decorators import call_decorated, decorators
from firstfault_engine.analysis.flow.glue import unless_glue
from firstfault_engine.analysis.flow.parameters import bind, unknown_argument
from firstfault_engine.analysis.flow.repeats import unless_repeated
from firstfault_engine.analysis.flow.stubs import dispatch, unseen
from firstfault_engine.analysis.flow.stubs.autocast import entered
from firstfault_engine.analysis.flow.stubs.layers import call_layer
from firstfault_engine.analysis.flow.stubs.managers import Block
from firstfault_engine.analysis.flow.stubs.modules import MAX_LOCAL_MODULE_DEPTH, is_module_class, run_module
from firstfault_engine.analysis.flow.stubs.tensors import unknown_result
from firstfault_engine.analysis.module import last_name

# A script that builds its model in many ways would spend all its steps on the same few functions.
_STEPS_OF_A_LONG_RUN = 30_000
_CALLS_ON_A_LONG_RUN = 4

_MIXINS = ("abc.", "typing.", "builtins.", "huggingface_hub.")


def call(state: State, callee: Value, arguments: Call) -> Value:
    state.spend()
    note_callee(state, callee, arguments.node)
    if type(callee) is Method:
        return dispatch.call_method(state, callee.receiver, callee.name, arguments)
    if type(callee) is Library:
        return dispatch.call_function(state, callee.name, arguments)
    if type(callee) is Function:
        return call_decorated(state, callee, arguments) or _call_function(state, callee, arguments)
    if type(callee) is Instance:
        return _call_instance(state, callee, arguments)
    if type(callee) is Class:
        return instantiate(state, callee, arguments)
    if type(callee) is OneOf:
        return _call_any(state, [option for option in callee.options if option != NONE], arguments)
    if type(callee) is Autocast and arguments.args:  # as a decorator
        return Partial(arguments.args[0], [], {}, callee)
    if type(callee) is Partial:
        args, keywords = [*callee.args, *arguments.args], callee.keywords | arguments.keywords
        outer = state.autocast
        state.set_autocast(entered(outer, callee.autocast or NONE))
        result = call(state, callee.function, arguments._replace(args=args, keywords=keywords))
        state.set_autocast(outer)
        return result
    return dispatch.call_unknown(state, callee, arguments)


def _call_any(state: State, callees: list[Value], arguments: Call) -> Value:
    if len({id(getattr(callee, "receiver", None)) for callee in callees}) == len(callees):
        # One method of whichever object it is: on each path, the object that is in use gets the call.
        return join_all([call(state, callee, arguments) for callee in callees])
    results: list[Value] = []

    def call_one(callee: Value) -> Exit:
        results.append(call(state, callee, arguments))
        return None

    state.merge([state.attempt(partial(call_one, callee))[1] for callee in callees])
    return join_all(results)


def instantiate(state: State, kind: Class, arguments: Call) -> Instance:
    order = lineage(state, kind)
    bases = [base.name for base in order if type(base) is Library]
    library = next((name for name in bases if name != "torch.nn.Module" and not name.startswith(_MIXINS)), "")
    instance = state.new_instance(arguments.node, library, is_module(state, kind), kind)
    if state.supposed_training is not None and instance.is_module:
        instance.attributes["training"] = Const(state.supposed_training)
    initialiser = method(state, instance, "__init__", None)
    if state.is_local and instance.is_module and _modules_at_work(state) >= MAX_LOCAL_MODULE_DEPTH:
        return instance  # it lies too deep to be run
    if type(initialiser) is Function:
        _call_function(state, initialiser, arguments)
    elif fields := list(_fields(order)):
        _set_fields(state, instance, fields, arguments)
    else:
        dispatch.call_method(state, Super(instance, kind), "__init__", arguments)
    return instance


def _modules_at_work(state: State) -> int:
    """Returns how many modules are being built or run."""
    modules = set()
    frame: Frame | None = state.frame
    while frame:
        if frame.function and type(receiver := frame.function.receiver) is Instance and receiver.is_module:
            modules.add(receiver)
        frame = frame.caller
    return len(modules)


def is_module(state: State, kind: Class) -> bool:
    """Whether it is a torch module. A class whose bases are out of view counts if it has a `forward`."""
    order = lineage(state, kind)
    if any(type(base) is Library and is_module_class(base.name) for base in order):
        return True
    classes = [base.node for base in order if type(base) is Class]
    has_forward = any(getattr(member, "name", "") == "forward" for node in classes for member in node.body)
    return has_forward and bool(classes[-1].bases) and not any("Function" in last_name(b) for b in classes[-1].bases)


def _fields(order: list[Class | Library]) -> Iterator[str]:
    """The fields of a dataclass, named tuple or the like."""
    for kind in reversed(order):
        if type(kind) is Class:
            annotated = (statement for statement in kind.node.body if isinstance(statement, ast.AnnAssign))
            yield from (statement.target.id for statement in annotated if isinstance(statement.target, ast.Name))


def _set_fields(state: State, instance: Instance, fields: list[str], arguments: Call) -> None:
    given = dict(zip(dict.fromkeys(fields), arguments.args, strict=False)) | arguments.keywords
    if arguments.is_open:
        given = {name: unknown_argument(name, state.attribute(instance, name)) for name in fields} | given
    instance.attributes |= given
    if type(finish := method(state, instance, "__post_init__", None)) is Function:
        _call_function(state, finish, Call(None))


def _call_instance(state: State, instance: Instance, arguments: Call) -> Value:
    own = method(state, instance, "__call__", None)
    if type(own) is not Function:
        own = method(state, instance, "forward", None)
    if type(own) is Method:
        if instance.library:
            note_callee(state, Library(instance.library), arguments.node)
        return call_layer(state, instance, arguments)
    return call(state, own, arguments)


def _call_function(state: State, function: Function, arguments: Call) -> Value:
    receiver = function.receiver
    is_outside = not (state.running and state.running[-1][0] is receiver)
    if type(receiver) is Instance and receiver.is_module and is_outside and not _sets_up(function):
        return run_module(state, receiver, arguments, function.node, lambda given: _enter(state, function, given))
    return _enter(state, function, arguments)


def _sets_up(function: Function) -> bool:
    return getattr(function.node, "name", "").startswith(("__init__", "_init", "init_", "reset_", "convert_", "half"))


def _enter(state: State, function: Function, arguments: Call) -> Value:
    if is_too_deep(state, function) or is_beside_the_point(state, function, arguments):
        return _left_out(state, function, arguments)
    follow = partial(unless_glue, state, function, arguments, partial(_run_body, state, function, arguments))
    return unless_repeated(state, function, arguments, follow)


def _run_body(state: State, function: Function, arguments: Call) -> Value:
    caller, node, module = state.frame, function.node, function.scope.module
    state.recording.reached.add(EntryPoint(module.path, node.lineno))
    call_site = state.place(arguments.node) if arguments.node else None
    scope = Scope(module, function.scope, bind(state, function, arguments))
    is_half = (
        caller.call_context.autocast is not None
        or (type(function.receiver) is Instance and weights_of(function.receiver).dtype == "fp16")
        or any(type(value) is Tensor and value.dtype == "fp16" for value in scope.names.values())
    )
    state.call_counts[node, is_half] += 1
    if state.steps > _STEPS_OF_A_LONG_RUN and state.call_counts[node, is_half] > _CALLS_ON_A_LONG_RUN:
        return _left_out(state, function, arguments)
    if state.call_counts[node, is_half] <= MAX_SNAPSHOTS:
        save_snapshot(state, function, arguments)
    calls = (*caller.call_context.calls, call_site) if call_site else caller.call_context.calls
    frame = state.frame = Frame(scope, CallContext(caller.call_context.autocast, calls, is_half), function, caller)
    outer = state.modes
    block: Block | None = None
    answered, mentions = len(state.flags), state.fp16_mentions
    if isinstance(node, ast.Lambda):
        frame.results.append(state.evaluate(node.body))
    else:
        state.records_gradients &= not any(last_name(decorator) in NO_GRADIENTS for decorator in node.decorator_list)
        for decorator in decorators(state, function):
            block = block or Block(state)
            block.enter(decorator)
        if state.execute(node.body) is None:
            frame.results.append(NONE)
        elif state.autocast and not frame.results:
            unseen.note_abstract_call(state, node, arguments)
    if frame.early_exits:
        state.merge([{}, *(changes for _, changes in frame.early_exits)])
        if state.fp16_mentions == mentions:  # what `if not flash: return` taught holds only inside the function
            for question in list(state.flags)[answered:]:
                state.write(state.flags, question, Unknown())
    if block:
        block.leave()
    state.frame, state.records_gradients = caller, outer.records_gradients
    if frame.yields:  # none of it has run yet
        state.autocast, state.last_switch = outer.autocast, outer.last_switch
        switches = tuple(modes.switches_since(outer) for modes in frame.modes_at_yields)
        result: Value = ListValue(frame.yields, False, switches)
    else:
        if state.autocast is not outer.autocast:  # it was switched by hand, which outlasts the function
            state.set_autocast(state.autocast)
        result = join_all(frame.results)
    if frame.has_cast and (tensor := as_tensor(result)) and tensor.casts:
        caller.has_cast = True
    return result


def _left_out(state: State, function: Function, arguments: Call) -> Value:
    """Returns the likeliest result of a call that is not followed, and notes the module whose parts it may run."""
    given = (function.receiver, *(getattr(value, "receiver", value) for value in arguments.args))
    for module in given if state.running and not state.audit else ():
        if type(module) is Instance and module.is_module:
            state.has_lost_track = True
            if state.autocast and state.autocast.origin:
                state.cut_short.setdefault(module, state.autocast)
    return unknown_result(state, arguments)


def note_callee(state: State, callee: Value, node: ast.expr | None) -> None:
    name: str | EntryPoint
    if type(callee) is Function:
        name = EntryPoint(callee.scope.module.path, callee.node.lineno)
    elif type(callee) is Library:
        name = callee.name
    elif type(callee) is Method and type(callee.receiver) is Tensor:
        name = f"torch.Tensor.{callee.name}"
    elif type(callee) is Method and type(callee.receiver) is Instance:
        name = f"{callee.receiver.library or 'torch.nn.Module'}.{callee.name}"
    else:
        return
    if node is not None:
        state.recording.callees.setdefault(state.place(node), name)
