"""Words for the advice: a checkpoint's name, how each framework is told to resume, and the work that is lost."""

import re
from collections.abc import Mapping

from firstfault_engine.diagnosis.advice.derived_facts import DerivedFacts
from firstfault_engine.diagnosis.training_steps import TrainingSteps
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.save import Save, SaveState
from firstfault_engine.readers.checkpoints.names import is_numbered, parts_of

NOT_FINITE = "Do not resume from {}: NaN or Inf was found there."
WHY_UNUSABLE: dict[SaveState, str] = {
    "unfinished": "The job stopped while writing {}, which may be incomplete.",
    "failed": "The job failed to save {}: do not resume from it.",
    "deleted": "Later saves have deleted {}, unless it was kept as the best.",
    "overwritten": "A later save has written over {}.",
    "absent": "The log names {}, but it is not in its folder.",
}

_RATE = lazy_pattern(r"(\d{1,7}\.\d{1,4}) ?(s/it|it/s)")


def name_of(save: Save) -> str:
    if save.path:
        return save.path
    if save.step is not None:
        return f"the checkpoint of step {save.step:,}"
    return f"the checkpoint saved at {save.line.source}:{save.line.cited_number}" if save.line else "a checkpoint"


def label_of(save: Save) -> str:
    """Returns a name as short as still tells it from the job's other checkpoints."""
    if save.path and is_numbered(save.path):
        return parts_of(save.path)[-1]
    return f"{save.path} (step {save.step:,})" if save.path and save.step is not None else name_of(save)


def resume_flag(save: Save, facts: Mapping[str, str], frameworks: Frameworks, *, is_newest: bool) -> str | None:
    """Returns a flag where the stack has one, else the call. None where only the job's own code knows."""
    known = {
        "path": save.path or "",
        "folder": save.path or facts.get("setting.output_dir", ""),
        "step": "" if save.step is None else str(save.step),
        "is_newest": str(is_newest).lower(),
        "has_trainer_state": str(save.has_trainer_state).lower(),
        "line": save.line.text if save.line else "",
    }
    for framework in frameworks:
        prefix = framework.checkpoints.prefix
        if prefix and (named := re.search(rf"(?:^|[/\\]){re.escape(prefix)}\d+[/\\]?$", known["folder"])):
            known |= {"named_by": framework.name, "folder": named.string[: named.start()] or "."}
            break
    facts = {**facts, **{f"checkpoint.{name}": value for name, value in known.items()}}
    return DerivedFacts(facts, frameworks).get("resume.flag") or None


def work_of(steps: int, training: TrainingSteps) -> str:
    """Returns words such as `120 steps (about 2 hours)`."""
    counted = f"{steps:,} step{'' if steps == 1 else 's'}"
    minutes = steps * (_seconds_per_step(training) or 0) / 60
    time = f"{minutes:.0f} minutes" if minutes < 100 else f"{minutes / 60:.1f} hours"
    return counted if minutes < 2 else f"{counted} (about {time})"


def _seconds_per_step(training: TrainingSteps) -> float | None:
    shown = zip(training.lines, training.places, strict=True)
    timed = [(place.total_steps, line.seconds) for line, place in shown if place.total_steps and line.seconds]
    if len(timed) > 1 and timed[-1][0] > timed[0][0] and timed[-1][1] > timed[0][1]:
        return (timed[-1][1] - timed[0][1]) / (timed[-1][0] - timed[0][0])
    rates = [found for line in training.lines[-20:] if (found := _RATE.search(line.text[:300])) and float(found[1])]
    seconds = sorted(float(found[1]) if found[2] == "s/it" else 1 / float(found[1]) for found in rates)
    return seconds[len(seconds) // 2] if seconds else None
