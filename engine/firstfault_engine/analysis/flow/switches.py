"""Tells, from a project's texts, the switches that it only ever sets one way."""

import re
from pathlib import Path

from firstfault_engine.analysis.discovery import SOURCE_SUFFIXES
from firstfault_engine.analysis.mentions import Mentions

_POSITIONS = {"True": True, "False": False, "None": False}


def fixed_position(mentions: Mentions, name: str, files_read: set[Path]) -> bool | None:
    """Returns the truth value of every default, argument and assignment of this name.

    None if they differ, or if a configuration file, an option or a look-up by name leaves the choice to the user.
    """
    given = re.compile(rf"\b{name}(?: *:[ \w\[\]|.]+)? *=(?!=) *([^\s,)]*)")
    offered = re.compile(rf"""["'-]{name.replace("_", "[_-]")}["']""")
    positions: set[bool | None] = set()
    for path in (path for part in (name, name.replace("_", "-")) for path in mentions.watched_files_with(part)):
        files_read.add(path)
        text = mentions.text(path)
        if offered.search(text) or (path.suffix not in SOURCE_SUFFIXES and re.search(rf"\b{name}\b", text)):
            return None
        positions |= {_POSITIONS.get(value) for value in given.findall(text) if value not in (name, f"self.{name}")}
        if None in positions or len(positions) > 1:
            return None
    return next(iter(positions), None)
