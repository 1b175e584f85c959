"""Finds out whether code outside a class changes one of its attributes, as `model.attn.scale = 1.0` does.

It goes by name and reads the text, so it errs towards yes.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault_engine.errors import InputError
from firstfault_engine.source.discovery import SOURCE_SUFFIXES

if TYPE_CHECKING:
    from firstfault_engine.source.workspace import Workspace

_PART = r"(?:\[[^\n=]{0,200}\]|\.data){0,3}"
_CLASS_BASES = re.compile(r"class \w+\(([^)]{0,500})")

Writes = tuple[bool, frozenset[str]]  # whether on any object, and else the bases of classes that may do so on `self`


class AttributeWrites:
    def __init__(self, workspace: "Workspace") -> None:
        self._workspace = workspace
        self._found: dict[str, dict[Path, Writes]] = {}

    def is_written(self, owner: str, name: str) -> bool:
        """Some file assigns to the attribute or changes it in place: from outside, or in a subclass of `owner`."""
        found = self._found.setdefault(name, {})
        for path in self._workspace.files:
            if path not in found:
                found[path] = self._writes_in(path, name)
        return any(on_any or owner in bases for on_any, bases in found.values())

    def changed(self, path: Path) -> bool:
        """Takes note of a file that was edited, made or deleted, and says whether an answer may have changed."""
        is_news = False
        for name, found in self._found.items():
            old, found[path] = found.get(path, (False, frozenset())), self._writes_in(path, name)
            is_news |= found[path] != old
        return is_news

    def _writes_in(self, path: Path, name: str) -> Writes:
        try:
            text = "\n".join(self._workspace.texts(path).values()) if path.suffix in SOURCE_SUFFIXES else ""
        except InputError:
            text = ""
        # What initialises every layer's `module.bias` in place is meant for linear layers and norms.
        in_place = rf"(?<!module\.bias)(?<!\bm\.bias){_PART}\.\w*[a-z]_\("
        assigned = rf"\.{name}\b(?:{_PART} *[-+*/|&]?=(?!=| None)|{in_place})"
        receivers = [text[max(found.start() - 5, 0) : found.start()] for found in re.finditer(assigned, text)]
        by_name = rf"""(?:setattr\(([\w.]+),|\b(\w+)\.register_buffer\()\s*["']{name}["']"""
        if f'{name}"' in text or f"{name}'" in text:
            receivers += (first or second for first, second in re.findall(by_name, text))
        on_any = not all(re.search(r"\bself$", receiver) for receiver in receivers)
        bases = re.findall(r"\w+", " ".join(_CLASS_BASES.findall(text))) if receivers else []
        return on_any, frozenset(bases)
