"""Remembers the user's lines that built each module, which no traceback shows."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import weakref
from types import FunctionType, ModuleType
from typing import Any

from firstfault_probe.crash.frames import Data, Site, place, running_sites
from firstfault_probe.patching import Undo

MAX_SETSTATE_CALLS = 8  # of subclasses and wrappers, between `copy` and ours

_RECONSTRUCT = vars(copy)["_reconstruct"].__code__
# By id, as a module may define equality. Nothing is stored on the module, where it would be pickled.
_built: dict[int, tuple[weakref.ref[Any], list[Site]]] = {}


def watch_construction(torch: ModuleType) -> Undo:
    """A module's place is where it first registers something, or is itself registered. A copy has its original's.

    Unlike a wrapper around `Module.__init__`, torch's hooks for that never stand in a traceback.
    """
    is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling

    def on_tensor(module: Any, name: str, tensor: Any) -> None:
        # The compiler traces this too, and must find nothing to break its graph.
        if not (is_compiling() or is_replica(module)):
            _note(module)

    def on_child(module: Any, name: str, child: Any) -> None:
        if not (is_compiling() or is_replica(module)):
            _note(module)
            _note(child)

    set_state = torch.nn.Module.__setstate__

    @functools.wraps(set_state)
    def __setstate__(module: Any, state: Any) -> None:
        """A copy's sizes were chosen where its original was built. Only `copy`'s own frame knows which that is.

        It calls no helper, which the compiler would trace by itself, past the check.
        """
        set_state(module, state)
        if is_compiling():
            return
        with contextlib.suppress(Exception):  # an unpickled module, or the copy of one
            frames = map(sys._getframe, range(MAX_SETSTATE_CALLS))
            while (frame := next(frames)).f_code is not _RECONSTRUCT:
                pass
            key, names = id(module), frame.f_locals
            if names["y"] is module:
                _built[key] = weakref.ref(module, functools.partial(_built.pop, key)), _built[id(names["x"])][1]

    torch.nn.Module.__setstate__ = __setstate__
    hooks = torch.nn.modules.module
    handles = [
        hooks.register_module_parameter_registration_hook(on_tensor),
        hooks.register_module_buffer_registration_hook(on_tensor),
        hooks.register_module_module_registration_hook(on_child),
    ]

    def undo() -> None:
        for handle in handles:
            handle.remove()
        if torch.nn.Module.__setstate__ is __setstate__:  # The compiler wraps it too.
            torch.nn.Module.__setstate__ = set_state

    return undo


def is_replica(module: Any) -> bool:
    """Whether it is one of the copies that DataParallel makes of every module in every step."""
    return "_is_replica" in vars(module)


def are_copies(one: Any, other: Any) -> bool:
    """Whether one module was copied from the other, or both from a third."""
    first, second = _built.get(id(one)), _built.get(id(other))
    return first is not None and second is not None and one is not other and first[1] is second[1]


def built_modules() -> list[Any]:
    """The modules that are alive, of those whose making was seen."""
    return [module for reference, _ in list(_built.values()) if (module := reference()) is not None]


def built_at(module: Any) -> list[Data]:
    return [place(*site) for site in built_sites(module)]


def built_sites(module: Any) -> list[Site]:
    """The user's frames when it was made, outermost first, without those of its own constructor."""
    sites = list(_built[id(module)][1]) if id(module) in _built else []
    functions = (each for kind in type(module).__mro__ for each in vars(kind).values() if type(each) is FunctionType)
    own = {getattr(each, "__wrapped__", each).__code__ for each in functions if _has_code(each)}
    while sites and sites[-1][0] in own:
        own.remove(sites.pop()[0])  # A second frame of it is that of a parent of the same class.
    return sites


def _has_code(function: FunctionType) -> bool:
    return type(getattr(function, "__wrapped__", function)) is FunctionType


def _note(module: Any) -> None:
    key = id(module)
    if key not in _built and module is not None:
        with contextlib.suppress(Exception):
            _built[key] = weakref.ref(module, functools.partial(_built.pop, key)), running_sites()
