"""Where to resume when only the checkpoints' own tensors tell."""

from firstfault_engine.diagnosis.checkpoints import last_clean
from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.resume.wording import NOT_FINITE, resume_flag
from firstfault_engine.model.report import Resume
from firstfault_engine.model.save import Save
from firstfault_engine.readers.text.job import list_names


def resume_from_last_clean(context: Context) -> Resume | None:
    """Returns None unless a spoilt checkpoint has others beside it."""
    read = context.run.checkpoints
    spoilt = [each for each in read if each.is_spoilt]
    if not spoilt or len(read) == 1:
        return None
    warnings = []
    if names := list_names([each.name for each in spoilt if each.not_finite]):
        warnings.append(NOT_FINITE.format(names))
    warnings += [f"{each.cut.source} {each.cut.reason}." for each in spoilt if each.cut][:1]
    if (clean := last_clean(read, spoilt[0])) is None:
        return Resume(advice="None of the checkpoints that were read beside it is clean.", warnings=warnings)
    save = Save(clean.name, clean.step, is_on_disk=True, has_trainer_state=clean.has_trainer_state)
    flag = resume_flag(save, context.facts, context.run.frameworks, is_newest=False)
    if names:
        warnings.append("A run often diverges before its first NaN: if the loss was rising by then, go further back.")
    advice = f"Resume from {clean.name}, the last that is whole and holds no NaN or Inf{f': `{flag}`' if flag else ''}."
    return Resume(checkpoint=clean.name, step=clean.step, flag=flag, advice=advice, warnings=warnings)
