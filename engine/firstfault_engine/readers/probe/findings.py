"""Makes events of what the checks of `firstfault run` found, whether their records were sent or printed."""

from collections.abc import Iterable

from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.lines import file_name
from firstfault_engine.model.run import Run
from firstfault_engine.readers.probe.records import Record, location_of


def add_findings(run: Run, records: Iterable[Record]) -> None:
    """Adds each finding to the run's warnings once, however many ranks made it, unless it was withdrawn."""
    standing: dict[tuple[str, str], dict[int | None, Record]] = {}
    for record in records:
        place = file_name(record.get("origin") or record.get("at"))  # A printed path is shorter than a sent one.
        ranks = standing.setdefault((record.kind, place), {})
        if record.level == "withdrawn":
            ranks.pop(record.rank, None)
        else:
            ranks.setdefault(record.rank, record)
    run.warnings += [_event(next(iter(ranks.values())), len(ranks)) for ranks in standing.values() if ranks]


def _event(record: Record, rank_count: int) -> Event:
    facts, places = {"summary": record.summary}, {}
    for field in record.fields:
        name = field.name.replace(" ", "_")
        facts[name] = field.text
        if place := location_of(field, record.get(f"{field.name} code")):
            places[name] = place
            facts |= {name: f"{file_name(place.path)}:{place.line}", f"{name}_function": place.function or ""}
    # One rank's word is enough for a finding, and does not say that the others are free of it.
    facts |= {"rank_count": str(rank_count)} if rank_count > 1 else {}
    return Event(
        "inferred",
        record.line,
        f"probe-{record.kind}",
        Severity.PROOF if record.level == "mistake" else Severity.WARNING,
        facts,
        step=record.step,
        location=places.get("at"),
        origin=places.get("origin"),
        places=places,
        observations=[record.summary],
    )
