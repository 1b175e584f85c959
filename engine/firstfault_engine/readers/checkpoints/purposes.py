"""What a saved tensor is for, by its name and its values."""

from pathlib import PurePath
from typing import Literal

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.checkpoint import StoredTensor
from firstfault_engine.readers.metrics.names import is_evaluation

Purpose = Literal[
    "model",
    "optimizer",
    "counter",  # or a scale: it may be large, and is never cast with the model
    "mask",  # holds -inf, or a huge negative number, on purpose
    "record",  # a best score or a running extreme, which starts at Inf, or a loss that was noted
]

MASKED_SHARE = 0.1

_OPTIMIZER = lazy_pattern(r"optim|exp_avg|momentum(?:_buffer|$)|square_avg|(?:^|\.)(?:opt(?:_state\w*)?|state\.\d+)\.")
_PARAMETER = lazy_pattern(r"(?:weight|bias|running_mean|running_var)(?:_\w{1,12})?$")
_MASK = lazy_pattern(r"mask|causal|transitions")
_RECORD = lazy_pattern(
    r"(?<![a-z])(?:scores?|metrics?|loss(?:es)?|history|callbacks|loops|hyper_parameters|kth_value|args|config)(?![a-z])"
    r"|(?<![a-z])(?:best|worst|min|max)(?![a-z])[^.]*$"
)
_COUNTER = lazy_pattern(r"(?<![a-z])(?:count(?:s|er)?|steps?|seen|num|total|scaler?|scales|scheduler)(?![a-z])[^.]*$")


def purpose_of(tensor: StoredTensor) -> Purpose:
    name, bad = tensor.name.lower(), tensor.bad
    if _OPTIMIZER.search(name) or "optim" in PurePath(tensor.file).name.lower():
        return "record" if "param_groups" in name else "optimizer"
    # No training leaves that many at -inf, and none at +inf or NaN.
    is_filled = bad.negative >= max(MASKED_SHARE * tensor.size, 2) and not name.endswith("weight")
    if not bad.nan and bad.negative == bad.inf + bad.large and (is_filled or _MASK.search(name)):
        return "mask"
    if _PARAMETER.search(name):
        return "model"
    if _RECORD.search(name) or is_evaluation(name):
        return "record"
    return "counter" if tensor.size == 1 or _COUNTER.search(name) else "model"
