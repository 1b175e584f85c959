"""Where to resume: the last complete checkpoint from before the trouble, and the work that is lost."""

from dataclasses import replace

from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.resume.save_settings import expected_saves, mark_rotated, nothing_saved, save_limit
from firstfault_engine.diagnosis.resume.wording import NOT_FINITE, WHY_UNUSABLE, label_of, name_of, resume_flag, work_of
from firstfault_engine.diagnosis.training_steps import TrainingSteps
from firstfault_engine.model.event import Event
from firstfault_engine.model.progress import Place
from firstfault_engine.model.report import Resume
from firstfault_engine.model.save import Save
from firstfault_engine.readers.checkpoints.names import is_numbered
from firstfault_engine.readers.text.job import list_names

# Such a failure comes before any training, though a resumed job shows the step that it starts from.
_NOT_RESUMABLE = ("environment", "config")


def where_to_resume(cause: Event | None, context: Context) -> Resume | None:
    """Returns None where the logs do not tell, and for a job that failed before it trained."""
    steps, facts = context.steps, context.facts
    if "serves" in facts or not steps.places or steps.places[-1].total_steps == 0:
        return None
    reached = max(steps.places[-1].total_steps or 0, 0 if steps.has_restarts else context.metrics.last_step or 0)
    saves = _in_order(context.run.saves, steps, reached)
    if all(save.is_before_start for save in saves):
        if cause and cause.category in _NOT_RESUMABLE:
            return None
        start = max((save.step or 0 for save in saves), default=0)
        saves += _in_order(expected_saves(context, start, reached), steps, reached)
    if not saves:
        return nothing_saved(context, reached)
    for save in saves:
        if save.state == "complete" and any(_has_cut_short(failure, save) for failure in context.failures):
            save.state = "unfinished"
    mark_rotated(saves, facts)
    return _plan(saves, _onset(cause, context), reached, context)


def _plan(saves: list[Save], onset: int | None, reached: int, context: Context) -> Resume:
    steps, facts = context.steps, context.facts
    complete = [save for save in saves if save.state == "complete"]
    clean = [save for save in complete if save.contents and save.contents.is_clean]
    # Where a NaN came all at once, the tensors themselves show on which side of it a save of that very step lies.
    is_sudden = facts.get("nan.onset") != "climb" and any(save.state == "not-finite" for save in saves)
    usable = [save for save in complete if _is_before(save, onset and onset + (is_sudden and save in clean))]
    proven = [
        save
        for save in usable
        if onset is None or (is_sudden and save in clean) or _has_sound_loss_after(save, onset, steps)
    ]
    chosen = _newest(proven or usable) if usable else None
    later = saves[saves.index(chosen) + 1 :] if chosen else saves

    warnings = []
    if chosen and "checkpoints.logs_parent_folder" not in facts and chosen.path in {save.path or "" for save in later}:
        warnings.append(f"The job saved to {chosen.path} again, which may have overwritten or damaged this one.")
    if chosen and onset is not None and (limit := save_limit(facts)):
        warnings.append(f"Copy {label_of(chosen)} elsewhere first: with {limit}, later saves will delete it.")
    if spoilt := list_names([label_of(save) for save in complete if save not in usable]):
        at = str(steps.places[onset]) if onset is not None and 0 < onset < len(steps.places) else ""
        when = f"went wrong at {at}" if at else "may have gone wrong by then"
        warnings.append(f"Do not resume from {spoilt}: the numbers {when}.")
    if len(usable) > len(proven):
        warnings.append(f"No sound loss was logged after {label_of(usable[-1])}, so it may be spoilt already.")
    if not_finite := list_names([label_of(save) for save in later if save.state == "not-finite"]):
        warnings.append(NOT_FINITE.format(not_finite))
    passed_over = {save.state: save for save in later if _is_before(save, onset) and save.state in WHY_UNUSABLE}
    warnings += [WHY_UNUSABLE[state].format(label_of(save)) for state, save in passed_over.items()]
    if chosen is None:
        are_all_sound = all(_is_before(save, onset) and save.state != "not-finite" for save in saves)
        what = "that is whole and still there" if are_all_sound else "from before the trouble began"
        return Resume(advice=f"These logs show no checkpoint {what}.", warnings=warnings)

    place = steps.places[chosen.index] if chosen.index not in (None, -1) else Place()
    save = replace(chosen, step=place.step) if chosen.step is None else chosen
    flag = resume_flag(save, facts, context.run.frameworks, is_newest=_order(save) == _order(complete[-1]))
    lost = None if save.total_steps is None else max(reached - save.total_steps, 0)
    label = label_of(save)
    advice = f"Resume from {save.path if not flag and label in (save.path or '') else label}"
    advice += f"{'' if onset is None else ', the last from before the trouble'}{f': `{flag}`' if flag else ''}."
    if not (save.line or save.is_on_disk or save.is_before_start):
        advice += " The log shows no saves: this follows from the job's settings, so check it is there."
    return Resume(
        checkpoint=name_of(save),
        step=save.step,
        epoch=place.epoch if save.step is None or (steps.has_restarts and save.step == place.step) else None,
        flag=flag,
        steps_lost=lost,
        advice=advice + (f" That repeats {work_of(lost, steps)}." if lost else ""),
        warnings=warnings,
    )


def _has_cut_short(failure: Event, save: Save) -> bool:
    """A job's script says that the training is over after a kill too. A traceback shows where it struck."""
    if not (save.line and save.finish) or failure.is_numeric_symptom:
        return False
    if failure.line.source != save.line.source:
        return failure.traceback is None
    return save.line.position < failure.line.position < save.finish.position


def _newest(saves: list[Save]) -> Save:
    """Of the files of the last step, the first that has a number in its name."""
    alike = [save for save in saves if save.index is not None and _order(save) == _order(saves[-1])]
    return min(alike, key=lambda save: not is_numbered(save.path or ""), default=saves[-1])


def _in_order(saves: list[Save], steps: TrainingSteps, reached: int) -> list[Save]:
    """Copies that are placed in the training, less those on disk that lie beyond its end, which are another run's."""
    first_epoch = next((place.epoch for place in steps.places if place.epoch is not None), None)
    shift = int(first_epoch == 1 and any(save.epoch == 0 for save in saves))  # names count from 0, and the log from 1
    last_of_epoch = {save.epoch: save for save in saves}
    # A log that begins in a later epoch than a save, at fewer steps, counts only those that it shows.
    earlier = (save for save in saves if save.epoch is not None and save.epoch < (first_epoch or 0))
    is_by_epoch = any((save.step or 0) > reached for save in earlier)
    placed = []
    for save in saves:
        index, total = _locate(save, steps, shift, is_last_of_epoch=last_of_epoch[save.epoch] is save)
        if is_by_epoch and save.epoch is not None and not save.line:
            index, total = steps.at_epoch(save.epoch + shift), None
        step = save.step
        if total is None and index is not None and index >= 0:
            total = steps.places[index].total_steps
            step = total if step is None and not steps.has_restarts else step
        # Steps are logged less often than they are made.
        is_too_far = reached and not is_by_epoch and (step or 0) > reached + max(reached // 10, 10)
        is_too_far = is_too_far or (first_epoch is not None and (save.epoch or 0) > (steps.places[-1].epoch or 0) + 1)
        if save.line or not is_too_far:
            placed.append(replace(save, step=step, index=index, total_steps=total))
    return placed if any(save.index is None for save in placed) else sorted(placed, key=_order)


def _locate(save: Save, steps: TrainingSteps, shift: int, *, is_last_of_epoch: bool) -> tuple[int | None, int | None]:
    """The index of the last training line before it, and its step if that counts from the start of the training."""
    if save.is_before_start:
        return -1, save.step
    by_step = None if save.step is None else steps.at_total(save.step)
    if by_step is not None and not steps.has_restarts:
        return by_step, save.step
    if save.line and (by_line := steps.at(save.line)) is not None:
        return by_line, None
    if save.epoch is None:
        return by_step, save.step
    # Its step may count from the start, from the epoch's, or only the updates. In doubt it is the epoch's end.
    start, end = steps.at_epoch(save.epoch + shift - 1), steps.at_epoch(save.epoch + shift)
    if start is None or end is None or by_step is None or not save.step:
        return end, None
    is_sure = start != -1 or not is_last_of_epoch or end == len(steps.lines) - 1
    return (by_step, save.step) if start < by_step <= end and is_sure else (end, None)


def _order(save: Save) -> tuple[int | None, int]:
    return save.index, save.total_steps or (save.index == -1 and (save.step or save.epoch)) or 0


def _onset(cause: Event | None, context: Context) -> int | None:
    """The index of the first training line whose weights may be spoilt, counting a spike that led up to the fault."""
    steps = context.steps
    faults = [fault for fault in context.metrics.faults if "eval_only" not in fault.facts]
    if not faults:
        if context.metrics.faults or not cause or cause.category != "numerics":
            return None
        at = steps.at_total(cause.step) if cause.step is not None and not steps.has_restarts else None
        return (steps.at(cause.line) or 0) + 1 if at is None else at + 1
    onsets = []
    for fault in faults:
        at = max(steps.at(fault.line) or 0, 0)
        first = int(fault.facts["spike_step"]) if "spike_step" in fault.facts else fault.step
        onsets.append(steps.back_to(first, at))
    # With no sound loss before it, the trouble may have begun at any time.
    return min(onsets) if any(line in steps.losses for line in steps.lines[: min(onsets)]) else 0


def _is_before(save: Save, onset: int | None) -> bool:
    return onset is None or save.is_before_start or (save.index is not None and max(save.index, 0) < onset)


def _has_sound_loss_after(save: Save, onset: int, steps: TrainingSteps) -> bool:
    """A loss is computed before its step's update, so only that of a later step proves a checkpoint."""
    if save.is_before_start:
        return True
    later = range(min(onset, len(steps.lines)) - 1, save.index or 0, -1)
    sound = next((steps.places[index] for index in later if steps.lines[index] in steps.losses), None)
    return bool(
        sound and (sound.step is None or save.total_steps is None or (sound.total_steps or 0) > save.total_steps)
    )
