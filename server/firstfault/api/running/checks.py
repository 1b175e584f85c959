"""Which of the training checks a job gets."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.errors import InputError
from firstfault_probe.channel import DEEP_VARIABLE, IGNORE_VARIABLE

ALL = "all"


class Checks(NamedTuple):
    is_deep: bool
    ignored: list[str]

    @property
    def environment(self) -> dict[str, str]:
        ignored = ALL if ALL in self.ignored else ",".join(self.ignored)
        return {
            name: value
            for name, value in {DEEP_VARIABLE: "1" * self.is_deep, IGNORE_VARIABLE: ignored}.items()
            if value
        }


def chosen_checks(is_deep: bool, ignored: Sequence[str]) -> Checks:
    """Each of `ignored` may hold several names, with commas between. Raises InputError for one that is no check."""
    names = [name.strip() for each in ignored for name in each.split(",") if name.strip()]
    known = [ALL, *(_check_names() if set(names) - {ALL} else ())]
    for name in (name for name in names if name not in known):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the checks are {', '.join(known[1:])}"
        raise InputError(f"--ignore {name}: no check has this name; {hint}")
    return Checks(is_deep, names)


def _check_names() -> list[str]:
    from firstfault.api.catalogue import project_catalogue

    entries = (entry for entry in project_catalogue(Path.cwd()).entries if entry.category == "training")
    return [entry.id for entry in entries if any(match.signal == f"probe-{entry.id}" for match in entry.match)]
