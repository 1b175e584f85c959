"""What was measured, a line each: the values at the crash, the course of the metrics, and the saved tensors."""

from collections.abc import Iterator, Mapping

from firstfault_engine.model.crash import CrashState, ValueSummary
from firstfault_engine.model.report import Report, Series

_POINTS = 5  # shown of a metric's course, and as many of its end


def crash_lines(state: CrashState) -> Iterator[str]:
    """Yields the values from the failing call outwards."""
    yield from _named(f"{state.function or 'the failing call'}() got", state.operands)
    if lookup := state.lookup:
        yield f"{lookup.kind} index {lookup.index}, in a table of {lookup.size}"
    if memory := state.memory:
        for holder in memory.holders:
            name = f" in {holder.name}" if holder.name else ""
            yield f"memory on {memory.device}: {holder.size:,} bytes, {holder.kind}{name}"
    for module in reversed(state.modules[-2:]):
        sizes = ", ".join(f"{name}={size}" for name, size in module.sizes.items())
        built = "".join(f", built at {place.path}:{place.line}" for place in module.built_at[-1:])
        values = {**module.inputs, **module.parameters}
        yield from _named(f"module {module.name or 'at the top'}: {module.type}({sizes}){built}", values)
    for frame in reversed(state.frames):
        named_first = dict(sorted(frame.values.items(), key=lambda item: item[0] not in frame.named))
        yield from _named(f"{frame.path}:{frame.line} in {frame.function}", named_first)


def metric_lines(report: Report) -> Iterator[str]:
    for series in report.metrics:
        if series.points:
            bad = "" if series.first_bad_step is None else f", first bad at {series.first_bad_step}"
            yield f"{series.name} by {series.axis}{bad}: {_course(series)}"


def checkpoint_lines(report: Report) -> Iterator[str]:
    for checkpoint in report.checkpoints:
        yield f"{checkpoint.path}: {checkpoint.state}, {checkpoint.tensors:,} tensors read"
        for each in checkpoint.bad:
            counts = f"{each.nan:,} NaN, {each.inf:,} Inf, {each.beyond_fp16:,} beyond fp16"
            yield f"  {each.name} ({each.dtype}, {each.size:,} values): {counts}"


def _named(heading: str, values: Mapping[str, ValueSummary]) -> Iterator[str]:
    if values:
        yield heading
        yield from (f"  {name}: {_summary(value)}" for name, value in values.items())


def _summary(value: ValueSummary) -> str:
    items = ", ".join(f"{key}: {_summary(item)}" for key, item in value.items.items())
    parts = [
        value.type,
        value.shape is not None and str(value.shape),
        value.dtype,
        value.device,
        value.requires_grad and "requires_grad",
        value.lowest is not None and f"from {value.lowest} to {value.highest}",
        value.number is not None and f"= {value.number}",
        items and f"{{{items}}}",
    ]
    return " ".join(part for part in parts if isinstance(part, str) and part)


def _course(series: Series) -> str:
    """Some points from all over it, its peak, and those up to where it went bad or ended."""
    points = series.points
    bad = series.first_bad_step
    end = next((index for index, (step, _) in enumerate(points) if bad is not None and step >= bad), len(points) - 1)
    peak = max(range(len(points)), key=lambda index: points[index][1] or 0)
    spread = range(0, len(points), len(points) // _POINTS + 1)
    chosen = sorted({*spread, peak, *range(max(end - _POINTS + 1, 0), end + 1), len(points) - 1})
    shown = (points[index] for index in chosen)
    return ", ".join(f"{step}: {'not finite' if value is None else format(value, '.4g')}" for step, value in shown)
