"""CUDA's autocast with no GPU, on fake CUDA tensors."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only


def on_the_cpu(function, args, kwargs):
    """The same call on real zeros."""

    def real(value):
        if isinstance(value, FakeTensor):
            return torch.zeros(value.shape, dtype=value.dtype)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    with _disable_current_modes():
        args, kwargs = tree_map(real, (args, kwargs))
        return function(*args, **kwargs)


def on_cuda(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")


class WithoutDeviceGuards(TorchFunctionMode):
    """These ask for the device itself, which a CPU build of torch refuses. Autocast leaves them alone."""

    GUARDED = ("__getitem__", "__setitem__", "copy_", "new", "new_tensor")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "cuda" or (name == "to" and args[1:2] and isinstance(args[1], str | torch.device)):
            return on_cuda(args[0].to(args[2]) if args[2:] else args[0])
        if name not in self.GUARDED or not args[0].is_cuda:
            return function(*args, **kwargs)
        return tree_map_only(torch.Tensor, on_cuda, on_the_cpu(function, args, kwargs))


class WithRealChecks(TorchDispatchMode):
    """A fake kernel takes most mixes of dtypes, so each mix that autocast lets through goes to a real one too."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, FakeTensor)]
        if len({tensor.dtype for tensor in tensors if tensor.dtype.is_floating_point}) > 1:
            on_the_cpu(function, args, kwargs or {})
        return function(*args, **(kwargs or {}))


def convert(model, function, recurse=True):
    """`Module._apply`. Autograd would ask a CUDA parameter for its stream, and abort."""
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: function(each.detach()) for name, each in tensors.items() if each is not None})
    return model


@contextmanager
def fake_cuda():
    """Within it, `device="cuda"` and `torch.autocast("cuda")` work. Tensors hold no values, and have no gradients."""
    with (
        patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        patch("torch.cuda.is_bf16_supported", return_value=True),
        FakeTensorMode(),
        WithRealChecks(),
        WithoutDeviceGuards(),
        patch.object(torch.nn.Module, "_apply", convert),
        patch.object(torch.Tensor, "backward"),
    ):
        yield
