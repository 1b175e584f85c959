"""Proposes, as a symptom, an unknown error that the job shows no sign of having got past."""

from collections.abc import Iterator, Sequence

from firstfault_engine.diagnosis.analyzers.last_error import unknown_errors
from firstfault_engine.diagnosis.context import Context
from firstfault_engine.diagnosis.fallback_category import topic_of_words
from firstfault_engine.model.candidate import Candidate, Strength
from firstfault_engine.model.event import Severity
from firstfault_engine.model.timeline import words_of


def unexplained_ending(context: Context, _: Sequence[Candidate]) -> Iterator[Candidate]:
    if context.failures:
        return
    routine: set[str] = set()  # the wordings of errors that the job got past
    timelines = context.run.timelines
    for error in unknown_errors(context):
        if timelines.has_progress and not timelines.previous(error.line, "progress"):
            continue  # at start-up, or in a file that cannot show whether training came after it
        wording = words_of(error.facts["headline"])[:20]
        # Programs log errors that they shrug off. One that counts ends the log, or the steps before it.
        is_last = not context.recovery.has_output_after(error) or timelines.previous(error.line, "step")
        if (
            not is_last
            or error.severity == Severity.WARNING
            or wording in routine
            or context.recovery.was_survived(error)
        ):
            routine.add(wording)
        elif event := context.classified(error):
            if topic := topic_of_words(error.facts["headline"], context.run.frameworks):
                event = event.with_facts(topic=topic)
            note = f"No progress follows this error ({error.line.source}, line {error.line.cited_number}): "
            yield Candidate(event, Strength.INFERRED, is_symptom=True, notes=(note + error.facts["headline"],))
            return
