"""The sentences that people read of a crash's state."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from firstfault_probe.crash.frames import Data

MAX_SHOWN = 4  # values in one sentence
SMALLEST_SHARE = 0.01  # of the memory, for a holder to be named
_HOLDERS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "other": "other tensors",
}


def observations(state: Data) -> list[str]:
    """The most telling first."""
    if state["has_device_failed"]:
        return [*_tables_not_resized(state), "The device had failed, so no tensor was read."]
    if state.get("memory"):
        return [_memory(state["memory"]), *_module(state)]
    return [*_lookup(state), *_values(state)]


def _lookup(state: Data) -> Iterator[str]:
    if not (lookup := state.get("lookup")):
        return
    index, size = lookup["index"], lookup["size"]
    if added := state.get("added_tokens"):
        yield f"Token id {index}, in a table of {size} rows. The token was added at {_where(added[-1]['at'])}."
    elif lookup["kind"] == "embedding":
        yield f"Index {index}, in a table of {size} rows."
    else:
        yield f"Label {index}, with scores for {size} classes."


def _tables_not_resized(state: Data) -> Iterator[str]:
    for added in state.get("added_tokens", [])[-1:]:
        yield (
            f"The tokenizer grew from {added['size_before']} to {added['size_after']} tokens at {_where(added['at'])}, "
            "and an embedding table of the model has too few rows for that."
        )


def _module(state: Data) -> Iterator[str]:
    for module in state.get("modules", [])[-1:]:
        name = f"`{module['name']}` ({module['type']})" if module["name"] else module["type"]
        built = f", built at {_where(module['built_at'])}," if module["built_at"] else ""
        given = _listed(_arrays(module["inputs"]) or module["inputs"]) or "no argument"
        own = _listed(_arrays(module["parameters"]), 1)
        yield f"{name}{built} was called with {given}." + (f" It has {own}." if own else "")


def _values(state: Data) -> list[str]:
    """Of the call that raised and of the innermost module, the nearer to the error first."""
    frames, modules, function = state.get("frames", []), state.get("modules", []), state.get("function")
    told = [each for module in modules[-1:] for each in (*module["inputs"].values(), *module["parameters"].values())]
    # The arguments of a library's private function mean nothing to its user, whose own statement then stands in.
    operands = {} if (function or "_").startswith("_") else _arrays(state.get("operands", {}))
    values = operands or _arrays({name: frame["values"][name] for frame in frames[-1:] for name in frame["named"]})
    if all(each in told for each in values.values()):
        return [*_module(state)]
    sentence = f"{f'`{function}`' if operands else _where(frames)} had {_listed(values)}."
    return [*_module(state), sentence] if function and not operands else [sentence, *_module(state)]


def _arrays(values: Mapping[str, Data]) -> dict[str, Data]:
    return {name: each for name, each in values.items() if "dtype" in each or "items" in each}


def _listed(values: Mapping[str, Data], limit: int = MAX_SHOWN) -> str:
    return ", ".join(f"`{name}` ({_described(each)})" for name, each in list(values.items())[:limit])


def _described(value: Data) -> str:
    if "dtype" in value:
        kind = f"{value['dtype']} {value.get('shape', '')}".strip()
        words = f"{kind} on {value['device']}" if "device" in value else f"NumPy {kind}"
        return words + (f", from {value['lowest']} to {value['highest']}" if "lowest" in value else "")
    if "items" in value:
        is_sequence = all(key.isdigit() for key in value["items"])
        # Where a sequence's items differ, as in a batch that cannot be stacked, the odd ones are what matters.
        kinds = list(
            dict.fromkeys(
                _outline(each) if is_sequence else f"{key} {_outline(each)}" for key, each in value["items"].items()
            )
        )
        return f"{value['type']} of {value['shape'][0]}: {', '.join(kinds[:MAX_SHOWN])}"
    return "None" if value["type"] == "NoneType" else str(value["type"])


def _outline(value: Data) -> str:
    if "items" in value:
        return f"{value['type']} of {value['shape'][0]}"
    return f"{value['dtype']} {value.get('shape', '')}".strip() if "dtype" in value else str(value["type"])


def _memory(memory: Data) -> str:
    holders = memory["holders"]
    found = sum(each["size"] for each in holders)
    total = max(found, memory["allocated"] or 0)
    parts = [_holder(each) for each in holders if each["size"] >= SMALLEST_SHARE * total]
    if total - found >= SMALLEST_SHARE * total:
        parts.append(f"{size_text(total - found)} that Python cannot reach")
    unseen = " What autograd saved is not counted among them: this torch does not show it." * memory["is_partial"]
    return f"Tensors held {size_text(total)} on {memory['device']}: {', '.join(parts)}.{unseen}"


def _holder(holder: Data) -> str:
    size, name = size_text(holder["size"]), holder.get("name")
    if not name:
        return f"{size} of {_HOLDERS[holder['kind']]}"
    if holder["kind"] != "kept":
        return f"{size} in `{name}`"
    if holder["count"] == 1:
        return f"{size} kept in `{name}`" + (" (with its autograd graph)" if holder.get("has_graph") else "")
    graphs = " with their autograd graphs" if holder.get("has_graph") else ""
    return f"{size} kept in `{name}` ({holder['count']:,} tensors{graphs})"


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"


def _where(places: list[Data]) -> str:
    """The innermost, from the working directory if it lies below that."""
    path, line = places[-1]["path"], places[-1]["line"]
    return f"{path.removeprefix(os.getcwd() + os.sep)}:{line}"
