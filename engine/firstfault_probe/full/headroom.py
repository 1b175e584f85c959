"""How near each layer's values came to the largest fp16 number, measured in any precision."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from firstfault_probe.full import operations
from firstfault_probe.full.operations import Operation
from firstfault_probe.layers import Layer
from firstfault_probe.record import number, table
from firstfault_probe.tensors import FP16_MAX, extent, is_checkable, is_finite, mask_level, tensors_in

MAX_ROWS = 30
# Other batches will be larger than those that were seen.
TIGHT_HEADROOM = 4.0


@dataclass
class Row:
    layer: Layer
    output: float = 0.0  # the largest magnitude that the module returned
    product: float = 0.0  # of the matrix products in its own code, which autocast also runs in fp16
    other: float = 0.0  # of its other operations, such as a norm's squares, which the code may keep in fp32
    other_operation: str = ""

    @property
    def headroom(self) -> float:
        """How many times larger the outputs and products could be and still fit in fp16."""
        peak = max(self.output, self.product)
        return FP16_MAX / peak if peak else math.inf

    @property
    def needs_fp32(self) -> bool:
        return self.other > FP16_MAX and self.headroom >= 1


class Headroom:
    def __init__(self) -> None:
        self._rows: dict[Layer, Row] = {}

    @property
    def rows(self) -> list[Row]:
        """One for each module that ran, the tightest first."""
        return sorted(self._rows.values(), key=lambda row: row.headroom)

    def module_returned(self, layer: Layer, output: Any) -> None:
        for tensor in () if layer.is_passing else tensors_in(output):
            row = self._row(layer)
            row.output = max(row.output, _peak(tensor.detach()))

    def computed(self, layer: Layer, operation: Operation, result: Tensor) -> None:
        if layer.is_passing or not is_checkable(result) or not is_finite(result):
            return
        row, peak = self._row(layer), _peak(result)
        if operation.name in operations.PRODUCTS:
            row.product = max(row.product, peak)
        elif peak > row.other:
            row.other, row.other_operation = peak, operation.name

    def lines(self) -> list[str]:
        rows = self.rows
        if not rows:
            return []
        # A norm whose squares overflow belongs in view however small its output, but once for each class is enough.
        by_size = sorted((row for row in rows[MAX_ROWS:] if row.needs_fp32), key=lambda row: row.other)
        shown = [*rows[:MAX_ROWS], *{row.layer.kind: row for row in by_size}.values()]
        cells = [["layer", "output", "products", "headroom", "other values"], *map(_cells, shown)]
        rest = [f"  and {len(rows) - len(shown)} more layers with more headroom"] if len(rows) > len(shown) else []
        return [f"headroom: {_verdict(rows)}", *(f"  {line}" for line in table(cells)), *rest]

    def _row(self, layer: Layer) -> Row:
        if layer not in self._rows:
            self._rows[layer] = Row(layer)
        return self._rows[layer]


def _peak(tensor: Tensor) -> float:
    """The largest magnitude, leaving out masks."""
    low, high = extent(tensor)
    if not low > mask_level(tensor.dtype):
        low, high = extent(tensor.masked_fill(~(tensor > mask_level(tensor.dtype)), 0))
    return max(-low, high)


def _cells(row: Row) -> list[str]:
    headroom = "OVERFLOWS" if row.headroom < 1 else f"{number(row.headroom)}x" if row.headroom < math.inf else "-"
    other = f"{number(row.other)} in {row.other_operation}" if row.other else "-"
    if row.needs_fp32:
        other += ", needs fp32"
    return [str(row.layer), number(row.output), number(row.product) if row.product else "-", headroom, other]


def _verdict(rows: list[Row]) -> str:
    tightest = rows[0]
    peak = f"{tightest.layer} reached {number(max(tightest.output, tightest.product))}, against {number(FP16_MAX)}"
    if tightest.headroom < 1:
        return f"not safe in fp16: {peak}"
    verdict = "close to the fp16 limit" if tightest.headroom < TIGHT_HEADROOM else "fits in fp16 on these inputs"
    proviso = ", provided that the marked values are computed in fp32" if any(row.needs_fp32 for row in rows) else ""
    return f"{verdict}{proviso}: {peak}"
