"""Rewords click's messages on a wrong command line."""

import difflib
import re

_WRONG_CHOICE = re.compile(r"'([^']+)' is not one of ('.+')\.$")


def reworded(message: str) -> str:
    """Returns it with the choice that was likely meant."""
    if found := _WRONG_CHOICE.search(message):
        given, choices = found[1].lower(), re.findall(r"'([^']+)'", found[2])
        abbreviated = [choice for choice in choices if choice[0] == given[0] and _has_in_order(choice, given)]
        for meant in (abbreviated or difflib.get_close_matches(given, choices))[:1]:
            message += f" Did you mean {meant!r}?"
    return message


def _has_in_order(word: str, letters: str) -> bool:
    rest = iter(word)
    return all(letter in rest for letter in letters)
