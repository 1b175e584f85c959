"""The report's pictures: which ranks met which fate, and the metrics up to the first bad step."""

import math
from collections.abc import Callable, Sequence

from firstfault.render.html.page import Content, Markup, tag
from firstfault_engine.model.report import RankGroup, Series

_NAMES = {"loss": "Loss", "grad_norm": "Gradient norm", "loss_scale": "Loss scale"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 314, 8, 102
_WIDEST_LINEAR_RATIO = 100  # beyond it a spike would flatten the rest of the curve
_NUMBERED_RANKS = 64
_MOST_RANKS = 16_384  # that get a cell each; a log may name any number


def rank_grid(groups: Sequence[RankGroup], world: int) -> Markup | None:
    """Returns a cell for each of the job's ranks, coloured by its part in the failure."""
    if world > _MOST_RANKS:
        return None
    roles = {rank: group.role for group in reversed(groups) for rank in group.ranks}
    is_numbered = world <= _NUMBERED_RANKS
    cells = [
        tag("span", str(rank) if is_numbered else None, class_=f"is-{roles.get(rank, 'silent')}", title=f"rank {rank}")
        for rank in range(world)
    ]
    return tag("div", cells, class_="grid numbered" if is_numbered else "grid", aria_hidden="true")


def plot(series: Series) -> Markup | None:
    values = [value for _, value in series.points if value is not None and math.isfinite(value)]
    steps = [step for step, _ in series.points]
    if not values or len(set(steps)) < 2:
        return None
    low, high, first, last = min(values), max(values), min(steps), max(steps)
    logarithmic = low > 0 and high / low > _WIDEST_LINEAR_RATIO
    x_of = _scale(first, last, _LEFT, _RIGHT, float)
    y_of = _scale(low, high, _BOTTOM, _TOP, math.log if logarithmic else float)
    name = _NAMES.get(series.name, series.name)
    unit = "log line" if series.axis == "line" else "step"
    bad_step = series.first_bad_step
    marked = None if bad_step is None else f"first bad {unit}: {bad_step:,}"
    picture = tag(
        "svg",
        None if bad_step is None else _onset(min(max(x_of(bad_step), _LEFT), _RIGHT)),
        tag("path", class_="axis", d=f"M{_LEFT} {_TOP}V{_BOTTOM + 4}H{_RIGHT}", fill="none"),
        tag("path", class_="curve", d=_curve(series, x_of, y_of)),
        [_label(_number(value), _LEFT - 5, y_of(value) + 3, "end") for value in sorted({low, high})],
        _label(f"{first:,}", _LEFT, _BOTTOM + 17, "start"),
        _label(f"{unit} {last:,}", _RIGHT, _BOTTOM + 17, "end"),
        viewBox=f"0 0 320 {_BOTTOM + 22}",
        role="img",
        aria_label=f"{name}, between {_number(low)} and {_number(high)} over {unit}s {first} to {last}",
    )
    scale_note = tag("span", " (log scale)", class_="muted") if logarithmic else None
    caption = tag("figcaption", name, scale_note, marked and [" · ", tag("span", marked, class_="bad")])
    return tag("figure", caption, picture)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}".replace("e+0", "e").replace("e-0", "e-")


def _scale(low: float, high: float, start: int, end: int, warp: Callable[[float], float]) -> Callable[[float], float]:
    span = warp(high) - warp(low)
    return lambda value: round(start + (end - start) * ((warp(value) - warp(low)) / span if span else 0.5), 1)


def _curve(series: Series, x_of: Callable[[float], float], y_of: Callable[[float], float]) -> str:
    """A path that breaks off at each NaN."""
    moves = []
    drawing = False
    for step, value in series.points:
        if value is None or not math.isfinite(value):
            drawing = False
            continue
        point = f"{x_of(step)} {y_of(value)}"
        moves.append(f"L{point}" if drawing else f"M{point}h0")
        drawing = True
    return "".join(moves)


def _onset(x: float) -> Content:
    shade = tag("rect", class_="after", x=x, y=_TOP, width=round(_RIGHT - x, 1), height=_BOTTOM + 4 - _TOP)
    return [shade, tag("path", class_="onset", d=f"M{x} {_TOP}V{_BOTTOM + 4}")]


def _label(text: str, x: float, y: float, anchor: str) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)
