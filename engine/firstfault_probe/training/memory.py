"""Checks that the user's variables do not keep more with each step, and finds the line that adds to them."""

from __future__ import annotations

import ast
import itertools
import os
import re
import sys
import time
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from firstfault_probe.crash.frames import Site, calls_of
from firstfault_probe.crash.memory import Ledger, is_of_users_class
from firstfault_probe.crash.objects import is_a, is_module, is_tensor, length, members, registered, stored
from firstfault_probe.crash.observations import size_text
from firstfault_probe.files import is_users
from firstfault_probe.training import source
from firstfault_probe.training.graph import leaves_of, nodes_under
from firstfault_probe.training.loop import Loop, Observer, is_sparse

CHECKS = GRAPHS, TENSORS = "graphs-kept", "tensors-kept"
FIRST_LOOKS = (4, 8, 12)  # steps, and then the sparse ones
MAX_SECONDS = 0.1  # for one look
MAX_KEYS = 32  # of a dictionary that is looked at by key
MAX_MEASURED = 8  # of the newest tensors in a container
NODE_BYTES = 600  # about what a node of the graph takes without its saved tensors
FULL_SHARE = 0.25  # of a device's memory, from which tensors without a graph are worth a word
_NOT_FIELDS = ("_parameters", "_modules", "_buffers")
_ADDERS = ("append", "extend", "add", "insert", "update", "appendleft")


class _Look(NamedTuple):
    step: int
    time: float
    length: int  # of tensors, or of a single tensor's nodes
    oldest: int  # the same for as long as nothing is let go
    size: float | None  # in bytes


class _Holder(NamedTuple):
    name: str
    value: Any
    owner: Any  # the object whose field it is


class Memory(Observer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._looks: dict[str, _Look] = {}
        self._is_told = False

    def after_step(self, optimizer: Optimizer) -> None:
        self._look(self.loop.steps + 1)

    def after_backward(self) -> None:
        if not (self.loop.steps or self.loop.passes < 64):  # updates by hand, or a long accumulation
            self._look(self.loop.passes + 1)

    def _look(self, step: int) -> None:
        if not (step in FIRST_LOOKS or is_sparse(step)) or self._is_told or not any(map(self.findings.wants, CHECKS)):
            return
        earlier, self._looks = self._looks, {}
        growing = []
        holders, codes = _holders()
        deadline = time.process_time() + MAX_SECONDS
        # Containers first, as they are quick, and then the tensors from the smallest, as sums are.
        for holder in sorted(holders, key=lambda each: each.value.numel() if type(each.value) is Tensor else 0):
            before = earlier.get(holder.name)
            if time.process_time() < deadline and (look := _measure(holder.value, step, before)):
                self._looks[holder.name] = look
                if before and before.size and look.size and self._is_harmful(holder.value, look.size):
                    growing.append(((look.size - before.size) / (step - before.step), holder, before))
        if growing:
            self._tell(*max(growing, key=lambda each: each[0]), codes)

    def _is_harmful(self, value: Any, size: float) -> bool:
        """A graph is of no use once the weights have changed. Plain tensors may be a replay buffer or a cache."""
        tensor = _newest(value)[0]
        if tensor.grad_fn is not None:
            return self.findings.wants(GRAPHS)
        free = _free_memory(tensor.device)
        return free is not None and size > FULL_SHARE * (free + size) and self.findings.wants(TENSORS)

    def _tell(self, slope: float, holder: _Holder, first: _Look, codes: list[CodeType]) -> None:
        last, slope = self._looks[holder.name], max(slope, NODE_BYTES)
        tensors = _newest(holder.value)
        has_graph = tensors[0].grad_fn is not None
        # After a backward pass only a graph's nodes are left, and they are never on a GPU.
        in_tensors, in_nodes = _sizes_of(tensors)
        device = tensors[0].device if in_tensors > in_nodes else torch.device("cpu")
        what = "each step's autograd graph" if has_graph else "tensors from each step"
        summary = f"`{holder.name}` keeps {what}, so memory grows by about {size_text(slope)} a step."
        if (free := _free_memory(device)) is not None:
            steps = free / slope
            seconds = steps * (last.time - first.time) / (last.step - first.step)
            summary += (
                f" At that rate it is full after {float(f'{steps:.2g}'):,.0f} more steps, in {_duration(seconds)}."
            )
        self._is_told = True
        origin = _keeping_line(holder, codes)
        check = GRAPHS if has_graph else TENSORS
        self.findings.tell(check, summary, origin=origin, step=last.step, holder=holder.name)


def _holders() -> tuple[list[_Holder], list[CodeType]]:
    """What the user's running functions can reach, and the code of these and of their files' other functions."""
    frames = []
    frame: Any = sys._getframe(1)
    while frame is not None:
        frames += [(frame, frame.f_lineno)] if is_users(frame.f_code.co_filename) else []
        frame = frame.f_back
    holders: dict[int, _Holder] = {}
    codes = []
    for call in calls_of(frames):
        codes.append(call.code)
        for name, value in [*call.locals.items(), *call.globals.items()]:
            if type(name) is str and not name.startswith("_") and id(value) not in holders:
                holders.update({id(each.value): each for each in _within(name, value) if id(each.value) not in holders})
                code = getattr(value, "__code__", None) if is_a(value, type(_holders)) else None
                codes += [code] if code and is_users(code.co_filename) else []
    return list(holders.values()), codes


def _within(name: str, value: Any, owner: Any = None, depth: int = 3) -> Iterator[_Holder]:
    yield _Holder(name, value, owner)
    if not depth or is_tensor(value) or is_a(value, type):
        return
    if is_a(value, dict) and len(value) <= MAX_KEYS:
        for key, each in members(value):
            if type(key) is str:
                yield from _within(f"{name}[{key!r}]", each, owner, depth - 1)
    elif is_module(value) or is_of_users_class(value):
        for key, each in {**stored(value), **registered(value, "_buffers")}.items():
            if key not in _NOT_FIELDS and not key.endswith(("_hooks", "_called", "_kwargs")):
                yield from _within(f"{name}.{key}", each, value, depth - 1)


def _tensors_in(item: Any) -> list[Tensor]:
    if is_tensor(item):
        return [item]
    return [each for _, each in itertools.islice(members(item), MAX_KEYS) if is_tensor(each)]


def _newest(value: Any) -> list[Tensor]:
    """Those with a graph first."""
    items = [value] if is_tensor(value) else itertools.islice(_items(value, backwards=True), MAX_MEASURED)
    return sorted((each for item in items for each in _tensors_in(item)), key=lambda each: each.grad_fn is None)


def _items(value: Any, backwards: bool = False) -> Iterator[Any]:
    if is_a(value, dict):
        return reversed(dict.values(value)) if backwards else iter(dict.values(value))
    if is_a(value, list):
        return list.__reversed__(value) if backwards else list.__iter__(value)
    return iter(())


def _measure(value: Any, step: int, before: _Look | None) -> _Look | None:
    """Only what has grown since the look before is given a size, which takes longer."""
    tensors = _newest(value)
    if not tensors or (is_tensor(value) and value.grad_fn is None):
        return None
    if is_tensor(value):
        nodes = nodes_under([value.grad_fn])
        count, oldest, measured = len(nodes), min(node._sequence_nr() for node in nodes), len(nodes)
    else:
        first = next(iter(_tensors_in(next(_items(value)))), None)
        oldest = first.grad_fn._sequence_nr() if first is not None and first.grad_fn is not None else id(first)
        count = length(value) or 0
        measured = min(count, MAX_MEASURED)
    has_grown = before is not None and before.oldest == oldest and before.length < count
    size = sum(_sizes_of(tensors)) * count / measured if has_grown else None
    return _Look(step, time.monotonic(), count, oldest, size)


def _sizes_of(tensors: list[Tensor]) -> tuple[int, int]:
    """The bytes that they keep alive in tensors, and in their graphs' nodes."""
    nodes = nodes_under(each.grad_fn for each in tensors)
    ledger = Ledger()
    ledger.book("weights", leaves_of(nodes))
    ledger.book("kept", tensors)
    return sum(sizes["kept", ""] for sizes in ledger.sizes.values()), NODE_BYTES * len(nodes)


def _free_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        reserved = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + reserved)
    if device.type == "cpu" and os.path.exists("/proc/meminfo"):
        with open("/proc/meminfo") as file:
            found = re.search(r"MemAvailable:\s*(\d+)", file.read())
        return int(found[1]) * 1024 if found else None
    return None


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"about {seconds / size:,.0f} {unit}"
    return "under two minutes"


def _keeping_line(holder: _Holder, codes: list[CodeType]) -> Site | None:
    """The statement that adds to the holder, by its full name, or else by its name within its object's methods."""
    owner, _, field = holder.name.rpartition(".")
    methods = list(source.methods_of(type(holder.owner))) if holder.owner is not None else []
    searches = [
        (holder.name, codes),
        (holder.name.partition("[")[0], codes),
        (owner if not is_module(holder.owner) else "", codes),
        (f"self.{field}", methods),
        (f"self.{field}".partition("[")[0], methods),
    ]
    for name, within in searches:
        for code in within if name else ():
            own = name.replace("self", code.co_varnames[0], 1) if within is methods and code.co_argcount else name
            for statement in source.statements_of(code):
                if _adds_to(statement, own):
                    return statement.site
    return None


def _adds_to(statement: source.Statement, name: str) -> bool:
    value = getattr(statement.node, "value", None)
    if value is None or re.search(r"\.(item|tolist)\(\)\)*$", ast.unparse(value)):
        return False
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in _ADDERS:
        return _is_named(value.func.value, name)
    for target in statement.targets:
        if isinstance(statement.node, ast.AugAssign) and _is_named(target, name):
            return True
        is_entry = isinstance(target, ast.Subscript) and ast.unparse(target.value) == name
        if is_entry or (ast.unparse(target) == name and name in source.names_in(value)):
            return isinstance(value, (ast.BinOp, ast.Call, ast.Name, ast.Tuple))
    return False


def _is_named(node: ast.expr, name: str) -> bool:
    """Whether it is that variable, or an entry of it by a key that is computed."""
    is_entry = isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant)
    return ast.unparse(node) == name or (is_entry and ast.unparse(node.value) == name)  # type: ignore[attr-defined]
