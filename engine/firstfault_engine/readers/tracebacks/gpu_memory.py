"""Reads the figures of a GPU out-of-memory message."""

import re

_GIB = 1 << 30
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": _GIB, "TiB": 1 << 40}
_SIZE = r"(\d{1,12}(?:\.\d{1,3})?) (bytes|[KMGT]iB)"
# Each figure as PyTorch has worded it since 2.1 ("capacty" included), then as it did before.
_FIGURES = {
    "wanted": ("Tried to allocate SIZE",),
    "total": ("total capaci?ty of SIZE", "SIZE total capacity"),
    "free": ("of which SIZE is free", "SIZE free"),
    "process": ("this process has SIZE memory in use",),
    "allocated": ("SIZE is allocated by PyTorch", "SIZE already allocated"),
    "cached": ("SIZE is reserved by PyTorch but unallocated", "SIZE cached"),
    "reserved": ("SIZE reserved in total",),
}
OWN_OVERHEAD = 2 * _GIB  # a process's CUDA context and NCCL buffers, where the message does not give them
OTHERS_SHARE = 0.10  # of the GPU: with less, evicting the other processes would only put the failure off
LARGE_SHARE = 0.10  # of the GPU: a tensor of this size is itself the trouble, and not the last straw
FRAGMENTED_SHARE = 0.08  # of the GPU: a healthy allocator keeps a few percent in blocks that it cannot use


def memory_facts(message: str) -> dict[str, str]:
    """`memory.<figure>` and `memory.kind`, for an allocator's report."""
    if "Tried to allocate" not in message:
        return {}
    sizes = _sizes(message)
    facts = {f"memory.{name}": _shown(size) for name, size in sizes.items()}
    if kind := _kind(sizes):
        facts["memory.kind"] = kind
    if "total" in sizes and sizes.get("wanted", 0) >= LARGE_SHARE * sizes["total"]:
        facts["memory.is_large"] = "true"
    if 0 < sizes.get("wanted", 0) <= sizes.get("free", 0):
        facts["memory.freed_since"] = "true"  # PyTorch asks what is free only after the allocation has failed
    if "total capacity;" in message:
        facts["memory.old_allocator"] = "true"  # before 2.1, which refuses to start with expandable_segments
    return facts


def _sizes(message: str) -> dict[str, float]:
    sizes = {}
    for name, wordings in _FIGURES.items():
        found = next(filter(None, (re.search(wording.replace("SIZE", _SIZE), message) for wording in wordings)), None)
        if found:
            sizes[name] = float(found[1]) * _UNITS[found[2]]
    if {"reserved", "allocated"} <= sizes.keys():
        sizes["cached"] = max(sizes.pop("reserved") - sizes["allocated"], 0)
    if {"total", "free", "allocated", "cached"} <= sizes.keys():
        own = sizes.get("process", sizes["allocated"] + sizes["cached"] + OWN_OVERHEAD)
        sizes["others"] = max(sizes["total"] - sizes["free"] - own, 0)
    return sizes


def _kind(sizes: dict[str, float]) -> str | None:
    if not {"wanted", "total"} <= sizes.keys():
        return None
    if sizes["wanted"] > sizes["total"]:
        return "one-tensor"
    if "others" not in sizes:
        return None
    lacking = sizes["wanted"] - sizes["free"]
    # Where the message lacks the process's own use, the others' is a guess, and must cover the whole request.
    if sizes["others"] >= max(lacking if "process" in sizes else sizes["wanted"], OTHERS_SHARE * sizes["total"]):
        return "other-process"
    if sizes["cached"] >= max(lacking, FRAGMENTED_SHARE * sizes["total"]):
        return "fragmentation"
    return "full"


def _shown(size: float) -> str:
    return f"{size / _GIB:.2f} GiB" if size >= _GIB else f"{size / _UNITS['MiB']:.0f} MiB"
