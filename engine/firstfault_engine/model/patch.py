"""How an entry mends what a training check found, where the code has a form for which the change is exact."""

from typing import Literal

from pydantic import Field

from firstfault_engine.model.base import Model


class PatternEdit(Model):
    at: str = "origin"  # the finding's line, by its name
    find: str  # Python, where `$name` is any expression and `$*name` is the rest of a call's arguments
    # All but "replace" need it to be the whole statement: "complete" replaces that, and "follow" adds a line after it.
    action: Literal["replace", "complete", "follow", "remove"] = "replace"
    text: str = ""  # with the same holes, `$_` for all that was found, and slots for facts


class Patch(Model):
    title: str
    when: list[str] = []
    edits: list[PatternEdit] = Field(min_length=1)
