"""Keeps the state in which a function of an open file was entered, to follow it again alone once it is edited."""

import ast
from collections import Counter
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from firstfault_engine.analysis.flow.core.cooperative import Pause
from firstfault_engine.analysis.flow.core.recording import FunctionName, Recording
from firstfault_engine.analysis.flow.core.state import Call, Frame, State
from firstfault_engine.analysis.flow.core.values import Class, Function, Scope
from firstfault_engine.analysis.module import FunctionNode, Module

MAX_SNAPSHOTS = 2  # kept of one function on one run: with fp16, and as many without
_NO_RECORDING = Recording()


class CallSnapshot(NamedTuple):
    """The state and the arguments with which a function was entered.

    Its objects are shared with the run, so they are as it left them, which is nearly always as it found them.
    """

    state: State
    function: Function
    arguments: Call


def save_snapshot(state: State, function: Function, arguments: Call) -> None:
    node, scope = function.node, function.scope
    if scope.outer or isinstance(node, ast.Lambda) or not state.workspace.is_unsaved(scope.module.path):
        return
    name = FunctionName(scope.module.path, function.owner.node.name if function.owner else "", node.name)
    state.recording.snapshots.setdefault(name, []).append(CallSnapshot(_copy(state), function, arguments))


def rerun(snapshot: CallSnapshot, module: Module, node: FunctionNode, pause: Pause) -> Recording:
    """Follows `node`, the new version of the snapshot's function. It ends early if `pause` raises."""
    state, function = _copy(snapshot.state), snapshot.function
    state.start_over(Recording(), pause)
    _adopt(function.scope, module)

    def run() -> None:
        state.call(replace(function, node=node, is_bare=True), snapshot.arguments)

    try:
        state.attempt(run)  # undone, for the next edit
    except Exception:  # out of steps, or the old state does not fit the new code; a full run follows in any case
        state.recording.is_complete = False
    return state.recording


def _copy(state: State) -> State:
    snapshot = copy(state)
    snapshot.recording = _NO_RECORDING  # its own holds the snapshot, which would make a cycle
    snapshot.frame = Frame(state.frame.scope, state.frame.call_context)
    snapshot.running, snapshot.flags = list(state.running), dict(state.flags)
    snapshot.results_of_modules, snapshot.call_counts, snapshot.glue, snapshot.repeats = {}, Counter(), {}, {}
    return snapshot


def _adopt(scope: Scope, module: Module) -> None:
    """Points a file's classes and functions at their new definitions."""
    scope.module = module
    classes = {node.name: node for node in module.tree.body if isinstance(node, ast.ClassDef)}
    functions = {node.name: node for node in module.tree.body if isinstance(node, FunctionNode)}
    for name, value in scope.names.items():
        if type(value) is Function and value.scope is scope:
            value.node = functions.get(name, value.node)
        elif type(value) is Class and value.scope is scope and classes.get(name, value.node) is not value.node:
            value.node = classes[name]
            for method in [key for key, member in value.attributes.items() if type(member) is Function]:
                del value.attributes[method]
