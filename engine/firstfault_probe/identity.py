"""Keeps notes on the job's objects without touching them or keeping them alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from firstfault_probe.patching import wrap

Note = TypeVar("Note")


class _Entry(weakref.ref):  # type: ignore[type-arg]
    """A weak reference that knows its place in its table."""

    __slots__ = ("note", "number", "table")
    note: Any
    number: int
    table: dict[int, _Entry]


def _enter(table: dict[int, _Entry], key: object, note: object) -> None:
    entry = _Entry(key, _remove)
    entry.table, entry.number, entry.note = table, id(key), note
    table[id(key)] = entry


def _remove(entry: _Entry) -> None:
    entry.table.pop(entry.number, None)


class ById(Generic[Note]):
    """A weak dictionary by identity, since tensors and some modules define equality."""

    def __init__(self) -> None:
        self._table: dict[int, _Entry] = {}

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._table

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self.items())

    def __setitem__(self, key: object, note: Note) -> None:
        _enter(self._table, key, note)

    def get(self, key: object) -> Note | None:
        entry = self._table.get(id(key))
        return entry.note if entry else None

    def setdefault(self, key: object, note: Note) -> Note:
        if key not in self:
            self[key] = note
        return self._table[id(key)].note  # type: ignore[no-any-return]

    def pop(self, key: object) -> Note | None:
        entry = self._table.pop(id(key), None)
        return entry.note if entry else None

    def clear(self) -> None:
        self._table.clear()

    def items(self) -> Iterator[tuple[Any, Note]]:
        for entry in list(self._table.values()):
            if (key := entry()) is not None:
                yield key, entry.note


class IdSet(ById[None]):
    """A weak set by identity."""

    def __init__(self, members: Iterable[object] = ()) -> None:
        super().__init__()
        for each in members:
            self.add(each)

    def add(self, member: object) -> bool:
        """Add it, and return whether it is new."""
        if id(member) in self._table:
            return False
        _enter(self._table, member, None)
        return True


def _swap(original: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
    """Torch refuses to swap a tensor that has a weak reference, and `Module.to` swaps sharded and quantised ones."""
    taken = [
        (entry.table, tensor, entry.table.pop(entry.number, entry).note)
        for tensor in (t1, t2)
        for entry in weakref.getweakrefs(tensor)
        if type(entry) is _Entry
    ]
    try:
        original(t1, t2)
    finally:
        for each in taken:
            _enter(*each)
    with torch._C.DisableTorchFunction():
        for tensor in (t1, t2):
            # A swap disconnects a tensor's hooks, and all later ones. Ours must not cost the job those that it adds.
            if (hooks := tensor._backward_hooks) is not None and all(map(_is_ours, hooks.values())):
                tensor._backward_hooks = hooks


def _is_ours(hook: object) -> bool:
    return type(hook) is functools.partial and str(getattr(hook.func, "__module__", "")).startswith("firstfault_probe.")


# Never undone, since notes may outlive the probe that made them. Torch 2.1 swaps nothing.
if hasattr(torch.utils, "swap_tensors"):
    wrap(torch.utils, "swap_tensors", _swap)
