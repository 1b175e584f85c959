"""Records all that lint learns from the disk, so that a later run can tell whether it would learn the same.

Each function of the analysis that looks at the disk is a `lint_input`.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from firstfault_engine.errors import InputError

Arguments = ParamSpec("Arguments")
T = TypeVar("T")
Question = tuple[str, tuple[Any, ...]]  # a function's name, and its arguments: paths, tuples of texts, or None


@dataclass
class Inputs:
    answers: dict[Question, str] = field(default_factory=dict)  # a digest of each
    is_repeatable: bool = True  # not if an answer changed on the way, or the run met a fault

    def as_json(self) -> list[Any]:
        return [
            [name, [os.fspath(each) if isinstance(each, Path) else each for each in arguments], answer]
            for (name, arguments), answer in self.answers.items()
        ]


_functions: dict[str, Callable[..., object]] = {}
_recording: ContextVar[Inputs | None] = ContextVar("recording", default=None)


def lint_input(look: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Decorates a function that only reads. It takes its arguments by position, and its result has a stable `repr`."""
    _functions[look.__name__] = look

    @wraps(look)
    def recorded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        try:
            answer = look(*args, **kwargs)
        except InputError as error:
            note(look, args, error)
            raise
        note(look, args, answer)
        return answer

    return recorded


def note(look: Callable[..., object], arguments: tuple[Any, ...], answer: object) -> None:
    """Records what a `lint_input` gives, or would give, for these arguments."""
    if inputs := _recording.get():
        digest = _digest(answer)
        inputs.is_repeatable &= inputs.answers.setdefault((look.__name__, arguments), digest) == digest


def note_unrepeatable() -> None:
    if inputs := _recording.get():
        inputs.is_repeatable = False


@contextmanager
def recording_inputs() -> Iterator[Inputs]:
    token = _recording.set(inputs := Inputs())
    try:
        yield inputs
    finally:
        _recording.reset(token)


def recording_apart() -> AbstractContextManager[Inputs | None]:
    """Starts a record for `note_all` to take into another process, if one is being kept at all."""
    return recording_inputs() if _recording.get() else nullcontext()


def note_all(others: Inputs | None) -> None:
    if others and (inputs := _recording.get()):
        inputs.is_repeatable &= others.is_repeatable
        for question, digest in others.answers.items():
            inputs.is_repeatable &= inputs.answers.setdefault(question, digest) == digest


def are_unchanged(stored: list[Any]) -> bool:
    """Whether each question of `Inputs.as_json` still gets its answer. Its function's module must be imported."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, OSError):
        return all(_ask(name, arguments) == answer for name, arguments, answer in stored)
    return False


def _ask(name: str, arguments: list[Any]) -> str:
    given = (Path(each) if isinstance(each, str) else each if each is None else tuple(each) for each in arguments)
    try:
        return _digest(_functions[name](*given))
    except InputError as error:
        return _digest(error)


def _digest(answer: object) -> str:
    match answer:
        case {None: str(text)}:  # a source file, whose `repr` would take longer than reading it
            pass
        case _:
            text = repr(answer)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
