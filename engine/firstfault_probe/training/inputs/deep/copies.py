"""A copy of a model that can be run without the job noticing."""

from __future__ import annotations

import contextlib
import copy
import dis
import io
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from firstfault_probe.crash.objects import is_a, stored
from firstfault_probe.files import is_users
from firstfault_probe.tensors import is_dense
from firstfault_probe.training.inputs.deep.guard import Guard, Unrepeatable
from firstfault_probe.training.inputs.generators import state_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MUTATORS = frozenset({"append", "extend", "add", "update", "pop", "setdefault", "insert", "clear", "write", "log"})
_STORES = frozenset({"STORE_GLOBAL", "STORE_SUBSCR", "STORE_ATTR", "STORE_DEREF"})


class Copy:
    """In eval mode, in which BatchNorm and dropout treat each sample by itself."""

    def __init__(self, model: nn.Module) -> None:
        while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            model = model.module
        modules = list(model.modules())
        if any(isinstance(each, torch.jit.ScriptModule) for each in modules):
            raise Unrepeatable
        if not all(map(_is_local, model.parameters())) or any(map(_reaches_out, modules)):
            raise Unrepeatable
        # The user's hooks, and a `forward` that was replaced, belong to the original.
        memo: dict[int, Any] = {}
        for module in modules:
            for hooks in (vars(module)[name] for name in _HOOKS):
                memo[id(hooks)] = type(hooks)((key, each) for key, each in hooks.items() if _is_part_of_model(each))
            if "forward" in vars(module):
                memo[id(vars(module)["forward"])] = None
            for value in vars(module).values():
                if isinstance(value, Tensor) and not value.is_leaf:  # which `deepcopy` refuses
                    memo[id(value)] = value.detach().clone()
        with _unnoticed(model):
            self.model: nn.Module = copy.deepcopy(model, memo)
        self.copy_of = {id(each): memo[id(each)] for each in modules}
        self._own, self._thread = set(map(id, self.model.modules())), threading.get_ident()
        for module in self.model.modules():
            vars(module).pop("forward", None)
            module.training = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Any = None) -> Any:
        """Each run draws the same random numbers, and has its own arguments to change."""
        args, kwargs = tree_map(_own, (args, kwargs))
        own_only = nn.modules.module.register_module_forward_pre_hook(self._refuse_original)
        guard = Guard()  # type: ignore[no-untyped-call]
        with own_only, _unnoticed(self.model), torch.no_grad(), guard, mode or contextlib.nullcontext():
            return self.model(*args, **kwargs)

    def _refuse_original(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A lambda is not copied, and still calls the job's own layers, whose statistics would change."""
        is_foreign = threading.get_ident() == self._thread and id(module) not in self._own
        if is_foreign and (id(module) in self.copy_of or (module.training and module._buffers)):
            raise Unrepeatable


def _own(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


@contextlib.contextmanager
def _unnoticed(model: nn.Module) -> Iterator[None]:
    devices = {each.device for each in model.parameters() if not each.is_cpu}
    with contextlib.ExitStack() as stack:
        stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        for device in devices:
            backend = getattr(torch, device.type)
            stack.callback(_put_back, backend, backend.get_rng_state(device), device)
        # Autocast would keep the copy's weights in 16 bits, and a shared weight without its gradient.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state(legacy=False))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _put_back(backend: Any, state: Tensor, device: torch.device) -> None:
    """Setting even the same state makes cuDNN seed the dropout of its recurrences anew."""
    if not torch.equal(backend.get_rng_state(device), state):
        backend.set_rng_state(state, device)


def _is_local(parameter: Tensor) -> bool:
    """Whether all its values are here, unlike those of FSDP, DeepSpeed or an offloaded model."""
    return (
        type(parameter) is nn.Parameter
        and is_dense(parameter)
        and not {"ds_id", "_is_flat_param"} & set(vars(parameter))
    )


def _is_part_of_model(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(("torch.nn.utils", "transformers."))


def _reaches_out(module: nn.Module) -> bool:
    """Whether the user's code of a module may change something that is not the module's, and so is not copied."""
    own = [each for kind in type(module).__mro__ for name, each in vars(kind).items() if name != "__init__"]
    waiting = [each for each in (*own, *vars(module).values()) if type(each) is FunctionType]
    seen = set(waiting)
    while waiting:
        function = waiting.pop()
        code = function.__code__
        if not is_users(code.co_filename):
            continue
        steps = list(dis.get_instructions(code))
        shared = [function.__globals__.get(each.argval) for each in steps if each.opname == "LOAD_GLOBAL"]
        shared += [
            each.cell_contents
            for name, each in zip(code.co_freevars, function.__closure__ or ())
            if name != "__class__"
        ]
        if any(
            each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
            for each in steps
        ):
            return True
        changes = bool(_MUTATORS & set(code.co_names) or _STORES & {each.opname for each in steps})
        if any(
            state_of(each) is not None or hasattr(type(each), "__next__") or (changes and _is_mutable(each))
            for each in shared
        ):
            return True
        called = [each for each in shared if type(each) is FunctionType and each not in seen]
        seen.update(called)
        waiting += called
    return False


def _is_mutable(value: object) -> bool:
    if is_a(value, (list, dict, set, deque, Tensor)):
        return True
    is_code = is_a(value, (FunctionType, type(sys))) or (is_a(value, type) and not _is_users_class(value))
    return not is_code and bool(stored(value) or is_a(value, type))


def _is_users_class(kind: Any) -> bool:
    return is_users(str(stored(sys.modules.get(kind.__module__)).get("__file__", "<unknown>")))
