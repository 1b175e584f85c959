"""Follows the values of some weights through one step, to find the line where they leave the autograd graph.

An unused head also gets no gradient. What marks a cut is that the values still reach the loss.
"""

from __future__ import annotations

import ast
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firstfault_probe.crash.frames import Site, running_sites
from firstfault_probe.identity import ById
from firstfault_probe.tensors import all_tensors_in
from firstfault_probe.training import source, taps

LEAVING = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}
FLAT = {"round", "floor", "ceil", "trunc", "sign", "heaviside"}  # Their gradient is zero.
NO_GRAD = "no_grad"
_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_NOT_VALUES = {"grad", "_grad", "grad_fn", "_base", "backward", "register_hook"}


class Cut(NamedTuple):
    site: Site
    how: str


class Taint(NamedTuple):
    weights: frozenset[int] = frozenset()  # by id, those that the graph still leads to
    cuts: frozenset[Cut] = frozenset()


class Tracer(TorchFunctionMode):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.behind: dict[Cut, set[int]] = {}  # the weights whose values passed each cut
        self.in_loss: list[frozenset[Cut]] = []  # for each backward pass
        self.is_done = False
        self._taints: ById[Taint] = ById()
        self._outside: dict[Site, set[Cut]] = {}  # the lines that read a value which has left torch
        for weight in weights:
            self._taints[weight] = Taint(frozenset([id(weight)]))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = _with_dropped_arguments(func, args, kwargs or {})
        try:
            result = func(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # drops this frame
            raise
        if not (self.is_done or taps.is_compiling()):
            with torch._C.DisableTorchFunction():
                taps.safely(self._follow, func, args, kwargs, result)
        return result

    def enter(self) -> None:
        if not torch._C._len_torch_function_stack():  # Another's mode would be left out of turn.
            torch._C._push_on_torch_function_stack(self)

    def leave(self) -> bool:
        """Return whether it was on the stack. Within a call that it handles, it is not."""
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                torch._C._push_on_torch_function_stack(mode)
        return any(mode is self for mode in modes)

    def note_loss(self, roots: list[Tensor]) -> None:
        cuts = {cut for root in roots if (taint := self._taints.get(root)) for cut in taint.cuts}
        self.in_loss.append(frozenset(cuts))

    def _follow(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _NOT_VALUES or name.startswith("new_") or name.endswith("_like"):
            return
        if name == "detach" and isinstance(args[0], torch.nn.Parameter):  # how one weight is held fixed
            return
        inputs = all_tensors_in(args[:1] if name == "to" or name.endswith("_as") else [args, kwargs])
        taints = [taint for each in inputs if (taint := self._taints.get(each))]
        weights = frozenset().union(*(taint.weights for taint in taints))
        cuts = frozenset().union(*(taint.cuts for taint in taints))
        if name in LEAVING:
            self._leave_torch(name, weights, cuts)
            return
        if self._outside and _may_take_numbers(args, inputs):
            cuts = cuts.union(*(self._outside.get(site, ()) for site in running_sites()))
        for output in all_tensors_in(args[0] if name == "__setitem__" else result) if weights or cuts else ():
            is_unchanged = any(output is each for each in inputs) and not name.endswith("_")
            is_connected = output.grad_fn is not None and name.rstrip("_") not in FLAT
            if is_unchanged or is_connected or not weights:
                self._taints[output] = Taint(weights, cuts)
            elif not (isinstance(output, torch.nn.Parameter) and output.requires_grad):  # an update by hand
                self._taints[output] = Taint(cuts=cuts | self._cut(name, weights))

    def _cut(self, how: str, weights: frozenset[int]) -> frozenset[Cut]:
        sites = running_sites()
        if not (weights and sites):
            return frozenset()
        site = sites[-1] if torch.is_grad_enabled() or how in LEAVING else _switch_among(sites)
        if site is None:  # A library has switched gradients off, as a reentrant checkpoint does.
            return frozenset()
        cut = Cut(site, how if torch.is_grad_enabled() or how in LEAVING else NO_GRAD)
        self.behind.setdefault(cut, set()).update(weights)
        return frozenset([cut])

    def _leave_torch(self, how: str, weights: frozenset[int], cuts: frozenset[Cut]) -> None:
        """Numbers and arrays cannot be followed, so the variables that hold them are."""
        cuts |= self._cut(how, weights)
        for site in reversed(running_sites() if cuts else []):
            readers = _readers(site)
            for statement in readers:
                for line in range(statement.lineno, (statement.end_lineno or 0) + 1):
                    self._outside.setdefault((site[0], line), set()).update(cuts)
            is_returned = any(isinstance(each, ast.Return) and not _is_bundle(each.value) for each in readers)
            if not (is_returned or site[0].co_name.endswith(("comp>", "expr>"))):
                return


def _with_dropped_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add the arguments that torch's function was given and has not passed on, as `l1_loss` does not its `weight`."""
    code: Any = getattr(func, "__code__", None)
    frame = sys._getframe(2).f_back if code and sys._getframe(2).f_code.co_name == "handle_torch_function" else None
    if frame is None or frame.f_code is not code:
        return kwargs
    names = code.co_varnames[min(len(args), code.co_argcount) : code.co_argcount + code.co_kwonlyargcount]
    return {name: frame.f_locals[name] for name in names if name not in kwargs} | kwargs


def _may_take_numbers(args: tuple[Any, ...], inputs: list[Tensor]) -> bool:
    return any(type(each) is float for each in args) or all(each.grad_fn is None for each in inputs)


def _is_bundle(value: ast.AST | None) -> bool:
    return isinstance(value, (ast.Tuple, ast.Dict))


def _readers(site: Site) -> list[ast.stmt]:
    """The site's statement, and the later ones in its function that use its result, directly or not."""
    own = source.statement_at(site)
    names: set[str] = set()
    readers = []
    for each in itertools.dropwhile(lambda each: each is not own, source.statements_beside(site)):
        statement, targets = each.node, set(each.bound)
        value = getattr(statement, "value", None)
        if value is None:
            continue
        if each is own or names & source.names_in(value):
            readers.append(statement)
            names |= targets if len(targets) == 1 else set()  # Of several, any may be the one that takes the value.
            if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr == "append":
                names.add(ast.unparse(value.func.value))
        elif not isinstance(statement, ast.AugAssign):
            names -= targets
    return readers


def _switch_among(sites: list[Site]) -> Site | None:
    """The line of the innermost block or decorator that switches gradients off."""
    for site in reversed(sites):
        around = source.enclosing(site)
        decorators = [one for each in around[-1:] for one in getattr(each.scope, "decorator_list", ())]
        blocks = [item.context_expr for each in around for item in getattr(each.node, "items", ())]
        for switch in reversed(decorators + blocks):
            if any(word in ast.unparse(switch) for word in _SWITCHES):
                return site[0], switch.lineno
    return None
