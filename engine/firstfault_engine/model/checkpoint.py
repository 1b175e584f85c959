"""What the files of a checkpoint hold."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.model.job_log import Unread


class BadValues(NamedTuple):
    nan: int = 0
    inf: int = 0
    large: int = 0  # finite, and Inf once cast to fp16
    negative: int = 0  # of those that are Inf or large


class StoredTensor(NamedTuple):
    file: str
    number: int  # among the file's tensors of floats, from 1
    name: str
    dtype: str
    size: int
    bad: BadValues


@dataclass(slots=True)
class Contents:
    """One checkpoint, as far as it was read."""

    path: Path  # its file, or the folder of its files
    name: str
    files: list[Path]
    step: int | None = None
    has_trainer_state: bool = False
    tensors: int = 0  # of floats
    not_finite: list[StoredTensor] = field(default_factory=list)  # less those that hold such values on purpose
    beyond_half: list[StoredTensor] = field(default_factory=list)  # weights only
    cut: Unread | None = None
    unread: Unread | None = None  # a file that is in no format that is known, or is damaged

    @property
    def is_spoilt(self) -> bool:
        return bool(self.not_finite or self.cut)

    @property
    def is_clean(self) -> bool:
        return not (self.is_spoilt or self.unread)
