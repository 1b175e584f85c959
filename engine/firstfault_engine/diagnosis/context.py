"""What every analyzer is given: a run, and its events as the catalogue knows them."""

from functools import cached_property

from firstfault_engine.catalogue.matching import Matcher
from firstfault_engine.diagnosis.events import classify, find_events, silent_faults
from firstfault_engine.diagnosis.metrics.summary import judge_metrics
from firstfault_engine.diagnosis.recovery import Recovery
from firstfault_engine.diagnosis.training_steps import TrainingSteps
from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.run import Run


class Context:
    def __init__(self, run: Run, matcher: Matcher) -> None:
        self.run, self._matcher = run, matcher
        size = {"world_size": str(run.ranks.world_size)} if run.ranks.world_size > 1 else {}
        self.metrics = judge_metrics(run.inputs)
        self.facts = self.metrics.facts | run.profile.facts | size
        self.steps = TrainingSteps(run, self.metrics.faults)
        self.every_event = find_events(run, self.metrics, matcher, self.facts)  # in the order of the log
        self.recovery = Recovery(run, self.every_event)
        self.events = self.recovery.unrecovered

    @cached_property
    def failures(self) -> list[Event]:
        """The events that the job did not recover from, less the warnings."""
        return [event for event in self.events if event.severity > Severity.WARNING]

    @cached_property
    def warnings(self) -> list[Event]:
        """What was found to spoil the run. The certain come first, then the higher priority."""
        # The live checks say why, where the metrics show only that.
        found = filter(None, map(self.classified, self.run.warnings or silent_faults(self.run, self.metrics)))
        return sorted(found, key=lambda event: (-event.severity, -(event.entry.priority if event.entry else 0)))

    @cached_property
    def victims(self) -> list[Event]:
        """The failures that a rank reports when another has failed."""
        return [event for event in self.failures if event.role == "victim"]

    @cached_property
    def victim_ranks(self) -> set[int | None]:
        return {event.rank for event in self.victims}

    @cached_property
    def timeouts(self) -> list[Event]:
        return [event for event in self.victims if event.is_timeout]

    def classified(self, event: Event | None) -> Event | None:
        """An event that an analyzer made, with the entry for its signal. None if the catalogue has none."""
        event = event and classify(event, self.run, self._matcher, self.facts)
        return event if event and event.entry else None
