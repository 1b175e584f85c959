"""Follows one entry point to its end, and records what it sees."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.call_stack import with_room_to_recurse
from firstfault_engine.analysis.flow import attributes, calls, expressions, names, statements
from firstfault_engine.analysis.flow.core.cooperative import Pause
from firstfault_engine.analysis.flow.core.ledger import Audit
from firstfault_engine.analysis.flow.core.recording import EntryPoint, Recording, UnseenModel
from firstfault_engine.analysis.flow.core.state import Call, OutOfSteps, State
from firstfault_engine.analysis.flow.core.values import (
    ANY_DTYPE,
    AUTOCAST,
    FP32,
    HALVED,
    HAS_RUN,
    Autocast,
    Class,
    Const,
    DType,
    Function,
    Instance,
    Library,
    Scope,
    Unknown,
    Value,
    constants,
    options,
    weights_of,
)
from firstfault_engine.analysis.flow.names import global_value, set_up
from firstfault_engine.analysis.flow.script_wrappers import wrappers_covered
from firstfault_engine.analysis.flow.stubs import optimizers, unseen
from firstfault_engine.analysis.flow.stubs.casts import descendants
from firstfault_engine.analysis.flow.stubs.trainers import ONLY_OFFERED
from firstfault_engine.analysis.layout import is_test
from firstfault_engine.analysis.module import FunctionNode, Module
from firstfault_engine.analysis.precision import Origin, Place
from firstfault_engine.analysis.workspace import Workspace

_MODES = (HALVED, "training")  # attributes that the analysis sets
_STEP_BUDGET_OF_SCRIPTS = 10_000
_STEP_BUDGET_OF_LIBRARIES = 500

Definitions = Sequence[FunctionNode | ast.ClassDef]  # a function, after the definitions that it is nested in


class Start(NamedTuple):
    """A function that a model out of view is supposed to run."""

    module: Module
    definitions: tuple[FunctionNode | ast.ClassDef, ...]
    name: str  # of its class, or its own
    takes_activations: bool  # it is handed what layers give, where a whole model is handed data


class Interpreter(State):
    evaluate = expressions.evaluate
    execute = statements.execute
    assign = statements.assign
    call = calls.call
    attribute = attributes.attribute
    method = attributes.method
    resolve = names.resolved
    lineage = attributes.lineage

    def suppose_instance(self, kind: Class) -> Instance:
        """Returns an instance as an unseen user would make it: with any arguments and, for a module, in any dtype."""
        outer = self.supposed_weights
        if calls.is_module(self, kind):
            self.supposed_weights = outer or ANY_DTYPE
        instance = calls.instantiate(self, kind, Call(None, is_open=True))
        self.supposed_weights = outer
        return instance


def follow(
    workspace: Workspace, module: Module, definitions: Definitions, is_script: bool, recording: Recording, pause: Pause
) -> None:
    """Follows a file's own statements, or one of its functions as if something out of view had called it."""
    instances: list[Instance] = []  # shared by both passes, so that their numbers stay apart in the recording
    recording.is_of_library = not is_script
    # What a test does in fp32 proves nothing.
    for avoids_fp16_branches in (False,) if is_test(module.path, workspace.project) else (False, True):
        state = Interpreter(workspace, Scope(module), recording)
        state.instances, state.avoids_fp16_branches = instances, avoids_fp16_branches
        state.is_library, state.pause = not is_script, pause
        state.step_budget = _STEP_BUDGET_OF_SCRIPTS if is_script else _STEP_BUDGET_OF_LIBRARIES
        _run(state, definitions)
        if not (state.has_left_out_a_branch and recording.is_complete and (is_script or recording.sources)):
            break
    if is_script:
        recording.reached |= wrappers_covered(module, definitions[-1].lineno if definitions else 0, recording)


def follow_for_audit(
    workspace: Workspace, module: Module, definitions: Definitions, audit: Audit, pause: Pause
) -> bool:
    """Follows an entry point with the branches that bring in 16 bits, and without. Says whether it got to the end."""
    recording = Recording()
    for avoids_fp16_branches in (False, True):
        state = Interpreter(workspace, Scope(module), recording)
        audit.arrays.clear()
        state.audit, state.avoids_fp16_branches = audit, avoids_fp16_branches
        state.step_budget, state.pause = _STEP_BUDGET_OF_SCRIPTS, pause
        _run(state, definitions)
        if not (state.has_left_out_a_branch and recording.is_complete):
            break
    return recording.is_complete


def follow_locally(
    workspace: Workspace, module: Module, definitions: Definitions, assume_fp16: bool, pause: Pause, is_draft: bool
) -> Recording:
    """Follows code that no entry point of the project reaches, only as far as is needed to judge that code."""
    state = _local_state(workspace, module, module.path, pause)
    state.is_draft = is_draft
    state.supposed_weights = ANY_DTYPE
    if assume_fp16:
        line = definitions[0].lineno if definitions else 1
        origin = Origin("assumed", Place(module.path, (line, 0, line, 0)), "taken to be fp16, as assume-fp16 asks")
        state.supposed_weights = DType("fp16", origin)
    _run(state, definitions)
    return state.recording


def follow_supposed(workspace: Workspace, start: Start, model: UnseenModel, asked: Path, pause: Pause) -> Recording:
    """Follows a function as if it were a part of a model that runs out of view, under the same autocast or cast."""
    state = _local_state(workspace, start.module, asked, pause)
    message = f"supposed: the model that runs in {model.dtype} here is out of view, and {start.name} may be part of it"
    narrow = DType(model.dtype, Origin("assumed", model.place, message, model.origin, is_bf16=model.dtype == "bf16"))
    state.supposed_model, state.supposed_weights = narrow, FP32 if model.is_autocast else narrow
    state.supposed_training = None if model.is_trained and not model.is_only_trained else model.is_trained
    if model.is_autocast:
        state.supposed_inputs = narrow if start.takes_activations else FP32
    _run(state, start.definitions, Autocast(narrow.dtype, narrow.origin) if model.is_autocast else None)
    return state.recording


def look_up_callee(workspace: Workspace, module: Module, call: ast.Call, pause: Pause) -> tuple[Recording, bool]:
    """Returns a recording of a call's callee, and whether its name alone has settled that. No function is followed.

    The name must start with a global, or be that of a method of the class around it.
    """
    state = _local_state(workspace, module, module.path, pause)
    scope, owner = state.frame.scope, module.class_of(call)
    callee: Value | None = None
    with suppress(OutOfSteps, RecursionError):
        match call.func:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if owner and module.parent(owner) is module.tree:
                if name not in module.assigned_attributes:
                    callee = attributes.plain_method(state, Class(owner, scope), name)
            case ast.Name() | ast.Attribute() if module.is_global(call.func):
                callee = state.evaluate(call.func)
    if callee is not None:
        calls.note_callee(state, callee, call)
    return state.recording, type(callee) in (Function, Class, Library)


def _local_state(workspace: Workspace, module: Module, asked: Path, pause: Pause) -> Interpreter:
    state = Interpreter(workspace, Scope(module), Recording(read={module.path}))
    state.is_local = state.is_library = True
    state.step_budget, state.pause, state.asked_file = _STEP_BUDGET_OF_LIBRARIES, pause, asked
    return state


@with_room_to_recurse
def _run(state: Interpreter, definitions: Definitions, autocast: Autocast | None = None) -> None:
    try:
        if definitions:
            _call_definition(state, definitions, autocast)
        else:
            _run_file(state)
        if not state.is_local:
            _run_what_was_prepared(state)
    except (OutOfSteps, RecursionError):
        state.recording.is_complete = False
        _note_what_was_cut_off(state)
    state.recording.steps += state.steps


def _run_file(state: Interpreter) -> None:
    scope = state.frame.scope
    scope.names["__name__"] = Const("__main__")
    state.executed.update(scope.module.tree.body)
    state.recording.reached.add(EntryPoint(scope.module.path, 0))
    for statement in scope.module.tree.body:
        if state.execute([statement]) and not scope.module.cell_starts:  # a notebook goes on after an error
            break


def _call_definition(state: Interpreter, definitions: Definitions, autocast: Autocast | None) -> None:
    scope = state.frame.scope
    set_up(state, scope)
    *outer, function = definitions
    assert not isinstance(function, ast.ClassDef)
    if not outer or not isinstance(outer[-1], ast.ClassDef):
        state.set_autocast(autocast)
        state.call(Function(function, scope), Call(None, is_open=True))
        return
    known = options(global_value(state, scope, outer[-1].name) or Unknown())
    kind = next((kind for kind in known if type(kind) is Class and kind.node is outer[-1]), Class(outer[-1], scope))
    instance = state.suppose_instance(kind)
    if state.is_local:
        _forget_switches(state, instance)
    if function.name != "__init__":
        prepared = len(state.halved)
        state.set_autocast(autocast or state.autocast)
        state.call(attributes.bound(state, Function(function, scope, kind), instance), Call(None, is_open=True))
        if instance.is_module:  # a model that merely offers to halve itself is not yet in fp16
            del state.halved[prepared:]


def _forget_switches(state: Interpreter, instance: Instance) -> None:
    """Users set these after construction, as in `layer.gradient_checkpointing = True`.

    The user of a supposed model is the project, so what that never sets otherwise stays.
    """
    mentions, set_again = state.workspace.mentions, state.frame.scope.module.reassigned_attributes
    for name, value in instance.attributes.items():
        if type(value) is Const and (value.value is None or type(value.value) is bool) and name not in _MODES:
            may_stay = state.supposed_model and value.value is not None and name not in set_again
            writes = f".{name} ="
            texts = map(mentions.text, mentions.watched_files_with(writes) if may_stay else ())
            if not may_stay or any(text.count(writes) > text.count(f"self{writes}") for text in texts):
                instance.attributes[name] = Unknown(name)


def _run_what_was_prepared(state: Interpreter) -> None:
    """Supposes the uses that are out of view: a model that is left in fp16 is called, and an optimizer takes a step."""
    for model in dict.fromkeys(state.halved):
        has_run = any(HAS_RUN in part.attributes for part in descendants(model))
        if not has_run and (_awaits_call(model) or AUTOCAST in model.attributes):
            state.call(model, Call(None, is_open=True))
        if state.has_lost_track:
            state.running = [(model, ())]
            for part in descendants(model):
                if part.kind and _awaits_call(part) and HAS_RUN not in part.attributes:
                    state.call(part, Call(None, is_open=True))
            state.running = []
    for module, autocast in list(state.cut_short.items()):
        _run_parts_not_reached(state, module, autocast)
    for instance in state.instances:
        if optimizers.PARAMETERS in instance.attributes and HAS_RUN not in instance.attributes:
            optimizers.step(state, instance, None)


def _run_parts_not_reached(state: Interpreter, module: Instance, autocast: Autocast) -> None:
    """Runs, under the same autocast, each kind of layer in a module that was not followed to its end."""
    assert autocast.origin
    for part in descendants(module):
        forward = state.method(part, "forward")
        entry = EntryPoint(forward.scope.module.path, forward.node.lineno) if type(forward) is Function else None
        if entry and entry not in state.recording.reached:
            message = "supposed: the model was not followed to its end, and is taken to run the layer that is made here"
            origin = Origin("assumed", part.made_at, message, autocast.origin, is_bf16=autocast.origin.is_bf16)
            state.set_autocast(autocast._replace(origin=origin))
            state.call(part, Call(None, is_open=True))
    state.set_autocast(None)


def _note_what_was_cut_off(state: Interpreter) -> None:
    """Notes the 16 bits in which a run that was given up had got to a model: the rest of that is out of view."""
    if state.running:
        unseen.note(state, state.autocast, None)
    for trainer in (each for each in state.instances if ONLY_OFFERED not in each.attributes):
        unseen.note(state, trainer.attributes.get(AUTOCAST), None)
    for model in filter(_awaits_call, dict.fromkeys(state.halved)):
        if model.kind:
            unseen.note(state, weights_of(model), None)


def _awaits_call(module: Instance) -> bool:
    return True in constants(module.attributes.get(HALVED))
