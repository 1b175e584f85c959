"""Sends what the training checks find, each finding once. docs/run.md has the format."""

from __future__ import annotations

import linecache
import os
import re

from firstfault_probe.channel import DEEP_VARIABLE, IGNORE_VARIABLE, Channel
from firstfault_probe.crash.frames import Site, place
from firstfault_probe.record import Field, Record, Value, publish

MAX_OF_ONE_CHECK = 3  # places; more would bury the first

_IGNORE = re.compile(r"#\s*firstfault:\s*ignore(?:\s?\[([^\]#]*)\]|(?![\w\[-]))")


class Findings:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.is_deep = bool(os.environ.get(DEEP_VARIABLE))
        self._ignored = set(os.environ.get(IGNORE_VARIABLE, "").split(","))
        self._told: dict[str, dict[tuple[str, int] | None, Record]] = {}

    def wants(self, check: str) -> bool:
        """Whether the check is worth running: it is not silenced, and has not said enough."""
        return check not in self._ignored and len(self._told.get(check, ())) < MAX_OF_ONE_CHECK

    def tell(
        self,
        check: str,
        summary: str,
        *,
        origin: Site | None = None,
        at: Site | None = None,
        step: int | None = None,
        is_certain: bool = False,
        **facts: object,
    ) -> None:
        """Report a breach, unless it has been told for this line or a comment there silences it.

        `origin` is the line to change, and `at` the line where the breach showed. A finding that `is_certain` stops
        the model from learning, and cannot be meant. A fact is a text, a number or a `Site`; None leaves it out.
        """
        key = _key(origin or at)
        if not self.wants(check) or key in self._told.get(check, ()):
            return
        if any(_is_silenced(site, check) for site in (origin, at) if site):
            return
        stated = {"origin": origin, "at": at, **facts}
        fields = [field for name, value in stated.items() if value is not None for field in _fields(name, value)]
        record = Record(check, summary, step, fields, "mistake" if is_certain else "warning")
        self._told.setdefault(check, {})[key] = record
        self._send(record)

    def withdraw(self, check: str, site: Site | None, reason: str) -> None:
        """Take back what was told for this origin, or else this line: the run has since shown it to be meant."""
        if told := self._told.get(check, {}).pop(_key(site), None):
            places = [field for field in told.fields if field[0] in ("origin", "at")]
            self._send(Record(check, reason, None, places, "withdrawn"))

    def _send(self, record: Record) -> None:
        self.channel.append(record.data())
        if not self.channel.is_followed:
            publish(record)


def _key(site: Site | None) -> tuple[str, int] | None:
    return (site[0].co_filename, site[1]) if site else None


def _fields(name: str, value: object) -> list[Field]:
    name = name.replace("_", " ")
    if not isinstance(value, tuple):
        return [(name, str(value))]
    parts = place(*value)
    text = Value(f"{parts['path']}:{parts['line']} in {parts['function']}", **parts)
    return [(name, text), *([(f"{name} code", _code(value))] if _code(value) else [])]


def _code(site: Site) -> str:
    return linecache.getline(site[0].co_filename, site[1]).strip()


def _is_silenced(site: Site, check: str) -> bool:
    found = _IGNORE.search(_code(site))
    return found is not None and (found[1] is None or check in map(str.strip, found[1].split(",")))
