"""Tunes CPython's stack of frames for deep recursion.

Since 3.11 that stack grows in blocks of 16 kB, and a block goes back to the system as soon as it is left. Code that
calls back and forth across the end of a block pays two system calls and a page fault each time.
"""

from collections.abc import Callable
from typing import TypeVar

Work = TypeVar("Work", bound=Callable[..., object])

_WORDS = 2**16  # a block's size is a power of two, so as much again is left for the frames below


def with_room_to_recurse(function: Work) -> Work:
    """Gives a function so large a frame that all its callees fit into the same block. Unused pages cost nothing."""
    function.__code__ = function.__code__.replace(co_stacksize=function.__code__.co_stacksize + _WORDS)
    return function
