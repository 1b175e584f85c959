"""Whether a new run has got past the failure of an earlier one. It needs only their reports."""

from statistics import median

from firstfault_engine.diagnosis.metrics.divergence import DIVERGED_FACTOR
from firstfault_engine.diagnosis.metrics.stagnation import SETTLED_STEPS, STUCK_VALUES
from firstfault_engine.diagnosis.progress import AT_ANY_TIME
from firstfault_engine.model.lines import file_name
from firstfault_engine.model.progress import Place, Progress
from firstfault_engine.model.report import Cause, Comparison, Report

AS_BAD = 0.75  # of a loss that diverged

_ONLY_SEEN_LIVE = "No log shows that this mistake is gone. It is, if a rerun under `firstfault run` tells of nothing."
_EXIT_CODE = "If it has ended, give its exit code."


def compared(new: Report, old: Report) -> Report:
    """Returns `new` with its `comparison` to the failure of `old`, and a note that says why."""
    comparison: Comparison
    if is_only_unread(new):
        comparison, note = "not-there-yet", "Part of this run's logs could not be read, so it cannot be compared."
    elif new.shows_trouble:
        comparison = "same-failure" if _fails_alike(new, old) else "different-failure"
        note = "These logs do not show this run's cause, so it may be the same." if old.cause and not new.cause else ""
    elif not _to_get_past(old).isdisjoint(warning.id for warning in new.warnings):
        comparison, note = "same-failure", ""
    elif any(each.category == "training" and each.is_observed and each.id in _to_get_past(old) for each in old.causes):
        comparison, note = "not-there-yet", _ONLY_SEEN_LIVE
    elif old.cause and _progress(new).caught == old.cause.id:
        comparison, note = "same-failure", "This run caught the same error, and did no more work after it."
    else:
        comparison, note = _compare_progress(new, old)
    return new.model_copy(update={"comparison": comparison, "notes": [*filter(None, [note]), *new.notes]})


def is_only_unread(report: Report) -> bool:
    """Whether it is inconclusive for what could not be read, with no sign that the job stopped."""
    return bool(report.unread) and report.cause is None and report.state not in ("failed", "stalled")


def _to_get_past(old: Report) -> set[str]:
    """Returns the ids of its cause and of a warning with the same cure, or with no failure, of its warnings."""
    if old.verdict == "no-failure":
        return {warning.id for warning in old.warnings}
    return {each.id for each in old.causes if old.cause and each.fix[:1] == old.cause.fix[:1]}


def _fails_alike(new: Report, old: Report) -> bool:
    if old.verdict == "no-failure":
        return new.cause is not None and new.cause.id in _to_get_past(old)
    if new.cause and old.cause:
        return _is_same_cause(new.cause, old.cause)
    if (cause := new.cause or old.cause) and cause.category != "collective":
        return False
    # A hang may have been traced to its rank in one run and not in the other.
    symptoms = {each.id for each in new.collateral} & {each.id for each in old.collateral}
    return bool(symptoms) or "stalled" in (new.state, old.state) or not (new.collateral or old.collateral or cause)


def _is_same_cause(new: Cause, old: Cause) -> bool:
    if new.id != old.id:
        # A NaN that the probe traced in one run is only a NaN in the other.
        is_vague = not new.confidence == old.confidence == "confirmed"
        return is_vague and new.category == old.category and new.category in ("numerics", "collective")
    if new.category == "user-code" and new.title != old.title:
        return False
    if not (new.location and old.location) or new.category in ("gpu-memory", "numerics", "collective", "hardware"):
        return True
    # Line numbers move with every edit, and folders with every checkout.
    now, then = new.location, old.location
    return (file_name(now.path), now.function) == (file_name(then.path), then.function)


def _compare_progress(new: Report, old: Report) -> tuple[Comparison, str]:
    now, then = _progress(new), _progress(old)
    is_numeric = old.cause is not None and old.cause.category == "numerics"
    if old.cause and old.cause.category == "training" and old.cause.step is not None and now.last_loss_at:
        # By then, a metric that had stuck at the same step would be a failure again.
        enough = 2 * old.cause.step + max(SETTLED_STEPS, (STUCK_VALUES + 1) * now.interval)
        if old.last_epoch is None and (now.last_loss_at.total_steps or 0) > enough:
            return (
                "passed",
                f"This run has come to {now.last_loss_at}; the earlier one stuck at step {old.cause.step:,}.",
            )
    has_ended = _has_ended(now, then, new.state == "finished")
    if is_numeric and _is_still_bad(new, old, has_ended):
        return (
            "same-failure" if has_ended else "not-there-yet",
            "This run's last values are no sounder than the other's.",
        )
    # A job that is resumed beyond the step proves nothing until it has shown a sound loss.
    place = now.last_loss_at if is_numeric and then.last_loss_at else now.place
    failure = f"the earlier one failed {_when(then, is_after=not is_numeric)}"
    if has_ended:
        is_short = place and then.place and then.place.is_beyond(place)
        return "passed", f"This run finished at {place}; {failure}." if is_short else ""
    # Before the first loss, only its length tells the training's bar from one that prepares data.
    has_trained = now.stage != "starting" or (then.stage == "starting" and now.bar_length == (then.bar_length or 0))
    if place is None or not has_trained:
        return "not-there-yet", f"This run has shown no training yet; {failure}. {_EXIT_CODE}"
    is_past = then.stage == "starting" if then.place is None else place.is_beyond(then.place, by=then.interval)
    is_past = is_past and not _has_seen_less(now, then)
    so_far = f"This run has come to {str(place) or 'its first losses'}; {failure}."
    return ("passed", so_far) if is_past and then.stage != "trained" else ("not-there-yet", f"{so_far} {_EXIT_CODE}")


def _has_ended(now: Progress, then: Progress, says_done: bool) -> bool:
    """Whether the run has come to an end that the earlier one did not. Words count only once its steps are as far."""
    if now.stage == "exited":
        return True
    if now.stage == "starting" or now.place is None or now.endings < then.endings or _has_seen_less(now, then):
        return False
    if then.place and str(then.place) and not now.place.is_beyond(then.place, by=0):
        return False
    if now.stage == "trained" and now.endings > then.endings:
        return True
    return now.results > then.results and (now.stage == "trained" if then.stage == "trained" else says_done)


def _has_seen_less(now: Progress, then: Progress) -> bool:
    """With smaller batches, the same step comes earlier in the data."""
    is_same_pass = now.place and then.place and now.place.cycle == then.place.cycle
    return bool(is_same_pass and now.epochs_done is not None and now.epochs_done < (then.epochs_done or 0))


def _when(progress: Progress, is_after: bool) -> str:
    if progress.stage == "trained":
        return "after its training"
    if progress.place and str(progress.place):
        return f"{'after' if is_after else 'at'} {progress.place}"
    if progress.stage == "starting":
        return "before its first step, if its log is whole"
    return "at a point that its log does not show"


def _progress(report: Report) -> Progress:
    """A report that was saved without `progress` has only its steps, which may have counted within an epoch."""
    if report.progress:
        return report.progress
    cause = report.cause
    step = cause.step if cause and cause.category == "numerics" else report.last_step
    if step is None or any(series.axis == "line" for series in report.metrics):
        has_started = report.metrics or (cause and cause.category) in (*AT_ANY_TIME, "numerics")
        return Progress(stage="unknown" if has_started else "starting")
    place = Place(step=step, total_steps=step)
    return Progress(stage="training", place=place, last_loss_at=place if report.metrics else None)


def _is_still_bad(new: Report, old: Report, has_ended: bool) -> bool:
    """Whether the last values of `new` are like those that `old` went wrong with, if too few to be a failure."""
    last = {series.name: [value for _, value in series.points[-2:]] for series in new.metrics}
    if not has_ended and any(values[-1:] == [None] for values in last.values()):
        return True
    losses = [value for value in last.get("loss", []) if value is not None]
    curve = next((series for series in old.metrics if series.name == "loss"), None)
    if not losses or curve is None or curve.first_bad_step is None:
        return False
    good = [value for at, value in curve.points if at < curve.first_bad_step and value is not None]
    bad = [value for at, value in curve.points if at >= curve.first_bad_step and value is not None]
    if bad and not any(bad):
        return not any(losses)
    high = bad if good and bad and bad[0] > good[-1] > 0 and curve.points[-1][1] is not None else []
    if has_ended:
        return bool(high) and min(losses) >= AS_BAD * median(high)
    ceilings = [DIVERGED_FACTOR * max(good[0], good[-1], 1)] if good else []
    return any(max(losses) >= ceiling for ceiling in (*ceilings, *(AS_BAD * value for value in high[:1])))
