"""Keeps notes on the job's objects without touching them or keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

Note = TypeVar("Note")


class ById(Generic[Note]):
    """A weak dictionary by identity, since tensors and some modules define equality."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Any], Note]] = {}

    def __len__(self) -> int:
        return len(self._notes)

    def __contains__(self, key: object) -> bool:
        return id(key) in self._notes

    def __setitem__(self, key: object, note: Note) -> None:
        number, notes = id(key), self._notes
        known = notes.get(number)
        notes[number] = known[0] if known else weakref.ref(key, lambda _: notes.pop(number, None)), note

    def get(self, key: object) -> Note | None:
        known = self._notes.get(id(key))
        return known[1] if known else None

    def setdefault(self, key: object, note: Note) -> Note:
        if key not in self:
            self[key] = note
        return self._notes[id(key)][1]

    def pop(self, key: object) -> Note | None:
        known = self._notes.pop(id(key), None)
        return known[1] if known else None

    def items(self) -> Iterator[tuple[Any, Note]]:
        for reference, note in list(self._notes.values()):
            if (key := reference()) is not None:
                yield key, note
