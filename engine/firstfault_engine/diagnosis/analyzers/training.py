"""Proposes what was found to spoil the training, where it is certain or accounts for the failure."""

from collections.abc import Iterator, Sequence

from firstfault_engine.diagnosis.context import Context
from firstfault_engine.model.candidate import Candidate, Strength
from firstfault_engine.model.event import Severity


def training_mistakes(context: Context, earlier: Sequence[Candidate]) -> Iterator[Candidate]:
    """A mistake never hides a failure that it does not bring about. It then stays among the warnings."""
    failures = [each for each in earlier if not each.ruled_out and each.strength != Strength.WARNED]
    for event in context.warnings:
        effects = tuple(each for each in failures if each.event.follows_from(event))
        if effects or (event.severity >= Severity.FATAL and not failures and not context.failures):
            for effect in effects[:1]:
                event = event.quoting(effect.event.line).at_most(
                    "confirmed" if event.severity == Severity.PROOF else "likely"
                )
            yield Candidate(event, Strength.MEASURED, explains=effects)
            return
