"""Notes, in a DataLoader's worker, where each random generator that it draws from began."""

from __future__ import annotations

import itertools
import os
import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from firstfault_probe.crash.frames import Site, place
from firstfault_probe.crash.objects import is_a, is_of, members, stored
from firstfault_probe.files import is_users
from firstfault_probe.training import search, source
from firstfault_probe.training.loop import Loop
from firstfault_probe.training.taps import tap

TOPIC = "generators"
MAX_DEPTH = 5  # from the data set, through wrappers and transforms
MAX_MEMBERS = 32  # of one object or container
MAX_OBJECTS = 500
MAX_CHANNEL_BYTES = 512 * 1024  # Workers start anew in each epoch, and must leave room for the record of a crash.

_RESEEDS = frozenset({"seed", "manual_seed", "set_state", "setstate", "advance", "jumped"})


class Held(NamedTuple):
    generator: Any
    owner: Any  # an object, or a module's globals
    name: str

    @property
    def site(self) -> Site | None:
        """The line that made it."""
        if not isinstance(self.owner, dict):
            setting = reversed(source.lines_setting(self.owner, self.name))
            return next((each.site for each in setting if each.function == "__init__"), None)
        statements = source.file_statements(str(self.owner.get("__file__")))
        return search.only([each.site for each in statements if each.scope is None and self.name in each.bound])


class WorkerGenerators:
    """In a worker, the first batch shows which generators move. Their first states go to the board as digests."""

    def __init__(self, loop: Loop) -> None:
        self._board, self._channel = loop.board, loop.findings.channel
        self._first: list[tuple[Held, int | None]] | None = None
        self._done_in: int | None = None  # a process id, since a fork copies this
        loop.on_stop(tap(_MapDatasetFetcher, "fetch", self._before, self._after))

    def _before(self, fetcher: Any, *args: Any) -> None:
        if get_worker_info() is not None and self._done_in != os.getpid():
            self._done_in = os.getpid()
            if (self._channel.size or 0) > MAX_CHANNEL_BYTES:
                return
            held = [*held_by(fetcher.dataset), *held_by(fetcher.collate_fn), *_global_generators()]
            self._first = [(each, state_of(each.generator)) for each in held]

    def _after(self, *args: Any) -> None:
        first, self._first = self._first, None
        moved = [(each, state) for each, state in first or () if state_of(each.generator) != state]
        for each, state in moved:
            site = None if each.owner is None else each.site
            made_at = site and place(*site)
            is_global = each.owner is None
            self._board.post(TOPIC, pid=os.getpid(), name=each.name, state=state, made_at=made_at, is_global=is_global)


def state_of(value: object) -> int | None:
    """A digest of a generator's state, or None for anything else."""
    state: Any
    if is_a(value, torch.Generator):
        state = value.get_state().tolist()  # type: ignore[attr-defined]
    elif type(value) is random.Random:
        state = value.getstate()
    elif is_of(value, "numpy.random", "Generator"):
        state = value.bit_generator.state  # type: ignore[attr-defined]
    elif is_of(value, "numpy.random", "RandomState"):
        state = value.get_state(legacy=False)  # type: ignore[attr-defined]
    else:
        return None
    return zlib.crc32(pickle.dumps(state))


def held_by(root: object) -> Iterator[Held]:
    """The generators that an object reaches, but for those that its own code seeds anew, as for each sample."""
    waiting: list[tuple[Any, int]] = [(root, 0)]
    seen = {id(root)}
    while waiting and len(seen) < MAX_OBJECTS:
        owner, depth = waiting.pop(0)
        functions = _functions_of(owner)
        if any(_RESEEDS & set(each.__code__.co_names) and _calls_reseed(each) for each in functions):
            continue
        named = [(owner, *each) for each in itertools.islice(stored(owner).items(), MAX_MEMBERS)]
        named += [(owner, *each) for each in itertools.islice(members(owner), MAX_MEMBERS)]
        for function in functions:
            if is_users(function.__code__.co_filename):
                namespace = function.__globals__
                named += [(namespace, name, namespace.get(name)) for name in function.__code__.co_names]
        for holder, name, value in named:
            if id(value) in seen or is_a(value, (type, type(sys), str, int, float, torch.Tensor)):
                continue
            seen.add(id(value))
            if state_of(value) is not None:
                yield Held(value, holder, str(name))
            elif depth < MAX_DEPTH:
                waiting.append((value, depth + 1))


def _functions_of(owner: object) -> list[FunctionType]:
    if type(owner) is FunctionType:
        return [owner]
    methods = (each for kind in type(owner).__mro__ for name, each in vars(kind).items() if name != "__init__")
    return [each for each in methods if type(each) is FunctionType]


def _calls_reseed(function: FunctionType) -> bool:
    """`self.seed` may be only a number. A library's code is given the benefit of the doubt."""
    body = search.body_of(function)
    return not body or bool(search.matching(body, search.calls(*_RESEEDS)))


def _global_generators() -> list[Held]:
    numpy = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    named = {"torch": torch.default_generator, "random": vars(random)["_inst"], "numpy.random": numpy}
    return [Held(each, None, name) for name, each in named.items() if each is not None]
