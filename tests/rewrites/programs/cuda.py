"""Runs a script that is written for CUDA on the CPU, under CUDA's autocast.

A CPU build cannot index a fake CUDA tensor or run a backward pass on one, so whole scripts do not run on them. Here
the values stay on the CPU, and each call under autocast is first made on fake CUDA tensors. Torch's own CUDA autocast
so decides whether the call is refused, and which dtypes it returns.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

_outcomes = {}


@contextlib.contextmanager
def simulated_cuda(folder):
    """The code in this folder sees every tensor on CUDA."""
    with (
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch("torch.cuda.is_bf16_supported", lambda: True),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
        _OnTheCpu(str(folder)),
    ):
        yield


class _OnTheCpu(TorchFunctionMode):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.__name__ == "__get__":
            is_asked = sys._getframe(1).f_code.co_filename.startswith(self.folder)
            answers = {"device": torch.device("cuda", 0), "is_cuda": True} if is_asked else {}
            return answers.get(func.__self__.__name__) or func(*args)
        if func is torch.Tensor.cuda:
            return args[0]
        if func is not torch.device:
            args, kwargs = [_on_cpu(each) for each in args], {name: _on_cpu(each) for name, each in kwargs.items()}
        outcome = _under_autocast(func, args, kwargs) if torch.is_autocast_enabled("cuda") else None
        if isinstance(outcome, str):
            raise RuntimeError(outcome)
        if outcome is None:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        results, layout = tree_flatten(func(*args, **kwargs))
        cast = [each.to(dtype) if dtype else each for each, dtype in zip(results, outcome, strict=True)]
        return tree_unflatten(cast, layout)


def _on_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


def _widened(tensor):
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _under_autocast(func, args, kwargs):
    """The dtypes of the call's results, or the message with which it is refused. None if autocast leaves it alone."""
    if func in (torch.gru, torch.lstm):  # their fakes need cuDNN, whose RNNs are cast down as a whole
        return [torch.get_autocast_dtype("cuda")] * (2 if func is torch.gru else 3)
    described = tree_map_only(torch.Tensor, lambda each: (each.dtype, each.shape), (args, kwargs))
    key = func, torch.get_autocast_dtype("cuda"), repr(described)
    if key not in _outcomes:
        (plain, before), (mixed, after) = (_on_fakes(func, args, kwargs, enabled) for enabled in (False, True))
        _outcomes[key] = None if (plain, before) == (mixed, after) else after
    return _outcomes[key]


def _on_fakes(func, args, kwargs, enabled):
    """The operators that the call runs, and its outcome."""

    def fake(value):
        is_tensor = isinstance(value, torch.Tensor)
        return torch.empty(value.shape, dtype=value.dtype, device="cuda") if is_tensor else value

    dtype = torch.get_autocast_dtype("cuda")
    with mock.patch("torch.cuda.is_available", lambda: False), FakeTensorMode(), torch.no_grad():
        args, kwargs = tree_map(fake, (args, kwargs))
        with torch.autocast("cuda", dtype, enabled=False, cache_enabled=False), _Operators() as seen:
            torch.set_autocast_enabled("cuda", enabled)
            try:
                results = tree_flatten(func(*args, **kwargs))[0]
            except Exception as error:
                # Some kernels ask about the device, and cannot be faked. Autocast has cast their operands by then.
                lacks_device = "not linked" in str(error) and seen.cast_to
                return seen.operators, [seen.cast_to] if lacks_device else str(error)
    return seen.operators, [each.dtype if isinstance(each, torch.Tensor) else None for each in results]


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []
        self.cast_to = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            self.operators.append(func)
        if func is torch.ops.aten._to_copy.default:
            self.cast_to = kwargs.get("dtype")
        return func(*args, **(kwargs or {}))
