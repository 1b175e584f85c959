"""What the tensors of a run's checkpoints say: the events, and the list for the report."""

from collections.abc import Iterator
from pathlib import PurePath

from firstfault_engine.model.checkpoint import Contents, StoredTensor
from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.lines import Line
from firstfault_engine.model.report import BadTensor, CheckedCheckpoint
from firstfault_engine.model.run import Run
from firstfault_engine.readers.checkpoints.purposes import purpose_of
from firstfault_engine.readers.text.job import list_names

MAX_LISTED_TENSORS = 200
_QUOTED_TENSORS = 6


def checkpoint_events(run: Run) -> Iterator[Event]:
    """Yields one event of each kind, for the newest checkpoint that shows it."""
    read, job = run.checkpoints, run.inputs
    if spoilt := [each for each in read if each.not_finite]:
        # Beside a log, one that nothing ties to the job may be another run's.
        own = {save.contents.name for save in run.saves if save.contents}
        given = [each for each in spoilt if not job.has_log or each.name in own or each.path in job.named_checkpoints]
        severity = Severity.FATAL if given else Severity.WARNING
        yield _event("checkpoint-not-finite", (given or spoilt)[0], (given or spoilt)[0].not_finite, severity, run)
    if not job.has_log and (cut := next((each.cut for each in read if each.cut), None)):
        text = f"{PurePath(cut.source).name} {cut.reason}"
        yield Event("inferred", Line(cut.source, 1, text, text), "checkpoint-cut-short", facts={"phase": "resume"})
    if large := next((each for each in read if each.beyond_half and not each.not_finite), None):
        yield _event("checkpoint-beyond-fp16", large, large.beyond_half, Severity.WARNING, run)


def checked_checkpoints(run: Run) -> list[CheckedCheckpoint]:
    return [
        CheckedCheckpoint(
            path=each.name,
            state="not-finite" if each.not_finite else "cut" if each.cut else "unread" if each.unread else "clean",
            tensors=each.tensors,
            bad=[
                BadTensor(name=name, file=file, dtype=dtype, size=size, nan=bad.nan, inf=bad.inf, beyond_fp16=bad.large)
                for file, _, name, dtype, size, bad in (*each.not_finite, *each.beyond_half)[:MAX_LISTED_TENSORS]
            ],
        )
        for each in run.checkpoints
    ]


def last_clean(read: list[Contents], spoilt: Contents) -> Contents | None:
    """Returns the clean checkpoint beside a spoilt one: a numbered one, or else the one that changed last."""
    folders = (spoilt.path.parent, spoilt.path)  # a final model may lie in the folder of the checkpoints
    beside = [each for each in read if each.is_clean and each.tensors and each.path.parent in folders]
    return min(beside, key=lambda each: each.step is None, default=None)


def _event(signal: str, contents: Contents, tensors: list[StoredTensor], severity: Severity, run: Run) -> Event:
    tensors = sorted(tensors, key=lambda tensor: purpose_of(tensor) == "optimizer")
    first, *others = map(_line_on, tensors[:_QUOTED_TENSORS])
    facts = {
        "checkpoint": contents.name,
        "tensors": list_names([f"`{tensor.name}`" for tensor in tensors]),
        "tensor_count": f"{len(tensors):,} of {contents.tensors:,}",
    }
    if purpose_of(tensors[0]) == "optimizer":
        facts["optimizer_only"] = "true"
    if all(tensor.dtype == "float16" and not tensor.bad.nan for tensor in tensors):
        facts["overflowed_half"] = "true"
    if clean := last_clean(run.checkpoints, contents):
        # The steps' own losses may speak for a still earlier one.
        facts |= {"has_clean": "true"} if run.timelines.has_progress else {"last_clean": clean.name}
    return Event("inferred", first, signal, severity, facts, others)


def _line_on(tensor: StoredTensor) -> Line:
    counts = zip(tensor.bad, ("NaN", "Inf", "beyond fp16"), strict=False)
    held = ", ".join(f"{count:,} {what}" for count, what in counts if count)
    text = f"{tensor.name}: {held} in {tensor.size:,} values ({tensor.dtype})"
    return Line(tensor.file, tensor.number, text, text)
