"""The pytest plugin of scripts/test-older-torch.sh, for what older releases of torch cannot do on a CPU.

Lint needs no help: it finds the torch that is installed beside it, and writes its fixes for that.
"""

import contextlib
import re
import sys
import traceback
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

NO_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'|AutocastCPU only support Bfloat16|autocast::prioritize")
TOO_NEW_A_JOB = re.compile(r"'torch.amp' has no attribute 'GradScaler'|SDPA requirements in Transformers")


class HalfPrecision(TorchDispatchMode):
    """Stands in for fp16 on the CPU of torch 2.1 and 2.2, whose users have it on their GPUs.

    A missing kernel computes in fp32 and rounds its result. fp16 autocast is bf16 autocast whose casts go to fp16.
    """

    def __init__(self):
        super().__init__()
        self.wants_half = False
        self._make_autocast = torch.autocast.__init__

    @contextlib.contextmanager
    def standing_in(self):
        def make_autocast(autocast, device_type, dtype=None, enabled=True, *args, **kwargs):
            if device_type == "cpu" and dtype is not None:
                self.wants_half = dtype is torch.half if enabled else self.wants_half
                dtype = torch.bfloat16
            self._make_autocast(autocast, device_type, dtype, enabled, *args, **kwargs)

        with mock.patch.object(torch.autocast, "__init__", make_autocast), self:
            yield

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.wants_half and kwargs.get("dtype") is torch.bfloat16:
            kwargs = {**kwargs, "dtype": torch.half}
        if args and isinstance(args[0], float) and str(func._schema.arguments[0].type) == "Tensor":
            args = (torch.tensor(args[0], dtype=torch.double), *args[1:])  # A mode is handed a wrapped number bare.
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not NO_KERNEL.search(str(error)):
                raise
        wide, named = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype is torch.half else x, (args, kwargs))
        wide = [torch.float if each is torch.half else each for each in wide]  # as the input's dtype, in a backward
        result = func(*wide, **named)
        if func._schema.is_mutable and result is wide[0]:
            return args[0].copy_(result)
        return tree_map_only(torch.Tensor, lambda x: x.half() if x.dtype is torch.float else x, result)


def pytest_runtest_setup(item):
    if sys.version_info < (3, 10) and {"firstfault", "diagnosis"} & set(item.fixturenames):
        pytest.skip("only the probe runs on Python 3.9")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    # A second dispatch mode would change what the probe sees, and TorchScript does not work under one.
    is_left_alone = item.path.parent.name == "probe" or re.search(r"\b(script|trace)\b", item.name)
    has_stand_in = torch.__version__ < (2, 3) and not is_left_alone
    with HalfPrecision().standing_in() if has_stand_in else contextlib.nullcontext():
        try:
            return (yield)
        except (RuntimeError, AttributeError, ImportError) as error:
            if NO_KERNEL.search(str(error)):
                pytest.skip("this torch lacks that much of 16-bit arithmetic on the CPU")
            if item.path.parent.name == "probe" and TOO_NEW_A_JOB.search(str(error)) and not passes_the_probe(error):
                pytest.skip("the job itself needs a later torch")
            raise


def passes_the_probe(error):
    return any("firstfault_probe" in frame.filename for frame in traceback.extract_tb(error.__traceback__))
