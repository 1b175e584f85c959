"""Works out how long a job may be silent before it counts as stalled."""

import re
from collections import deque
from statistics import median

MIN_TIMEOUT = 30.0  # seconds
SLOW_PHASE_FACTOR = 20  # times that, before the pace is known and while the job saves, evaluates or compiles
USUAL_GAPS = 30
LONGEST_GAPS = 3

_GAPS_NEEDED = 3
_SLOW_PHASES = re.compile(rb"sav|checkpoint|eval|validat|compil|load|tokeniz|testing|predicting|generating|sampling")
_LAST_LINES = 5  # of a piece of output, that may announce a phase
_LAST_BYTES = 1_000


class StallTimeout:
    """Learns the gaps between steps, and derives the timeout from them."""

    def __init__(self, min_timeout: float) -> None:
        self._min_timeout = min_timeout
        self._gaps: deque[float] = deque(maxlen=64)
        self._longest = 0.0
        self._last_arrival: float | None = None
        self._recent_steps: deque[int] = deque(maxlen=4)
        self._bursts: list[float] = []  # the wait for each of the first steps, shared out where several came at once
        self.is_slow_phase = False  # one has been announced since the last step

    def note_output(self, text: bytes, has_new_step: bool) -> None:
        """Looks for the announcement of a slow phase. Its details, and other ranks' lines, may follow that."""
        self.is_slow_phase &= not has_new_step
        for line in reversed(text[-_LAST_BYTES:].lower().strip().splitlines()[-_LAST_LINES:]):
            if b"loss" not in line:
                self.is_slow_phase |= bool(_SLOW_PHASES.search(line))
            elif has_new_step:
                break

    def note_steps(self, now: float, waited: float, step: int | None, count: int) -> None:
        """Records that `count` lines of progress up to `step` came, `waited` seconds after the output before."""
        if step is not None:
            if step in self._recent_steps:
                return  # another rank at the same step says nothing of how long a step takes
            count = min(count, abs(step - self._recent_steps[-1]) if self._recent_steps else step + 1)
            self._recent_steps.append(step)
        if self._last_arrival is not None:
            self.note_gap(now - self._last_arrival)
        self._last_arrival = now
        if not self.is_measured:
            self._bursts = [*self._bursts[-_GAPS_NEEDED:], *[waited / count] * min(count, _GAPS_NEEDED + 1)]

    def note_gap(self, seconds: float) -> None:
        if seconds > 0:
            self._gaps.append(seconds)
            self._longest = max(self._longest, seconds)

    @property
    def is_measured(self) -> bool:
        return len(self._gaps) >= _GAPS_NEEDED

    @property
    def usual_gap(self) -> float | None:
        if self.is_measured:
            return median(self._gaps)
        return max(self._bursts) if len(self._bursts) > _GAPS_NEEDED else None

    def seconds(self, is_slow_phase: bool) -> float:
        """Returns how long a silence must last to be a stall."""
        usual = self.usual_gap
        least = self._min_timeout * (SLOW_PHASE_FACTOR if is_slow_phase or usual is None else 1)
        return max(least, USUAL_GAPS * (usual or 0), LONGEST_GAPS * self._longest)
