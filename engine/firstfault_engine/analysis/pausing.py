"""Lets long work pause from any depth, where it runs in turns with an editor's other work."""

from collections.abc import Callable
from contextvars import ContextVar

current_pause: ContextVar[Callable[[], None]] = ContextVar("current_pause")


def pause_if_in_turns() -> None:
    """Lets other work run. Files may change meanwhile, so what is shared must be in order before the call.

    No lock may be held. Before Python 3.12 a `cached_property` holds one, which all of its instances share.
    """
    if pause := current_pause.get(None):
        pause()
