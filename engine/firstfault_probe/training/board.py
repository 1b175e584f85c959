"""Lets the processes of a job compare notes through the channel, so that no check needs a collective."""

from __future__ import annotations

from typing import Any

from firstfault_probe.channel import Channel


class Board:
    def __init__(self, channel: Channel) -> None:
        self._channel = Channel(channel.path)  # with its own place in the file
        self._notes: dict[str, list[dict[str, Any]]] = {}

    def post(self, topic: str, **data: Any) -> None:
        self._channel.send("state", "note", topic=topic, **data)

    def read(self, topic: str) -> list[dict[str, Any]]:
        """Every process's notes so far, each with its `rank`. It never waits: whoever posts last sees them all."""
        for note in self._channel.read_new(b'"kind":"note"'):
            if note["kind"] == "note":
                self._notes.setdefault(note["topic"], []).append(note)
        return self._notes.get(topic, [])
