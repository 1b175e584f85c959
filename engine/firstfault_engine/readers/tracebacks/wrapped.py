"""Reads the interpreter's own error out of the message of another that quotes it, as a lazy import's does."""

import re

from firstfault_engine.model.traceback import Raised, Traceback

MAX_SEARCHED = 1000

# What was asked for and is not there. The real type decides how the error is looked up.
_QUOTED_ERRORS = {
    "ImportError": r"cannot import name '",
    "ModuleNotFoundError": r"No module named '",
    "AttributeError": r"(?:(?:partially initialized )?module '[\w.]+'|'[\w.]+' object) has no attribute '",
}


def unwrap(traceback: Traceback) -> None:
    """Puts the quoted error first in the chain, where Python would have printed it, unless the chain is there."""
    outer = traceback.chain[0]
    if len(traceback.chain) > 1 or not outer.texts or outer.name in _QUOTED_ERRORS:
        return
    is_announced = outer.texts[0].endswith(":") and len(outer.texts) > 1
    text = (outer.texts[1] if is_announced else outer.texts[0].partition(": ")[2])[:MAX_SEARCHED]
    if not any(words in text for words in ("cannot import name", "No module named", "has no attribute")):
        return
    for name, wording in _QUOTED_ERRORS.items():
        if found := re.search(rf"(?:{'^|' if is_announced else ''}: )({wording})", text):
            line = outer.lines[1 if is_announced else 0]
            traceback.chain.insert(0, Raised(type=name, texts=[f"{name}: {text[found.start(1) :]}"], lines=[line]))
            outer.relation = "cause"
            return
