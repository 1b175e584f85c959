"""Reads tensors without changing them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.record import number

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
WIDE_FLOATS = FLOATS - {torch.float16}
FLOAT8S = frozenset(dtype for name, dtype in vars(torch).items() if name.startswith(("float8_e4m3", "float8_e5m2")))
ALL_FLOATS = FLOATS | FLOAT8S
PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
PRECISIONS.update(dict.fromkeys(FLOAT8S, "fp8"))
FP16_MAX = 65504.0
MAX_NESTING = 4

# Below this a value is a mask such as -1e9 or finfo.min, not data.
MASK_BELOW = -1e8
# Scores added to a finfo.min mask move it by little.
MASK_SHARE_OF_LIMIT = 0.98

Extent = tuple[float, float]

# For the probe's own operations in a hook, which no dispatch mode should see.
unobserved = torch._C._DisableTorchDispatch
# Returns the number in a tensor with no axes. It is faster than `item`, which is dispatched as an operation.
number_in: Callable[[Tensor], Any] = Tensor.tolist


def is_checkable(value: object) -> bool:
    """Whether it is a dense tensor of 16 bits or more, whose values can be read."""
    return isinstance(value, Tensor) and value.dtype in FLOATS and is_dense(value)


def is_dense(tensor: Tensor) -> bool:
    """Whether it has values in memory of its own, unlike a fake, sparse, sharded, meta or empty tensor."""
    return (
        (type(tensor) is Tensor or not has_own_dispatch(type(tensor)))
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and tensor.numel() > 0
        # Forward-mode autograd has zeros without memory, and inside a dispatch mode reading one is a segfault.
        and not tensor._is_zerotensor()
        # Reading a value back would break the capture of a CUDA graph.
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def must_wait_for(tensor: Tensor) -> bool:
    """Whether reading a number back from the tensor's device stalls it."""
    return not (tensor.is_cpu or tensor.is_meta)


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def tensors_in(value: Any, depth: int = MAX_NESTING) -> list[Tensor]:
    """The checkable tensors of a result or an argument, in order."""
    return [tensor for tensor in all_tensors_in(value, depth) if is_checkable(tensor)]


def all_tensors_in(value: Any, depth: int = MAX_NESTING) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, Mapping)):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if depth and isinstance(value, (tuple, list, Mapping)):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in all_tensors_in(item, depth - 1)]
    return []


def is_finite(tensor: Tensor) -> bool:
    if tensor.dim() == 0:
        return math.isfinite(tensor.item())
    # A sum is the cheapest pass that no Inf or NaN survives. In fp16 it would too often overflow by itself.
    if tensor.dtype in WIDE_FLOATS and math.isfinite(tensor.sum().item()):
        return True
    return all(map(math.isfinite, extent(tensor)))


def extent(tensor: Tensor) -> Extent:
    """The lowest and the highest value. Both are NaN if any value is."""
    low, high = extent_on_device(tensor)
    return low.item(), high.item()


def extent_on_device(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest value as tensors, with no wait for the device and no copy of the tensor."""
    if tensor.dtype in FLOAT8S:
        # There are no kernels for these. Read as signed and as unsigned bytes, the extremes are among four codes.
        codes = [end.view(torch.uint8) for kind in (torch.int8, torch.uint8) for end in _ends(tensor.view(kind))]
        return _ends(torch.stack(codes).view(tensor.dtype).float())
    return _ends(tensor)


def _ends(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if not tensor.is_contiguous():
        axes = sorted(((step, size) for step, size in zip(tensor.stride(), tensor.shape) if step), reverse=True)
        tensor = tensor.as_strided([size for _, size in axes], [step for step, _ in axes])
    if tensor.is_contiguous():  # aminmax would copy any other.
        try:
            return torch.aminmax(tensor)
        except RuntimeError:  # Before torch 2.2, CPUs have no 16-bit kernel for it.
            pass
    return tensor.amin(), tensor.amax()


def mask_level(dtype: torch.dtype) -> float:
    return max(MASK_BELOW, torch.finfo(dtype).min * MASK_SHARE_OF_LIMIT)


def largest_finite(tensor: Tensor) -> float:
    return float(_computable(tensor).nan_to_num(0.0, 0.0, 0.0).abs().max().item())


def bad_values(tensor: Tensor) -> dict[str, int]:
    tensor = _computable(tensor)
    counts = {"NaN": tensor.isnan().sum(), "+Inf": tensor.isposinf().sum(), "-Inf": tensor.isneginf().sum()}
    return {name: int(count) for name, count in counts.items() if count}


def _computable(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.dtype in FLOAT8S else tensor


def type_and_shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def describe(tensor: Tensor) -> str:
    """The tensor as text, such as "float16 [2, 8], largest 1,200 (limit 65,504), 3 +Inf"."""
    size = f"largest {number(largest_finite(tensor))} (limit {number(torch.finfo(tensor.dtype).max)})"
    return ", ".join([type_and_shape(tensor), size, *(f"{n:,} {name}" for name, n in bad_values(tensor).items())])
