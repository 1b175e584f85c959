"""Listens to what torch's functions return, as `taps` listens to their arguments."""

from __future__ import annotations

import functools
import sys
from typing import Any

from firstfault_probe.patching import Undo
from firstfault_probe.training import taps
from firstfault_probe.training.loop import Observer


def tap_result(owner: type, name: str, returned: taps.Listener, ended: taps.Listener | None = None) -> Undo:
    """Call `returned(result, *args)` after each call of a method, and `ended(*args)` if it raises StopIteration."""
    original = vars(owner)[name]

    @functools.wraps(original)
    def tapped(*args: Any, **kwargs: Any) -> Any:
        if taps.is_compiling():
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if ended is not None and isinstance(error, StopIteration):
                taps.safely(ended, *args, **kwargs)
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # drops this frame
            raise
        taps.safely(returned, result, *args, **kwargs)
        return result

    def undo() -> None:
        if vars(owner)[name] is tapped:
            setattr(owner, name, original)

    setattr(owner, name, tapped)
    return undo


class HiddenFromCompiler(Observer):
    def compiler_used(self) -> None:
        for code in tap_result.__code__.co_consts:
            if getattr(code, "co_name", None) == "tapped":
                sys.modules["torch._dynamo"].eval_frame.skip_code(code)
