"""Reads the numbers that the checks ask for back from the device together, once in a step."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firstfault_probe.tensors import all_tensors_in, is_dense
from firstfault_probe.training import taps
from firstfault_probe.training.loop import Loop, Observer

MAX_WAITING_PASSES = 64  # in a job with no optimizer, each pass is a step
MAX_TENSORS = 8  # of a batch
SAMPLED = 61  # values of a tensor

Answer = Callable[[list[float]], None]


class Reads(Observer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._asked: list[tuple[Tensor, Answer]] = []
        self._since = 0
        self._has_optimizer = False

    def ask(self, numbers: list[Tensor], answer: Answer) -> None:
        """Call back with all their values when the step ends."""
        if not self._asked:
            self._since = self.loop.passes
        self._asked.append((joined(numbers), answer))

    def optimizer_made(self, optimizer: Any) -> None:
        self._has_optimizer = True

    def after_backward(self) -> None:
        if self._asked and (not self._has_optimizer or self.loop.passes - self._since >= MAX_WAITING_PASSES):
            self._read()

    def after_step(self, optimizer: Any) -> None:
        if self._asked:
            self._read()

    def _read(self) -> None:
        asked, self._asked = self._asked, []
        values = joined([numbers for numbers, _ in asked]).tolist()
        for numbers, answer in asked:
            taps.safely(answer, values[: len(numbers)])
            del values[: len(numbers)]


def plain_tensors(value: Any) -> list[Tensor]:
    """Those whose values can be read, and on which an operation runs no code of a subclass."""
    return [each for each in all_tensors_in(value) if type(each) is Tensor and is_dense(each) and not each.is_complex()]


def samples_of(tensors: list[Tensor]) -> list[Tensor]:
    """A few numbers that tell one batch from another."""
    flat = [each.detach().reshape(-1) for each in tensors[:MAX_TENSORS]]
    return [part for each in flat for part in (each[:: len(each) // SAMPLED + 1], each.sum(dtype=torch.float32))]


def fingerprint(values: list[float]) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()


def joined(numbers: list[Tensor]) -> Tensor:
    """All their values in one row, on the device that any of them is on."""
    device = next((each.device for each in numbers if not each.is_cpu), numbers[0].device)
    return torch.cat(
        [each.detach().reshape(-1).to(device, torch.float32, non_blocking=each.is_cpu) for each in numbers]
    )
