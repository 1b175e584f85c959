"""What holds a device's memory at an out-of-memory error. It reads the sizes of storages, and allocates no tensor."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from firstfault_probe.crash.frames import Call, Data
from firstfault_probe.crash.modules import is_module_call
from firstfault_probe.crash.objects import is_a, is_module, is_tensor, members, registered, stored
from firstfault_probe.crash.statements import named_values
from firstfault_probe.crash.values import is_plain
from firstfault_probe.files import is_users

MAX_SECONDS = 5.0  # for following graphs and containers; what is not reached by then counts as "other"
MAX_DEPTH = 3
MAX_NAMED = 5
MANY = 4  # tensors; a container with fewer is one value, such as a batch

Holder = tuple[str, str]  # its kind, and the user's name for it or none


class Ledger:
    """Books each storage once, to the first holder that reaches it."""

    def __init__(self) -> None:
        self.sizes: dict[str, Counter[Holder]] = {}  # by device
        self.counts: Counter[Holder] = Counter()
        self.with_graph: set[Holder] = set()
        self.deadline = time.monotonic() + MAX_SECONDS
        self._storages: set[tuple[str, int]] = set()
        self._nodes: set[Any] = set()

    @property
    def has_seen_graph(self) -> bool:
        return bool(self._nodes)

    def book(self, kind: str, tensors: Iterable[Any], name: str = "") -> None:
        for tensor in tensors:
            with contextlib.suppress(Exception):  # a sparse tensor has no one storage
                self.counts[kind, name] += 1
                self._book_storage((kind, name), tensor)
                for saved in self._saved_by(tensor.grad_fn):
                    if self._book_storage((kind, name), saved):
                        self.with_graph.add((kind, name))

    def _book_storage(self, holder: Holder, tensor: Any) -> bool:
        tensor = stored(tensor).get("_local_tensor", tensor)  # this rank's shard
        if not is_plain(tensor):
            return False
        storage = tensor.untyped_storage()
        key = str(storage.device), storage.data_ptr()
        if key in self._storages or not key[1]:
            return False
        self._storages.add(key)
        self.sizes.setdefault(key[0], Counter())[holder] += storage.nbytes()
        return True

    def _saved_by(self, root: Any) -> Iterator[Any]:
        waiting = [root]
        while waiting and time.monotonic() < self.deadline:
            node = waiting.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                waiting += [each for each, _ in node.next_functions]
                yield from _saved_in(node)


def memory_state(calls: list[Call], is_on_host: bool) -> Data | None:
    torch = sys.modules["torch"]
    objects = gc.get_objects()
    kinds = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    objects = [each for each in objects if type(each) in wanted]
    tensors = list(filter(is_tensor, objects))
    ledger = Ledger()
    _book_model(ledger, objects)
    _book_calls(ledger, calls)
    ledger.book("activations", (each for each in tensors if each.grad_fn is not None))
    ledger.book("other", tensors)

    devices = [name for name in ledger.sizes if (name == "cpu") == is_on_host] or list(ledger.sizes)
    if not devices:
        return None
    device = max(devices, key=lambda name: sum(ledger.sizes[name].values()))
    is_partial = ledger.has_seen_graph and not hasattr(torch._C._autograd.SavedTensor, "data")
    allocated = torch.cuda.memory_allocated(device) if device.startswith("cuda") else None
    return {"device": device, "holders": _holders(ledger, device), "allocated": allocated, "is_partial": is_partial}


def _book_model(ledger: Ledger, objects: list[Any]) -> None:
    torch = sys.modules["torch"]
    parameters = [each for each in objects if is_a(each, torch.nn.Parameter)]
    ledger.book("weights", parameters)
    for module in filter(is_module, objects):
        ledger.book("weights", (each for each in registered(module, "_buffers").values() if each.grad_fn is None))
    ledger.book("gradients", filter(is_tensor, (each.grad for each in parameters if each.is_leaf)))
    for optimizer in (each for each in objects if is_a(each, torch.optim.Optimizer)):
        ledger.book("optimizer", _tensors_in(stored(optimizer).get("state"), ledger.deadline))


def _book_calls(ledger: Ledger, calls: list[Call]) -> None:
    """What the failing step reaches is its activations. What only the user's variables reach is kept by them."""
    last_own = max((at for at, call in enumerate(calls) if call.is_users), default=-1)
    step = min(last_own + 1, next((at for at, call in enumerate(calls) if is_module_call(call)), len(calls)))
    held = {name: list(_tensors_in(value, ledger.deadline)) for name, value in _variables(calls, step)}
    for name, tensors in held.items():
        # First, or a data set would count as an activation, through the batch that is a view of it.
        if len(tensors) < MANY:
            ledger.book("other", (each for each in tensors if each.grad_fn is None), name)
    in_use = [value for call in calls[step:] for value in call.locals.values()]
    in_use += named_values(calls[step - 1]).values() if step else ()
    ledger.book("activations", filter(is_tensor, in_use))
    for name, tensors in sorted(held.items(), key=lambda each: -len(each[1])):
        is_kept = len(tensors) >= MANY or any(each.grad_fn is not None for each in tensors)
        ledger.book("kept" if is_kept else "other", tensors, name)
    ledger.book("activations", (each for value in in_use for each in _tensors_in(value, ledger.deadline)))


def _variables(calls: list[Call], step: int) -> Iterator[tuple[str, Any]]:
    """What outlives the step: the variables of the user's frames around it, their globals and their objects' fields."""
    seen: set[int] = set()
    for at, call in enumerate(calls):
        own = call.locals if at < step else {"self": call.receiver}
        for name, value in {**call.globals, **own}.items() if call.is_users else ():
            if id(value) not in seen and type(name) is str and not name.startswith("__"):
                seen.add(id(value))
                yield name, value
                if is_module(value) or is_of_users_class(value):
                    fields = stored(value).items()
                    yield from ((f"{name}.{key}", each) for key, each in fields if key not in _MODULE_FIELDS)


_MODULE_FIELDS = ("_parameters", "_modules")


def is_of_users_class(value: Any) -> bool:
    module = sys.modules.get(type(value).__module__)
    path = stored(module).get("__file__")
    return is_users(path) if type(path) is str else type(value).__module__ == "__main__"


def _tensors_in(value: Any, deadline: float, depth: int = 0) -> Iterator[Any]:
    if is_tensor(value):
        yield value
    elif depth < MAX_DEPTH:
        misses = 0
        for _, each in members(value):
            misses += 1
            for tensor in _tensors_in(each, deadline, depth + 1):
                misses = 0
                yield tensor
            if misses > 100 or time.monotonic() > deadline:  # a corpus, or the like
                return


def _saved_in(node: Any) -> Iterator[Any]:
    """What autograd saved, as it is stored: unpacking would run a checkpoint again, or fetch what was offloaded."""
    kind: Any = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(Exception):  # freed by a backward pass, or a torch that does not show it
            raw = getattr(node, name)
            yield from filter(is_tensor, [each.data for each in (raw if type(raw) is tuple else [raw])])


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _holders(ledger: Ledger, device: str) -> list[Data]:
    ranked = ledger.sizes[device].most_common()
    named = [holder for holder, _ in ranked if holder[1]][:MAX_NAMED]
    merged: Counter[Holder] = Counter()
    for holder, size in ranked:
        merged[holder if holder in named or not holder[1] else ("other", "")] += size
    return [
        {"kind": kind, "size": size}
        | ({"name": name, "count": ledger.counts[kind, name]} if name else {})
        | ({"has_graph": True} if name and (kind, name) in ledger.with_graph else {})
        for (kind, name), size in merged.most_common()
    ]
