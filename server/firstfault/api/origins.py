"""Follows a crash back to the line to change in the job's source, and offers the edit where it is exact."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from firstfault_engine.model.origin import Question
from firstfault_rules.origin_tables import builtin_questions

if TYPE_CHECKING:
    from firstfault_engine.analysis.origin import tracing
    from firstfault_engine.catalogue.entries import Catalogue
    from firstfault_engine.model.report import Cause, Location, Trace

MAX_FIXES = 4
_CODE = re.compile(r"`[^`]+`|\b\w+_\w+")


def add_origin(cause: Cause, source: Path, catalogue: Catalogue | None = None) -> None:
    """Sets the cause's origin, chain and patch, and puts the specific fix first, where the source leads to one.

    It needs only the cause and the files on disk under `source`, and may run in any thread.
    """
    trace = cause.trace
    if trace is None or cause.chain or not (questions := list(_questions(cause, trace, catalogue))):
        return
    from firstfault_engine.analysis.origin.core.sources import Sources
    from firstfault_engine.analysis.origin.search import search
    from firstfault_engine.analysis.origin.tracing import chain
    from firstfault_engine.catalogue.templates import fill
    from firstfault_engine.fixes.mending import mend
    from firstfault_engine.fixes.repairs import offer_repair

    found = search(Sources(source), trace.frames, _arguments(cause.command), questions, cause.crash_state)
    if found is None:
        return
    mended, answer = mend(found), found.answer
    if not answer.blamed:  # the operands are known, and not which of them is wrong
        _put_first(cause, [fill(text, answer.facts) for text in answer.table.fix])
        return
    blamed = answer.facts.operands["origin"] = mended.blamed if mended else answer.blamed[0]
    origin = blamed.made.source.location(blamed.made.node.lineno)
    if cause.origin and not _is_same_line(cause.origin, origin):
        return  # the environment knows better
    if not cause.origin:  # else the environment's advice is on that line already
        _put_first(cause, [fill(text, answer.facts) for text in answer.table.fix], room=2)
    cause.origin, cause.chain = origin, chain(answer, blamed, found.program.crash[-1])
    # Where an upgrade has broken other lines too, the job would still fail.
    if mended and not cause.repair and all(_is_same_line(use, origin) for use in cause.outdated):
        offer_repair(cause, mended.title, [mended.edit], source)


def _put_first(cause: Cause, fixes: list[str | None], room: int = MAX_FIXES) -> None:
    """Puts the specific fixes first. The general ones that fit in `room` follow, unless they repeat them."""
    if specific := list(filter(None, fixes)):  # the snippet belonged to the fix that was first
        general = (fix for fix in cause.fix[: max(0, room - len(specific))] if not _repeats(fix, " ".join(specific)))
        cause.fix, cause.snippet = list(dict.fromkeys([*specific, *general])), None


def _repeats(fix: str, said: str) -> bool:
    """Whether nearly all names in the fix's code have been said. One with a condition is for another case."""
    names = set(re.findall(r"\w+", " ".join(_CODE.findall(fix))))
    return not fix.startswith("If ") and len(names.intersection(re.findall(r"\w+", said))) >= 0.75 * len(names) > 0


def _is_same_line(one: Location, other: Location) -> bool:
    return (PureWindowsPath(one.path).name, one.line) == (PureWindowsPath(other.path).name, other.line)


def _questions(cause: Cause, trace: Trace, catalogue: Catalogue | None) -> Iterator[tracing.Question]:
    """Yields the tables that are about this error: its entry's own first."""
    entry = catalogue.get(cause.id) if catalogue else None
    own = []
    library = cause.library_location.path if cause.library_location else ""
    if entry and entry.origin:
        own = [Question(errors=[*(match.pattern for match in entry.match if match.pattern), ""], origin=entry.origin)]
    for question in (*own, *builtin_questions()):
        if found := next(filter(None, (re.search(pattern, trace.message) for pattern in question.errors)), None):
            groups = {name: text for name, text in found.groupdict().items() if text}
            told = {**trace.facts, "message": trace.message, "library": library, **groups}
            yield from ((table, told) for table in question.origin)


def _arguments(command: str | None) -> list[str]:
    """The script and the words after it. It is empty where the command is not known."""
    try:
        words = shlex.split(command or "")
    except ValueError:
        return []
    return next((words[at:] for at, word in enumerate(words) if word.endswith(".py") or word == "-m"), [])
