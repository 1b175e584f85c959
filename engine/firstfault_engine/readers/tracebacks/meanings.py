"""Guesses from the ordinary words of an unknown message what kind of trouble it tells of."""

import re
from collections.abc import Mapping

from firstfault_engine.model.framework import Frameworks, Meaning
from firstfault_engine.readers.tracebacks.prose import prose_of

MAX_WORDS = 400  # characters: a message says what is wrong first
MAX_NAMES = 4

_IDENTIFIER = r"(?<![\w./\\-])(?:--[a-z][\w-]{1,50}|[a-z][a-z0-9]{0,30}(?:_[a-z0-9]{1,30}){1,6})(?![\w(/\\-]|\.\w)"


def guess_meaning(facts: Mapping[str, str], frameworks: Frameworks) -> tuple[Meaning | None, dict[str, str]]:
    """The first meaning that fits, and its facts. An error with no message has its `assert` and the lines above."""
    first, *later = (facts.get("message") or facts.get("headline", "")).split("\n", 3)
    message = " ".join([first, *later[:2]]) if first.endswith(":") else first
    said = (prose_of(each[:MAX_WORDS]) for each in (message, facts.get("said_before", "")))
    for text in (*said, facts.get("asserted", "")):
        for meaning in (meaning for each in frameworks.used_by(facts) for meaning in each.meanings):
            if found := next(filter(None, (re.search(words, text, re.IGNORECASE) for words in meaning.words)), None):
                groups = {f"meaning.{name}": value for name, value in found.groupdict().items() if value}
                return meaning, {"meaning": meaning.says, **_settings(text, facts), **groups}
    return None, {}


def _settings(text: str, facts: Mapping[str, str]) -> dict[str, str]:
    """What is spelt like a setting in the message, else what the failing line reads."""
    names = [f"`{name}`" for name in dict.fromkeys(re.findall(_IDENTIFIER, text))]
    listed = " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:]))) if len(names) <= MAX_NAMES else ""
    return {"meaning.settings": listed or facts.get("named_settings", "")}
