"""Listens to torch's functions unnoticed: no error of ours reaches the job, and nothing of ours is compiled."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from firstfault_probe.patching import Undo

Listener = Callable[..., Any]

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
uses_cuda: Callable[[], bool] = torch.cuda.is_initialized
errors: list[Exception] | None = None  # Tests collect here what is otherwise dropped.


def _call(listener: Listener, /, *args: Any, **kwargs: Any) -> None:
    try:
        listener(*args, **kwargs)
    except Exception as error:
        if errors is not None:
            errors.append(error)


safely = _call


def tap(
    owner: Any,
    name: str,
    before: Listener | None = None,
    after: Listener | None = None,
    *,
    returned: Listener | None = None,
    raised: Listener | None = None,
    is_recursive: bool = False,
) -> Undo:
    """Call the listeners with the arguments of each call of `owner.name`. `after` also runs if the call raises.

    `returned` is given the result before the arguments, and `raised` the exception's class.
    Of a function that `is_recursive`, only the outermost call is told, and the others cost next to nothing.
    """
    original = getattr(owner, name)
    own = vars(owner).get(name)
    is_inside = False

    @functools.wraps(original)
    def tapped(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside or is_compiling():
            return original(*args, **kwargs)
        is_inside = is_recursive
        try:
            if before is not None:  # within the `try`, so that `after` follows a Ctrl-C too
                safely(before, *args, **kwargs)
            result = original(*args, **kwargs)
        except BaseException as error:
            if raised is not None:
                safely(raised, type(error), *args, **kwargs)
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # drops this frame
            raise
        finally:
            is_inside = False
            if after is not None:
                safely(after, *args, **kwargs)
        if returned is not None:
            safely(returned, result, *args, **kwargs)
        return result

    def undo() -> None:
        if vars(owner).get(name) is tapped:
            delattr(owner, name) if own is None else setattr(owner, name, own)

    setattr(owner, name, tapped)
    return undo


def hook(listener: Listener) -> Listener:
    """Returns the listener as a hook for torch, which changes nothing."""

    def hooked(*args: Any) -> None:
        if not is_compiling():
            safely(listener, *args)

    return hooked


def hide_from_compiler() -> None:
    """Keep the compiler from taking our frames, which it meets after a graph break, for code of the job's."""
    global safely
    dynamo = sys.modules["torch._dynamo"]
    safely = dynamo.disable(_call)
    for maker in (tap, hook):
        for code in maker.__code__.co_consts:
            if getattr(code, "co_name", None) in ("tapped", "hooked"):
                dynamo.eval_frame.skip_code(code)


def is_real() -> bool:
    """Whether torch is computing values now, and not tracing, transforming or capturing a program."""
    return not (
        torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or nn.Module.__call__.__code__.co_name == "module_call_wrapper"  # torch.fx
        or (uses_cuda() and torch.cuda.is_current_stream_capturing())
    )
