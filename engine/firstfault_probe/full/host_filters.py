"""Whether code that takes a number out of torch, where the probe cannot follow it, tests for NaN itself."""

from __future__ import annotations

import dis
import functools
from types import CodeType

from firstfault_probe.full import operations
from firstfault_probe.places import running_code

FILTERS = operations.names("""
    isfinite isinf isna isnan nan_to_num nanmax nanmean nanmedian nanmin nanstd nansum nanvar notna
""")  # fmt: skip
# Torch has functions of the same names, which the probe follows by itself.
MODULES = ("math", "np", "numpy", "pandas", "pd")


def caller_filters_nan() -> bool:
    return any(map(_filters_nan, running_code()))


@functools.lru_cache(maxsize=256)
def _filters_nan(code: CodeType) -> bool:
    if not FILTERS.isdisjoint(code.co_names):
        steps = list(dis.get_instructions(code))
        for before, step in zip(steps, steps[1:]):
            is_filter = isinstance(step.argval, str) and step.argval in FILTERS
            if is_filter and (step.opname in ("LOAD_GLOBAL", "LOAD_NAME") or before.argval in MODULES):
                return True
    comprehensions = [each for each in code.co_consts if isinstance(each, CodeType) and each.co_name.startswith("<")]
    return any(map(_filters_nan, comprehensions))
