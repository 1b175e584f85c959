"""Reads the tensors of a run's checkpoints: of each series the newest first, as far back as the first clean one."""

import os
from collections.abc import Callable
from contextlib import suppress

from firstfault_engine.errors import InputError
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.checkpoint import Contents
from firstfault_engine.model.job_log import Unread
from firstfault_engine.model.run import Run
from firstfault_engine.readers.checkpoints.formats.layout import CutShort, NotReadable
from firstfault_engine.readers.checkpoints.formats.scanning import scan_file
from firstfault_engine.readers.checkpoints.names import is_numbered
from firstfault_engine.readers.checkpoints.purposes import purpose_of
from firstfault_engine.readers.checkpoints.series import missing_shard, series_of
from firstfault_engine.readers.files.documents import TRAINER_STATE
from firstfault_engine.readers.files.folders import name_of, reason_of
from firstfault_engine.readers.text.job import list_names

# Of the checkpoints that only lie beside a log.
MAX_BYTES_BESIDE_LOG = 1024**3
MAX_BYTES_AFTER_NAN = 16 * 1024**3

_PROGRESS_BYTES = 16 * 1024**2
_OF_A_MODEL = lazy_pattern(r"(?i)model|ckpt|checkpoint|last|best|final|weights|state|snapshot|safetensors")


def read_contents(run: Run) -> None:
    """Raises InputError if checkpoints are all that was given, and none of them can be read."""
    job, named = run.inputs, set(run.inputs.named_checkpoints)
    has_nan = any(series.not_finite for series in job.series)
    reader = _Reader(job.on_progress, MAX_BYTES_AFTER_NAN if has_nan else MAX_BYTES_BESIDE_LOG)
    too_large = []
    for series in series_of([*job.checkpoints, *named], named):
        is_asked = not job.has_log or series[0].path in named or not named.isdisjoint(series[0].files)
        if not (is_asked or len(series) > 1 or _may_be_checkpoint(series[0])):
            continue
        for index, contents in enumerate(series):
            if not is_asked and _size_of(contents) > reader.allowance:
                too_large.append(contents.name)
                break
            # Of those before the one that is reported, a single bad tensor says enough.
            reader.read(contents, in_full=not any(newer.not_finite for newer in series[:index]))
            if contents.unread and not is_asked and not contents.is_spoilt:
                break
            run.checkpoints.append(contents)
            # A job that still runs may be writing it.
            job.unread += filter(None, [contents.unread, contents.cut if job.has_log else None])
            if contents.is_clean and contents.tensors:
                break
    if too_large:
        run.notes.append(f"Too large to check for NaN unasked: {list_names(too_large)}. Name one to have it read.")
    if run.checkpoints and not (job.has_log or job.series):
        _refuse_if_none_was_read(run.checkpoints)


def _refuse_if_none_was_read(read: list[Contents]) -> None:
    """A cut one among several is a finding instead."""
    if any(each.not_finite or (each.is_clean and each.tensors) for each in read):
        return
    if len(read) == 1 or not any(each.cut for each in read):
        empty = Unread(read[0].name, "holds no tensor of floats. NumPy arrays and integers are not checked")
        problem = next(filter(None, (each.cut or each.unread for each in read)), empty)
        raise InputError(f"{problem.source} {problem.reason}")


def _may_be_checkpoint(contents: Contents) -> bool:
    """`torch.save` also writes data sets and predictions, in which a NaN may only be a gap."""
    return contents.path.is_dir() or is_numbered(contents.name) or bool(_OF_A_MODEL.search(contents.path.name))


def _size_of(contents: Contents) -> int:
    size = 0
    for file in contents.files:
        with suppress(OSError):
            size += file.stat().st_size
    return size


class _Reader:
    def __init__(self, progress: Callable[[int, int | None], None] | None, allowance: int) -> None:
        self.allowance = allowance  # the bytes that may still be read unasked
        self._progress = progress
        self._done = self._shown = self._total = 0

    def read(self, contents: Contents, *, in_full: bool) -> None:
        self._done, self._shown, self._total = 0, 0, _size_of(contents)
        contents.has_trainer_state = os.path.exists(contents.path / TRAINER_STATE)
        if not contents.files:
            contents.unread = Unread(contents.name, "holds no safetensors file and none of `torch.save`")
        elif contents.path.is_dir() and (shard := missing_shard(contents.files)):
            contents.cut = Unread(contents.name, f"is cut short: its shard {name_of(shard.name)} is missing")
        for file in contents.files:
            if contents.cut or (contents.not_finite and not in_full):
                return
            try:
                for tensor in scan_file(file, self._advance):
                    contents.tensors += 1
                    purpose = purpose_of(tensor) if any(tensor.bad) else None
                    if (tensor.bad.nan or tensor.bad.inf) and purpose not in ("mask", "record"):
                        contents.not_finite.append(tensor)
                        if not in_full:
                            return
                    elif purpose == "model":
                        contents.beyond_half.append(tensor)
            except CutShort as error:
                contents.cut = Unread(name_of(file), str(error))
            except (NotReadable, OSError) as error:
                reason = str(error) if isinstance(error, NotReadable) else f"cannot be read ({reason_of(error)})"
                contents.unread = contents.unread or Unread(name_of(file), reason)

    def _advance(self, size: int) -> None:
        self._done += size
        self.allowance -= size
        if self._progress and self._done - self._shown >= _PROGRESS_BYTES:
            self._shown = self._done
            self._progress(self._done, max(self._total, self._done))
