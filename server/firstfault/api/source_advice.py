"""Puts the advice on a NaN to what the job's source shows."""

from collections.abc import Iterator
from pathlib import Path

from firstfault.api.frames import files_in_command, frames
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.analysis.training_traits import training_traits, unguarded_operations
from firstfault_engine.diagnosis.advice.narrowing import narrow_advice, promote_advice
from firstfault_engine.model.report import Report
from firstfault_rules.failures import load_catalogue

_MAX_PLACES = 3
_SAID = {
    "trains": "updates no weights",
    "dtype": "uses no half precision",
    "has_attention": "has no attention",
    "clips": "clips its gradients",
}


def heed_source(report: Report, linters: dict[Path, Linter]) -> Iterator[None]:
    """Drops the fixes and hypotheses that these files rule out. Yields after each small piece of work."""
    cause = report.cause
    if cause is None or cause.category != "numerics" or cause.is_observed:
        return
    named = {word for word in files_in_command(report) if word.endswith(".py")}
    scripts = [file for file in linters if file.name in named]
    is_elsewhere = bool(named and not scripts) or any(frame.local_path is None for frame in frames(cause)[:1])
    if is_elsewhere:
        return
    traits = yield from training_traits(linters, scripts, lambda file: linters[file].module_of(file))
    if report.environment.get("dtype") in ("fp16", "bf16"):  # the log knows better
        traits.pop("dtype", None)
    if traits:
        narrow_advice(report, traits, load_catalogue().frameworks)
        *others, last = (_SAID[name] for name in traits)
        said = f"The source {', '.join([*others, f'and {last}']) if others else last}, so advice on that is left out."
        report.notes = list(dict.fromkeys([*report.notes, said]))
    if "dtype" in traits:  # with overflow ruled out, these are the likeliest
        places = []
        for file in scripts or linters:
            module = linters[file].module_of(file)
            places += [f"{file.name}:{call.lineno}" for call in (unguarded_operations(module) if module else ())]
            yield
        if places and (entry := load_catalogue().get(cause.id)):
            seen = (
                f"The source has an unguarded `log` or root at {', '.join(list(dict.fromkeys(places))[:_MAX_PLACES])}."
            )
            promote_advice(cause, entry, "unguarded-operation", seen)
