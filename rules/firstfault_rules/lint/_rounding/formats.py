"""Says which 16-bit format a value is in, and how coarse that is."""

from firstfault_engine.analysis.precision import Precision

LAST_EXACT = {"fp16": 2048, "bf16": 256}  # every whole number up to this one is held


def coarsest(precision: Precision) -> Precision | None:
    """Returns the precision as bf16 if it can be that, else as it is. None if it cannot be in 16 bits."""
    if precision.can_be_bf16:
        return precision._replace(dtype="bf16", origin=precision.bf16)
    return precision if precision.is_at_risk else None


def format_of(precision: Precision) -> str:
    """Returns the format to judge a precision by. For an unknown one that is bf16, the coarser."""
    return "fp16" if precision.dtype == "fp16" else "bf16"


def held_in(precision: Precision) -> str:
    """Returns the words between a verb's subject and the format's name: "are in bf16" or "may be in bf16"."""
    return f"{'may be' if precision.dtype == 'unknown' else 'are'} in {format_of(precision)}"
