"""The records that `firstfault probe` prints, read back as the event that began a failure."""

import shlex
from dataclasses import replace

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.event import Event, Severity
from firstfault_engine.model.markers import MARK
from firstfault_engine.model.report import Location
from firstfault_engine.model.run import Run
from firstfault_engine.readers.probe.findings import add_findings
from firstfault_engine.readers.probe.records import VERSION, Record, location_of, read_records, sent_records
from firstfault_engine.readers.profile.job_command import job_command

CUT_SHORT = " [cut]"
MAX_NOTED_SPIKES = 3

_MODULE_PATH = lazy_pattern(r"^([\w.]{1,500}) \(\w{1,200}\)")
_OF_SPIKES = ("spike", "recovered")
_FOUND_BAD = ("bad-input", "bad-weights")  # within one step, a rank that made a value comes before one that met it
# The fields that become facts, and those that are quoted, the most telling first.
_FACTS = (
    "operation",
    "phase",
    "origin",
    "weight",
    "labels",
    "true size",
    "scaler",
    "kernel",
    "guard",
    "learning rate",
    "unseen",
    "onset",
    "smallest",
    "from batch",
)
_EVIDENCE = ("code", "true size", "weight", "origin", "jumped", "labels", "smallest", "operand", "result", "scaler")


def read_probe_records(run: Run) -> None:
    records, lines, version = read_records(run.log.containing(MARK))
    run.log.claim(lines)
    if version > VERSION:
        run.notes.append(
            "A newer probe wrote these records, so some of their details may be missed: upgrade firstfault."
        )
    printed = [record for record in records if record.level != "fault" and record.kind not in _OF_SPIKES]
    add_findings(run, printed + sent_records(run.inputs.records))
    spikes = _lasting_spikes(records, run)
    if faults := [record for record in records if record.level == "fault"]:
        # A rank that only received the value is never the one where it was born.
        first = min(faults, key=lambda record: (record.kind == "received", record.step or 0, record.kind in _FOUND_BAD))
        event = _event_of(first, faults, Severity.PROOF)
        if spikes and spikes[0].step:
            event = event.with_facts(spike_step=str(spikes[0].step)).quoting(spikes[0].line)
        run.events.append(event)
    elif spikes:
        run.events.append(_event_of(spikes[0], spikes, Severity.ERROR))


def _lasting_spikes(records: list[Record], run: Run) -> list[Record]:
    """The spikes that the run never came back from, earliest first. The others are only noted."""
    lasting: dict[int | None, Record] = {}
    passed: dict[int | None, Record] = {}
    for record in records:
        if record.kind == "spike":
            lasting[record.rank] = record
        elif record.kind == "recovered" and (spike := lasting.pop(record.rank, None)):
            passed.setdefault(spike.step, spike)
    for spike in list(passed.values())[:MAX_NOTED_SPIKES]:
        labels = f" Labels in that batch: {spike.get('labels')}." if spike.get("labels") else ""
        run.notes.append(f"The probe saw a spike at step {spike.step}, which passed: {spike.summary}.{labels}")
    return sorted(lasting.values(), key=lambda record: record.step or 0)


def _event_of(record: Record, peers: list[Record], severity: Severity) -> Event:
    facts = _facts(record)
    library = _location(record, "library", "library code")
    if location := _location(record, "at", "code") or library:
        facts |= {"file": location.path, "line": str(location.line)}
    if library and library.package and library.package not in ("torch", "einops"):
        facts["package"] = library.package
    alike = {peer.rank for peer in peers if (peer.kind, peer.step) == (record.kind, record.step)}
    if len(alike) > 1:
        facts["rank_count"] = str(len(alike))
    evidence = [field.line for name in _EVIDENCE for field in record.named(name)]
    event = Event("inferred", record.line, f"probe-{record.kind}", severity, facts, evidence, step=record.step)
    event = replace(event, location=location, library_location=library)
    # Ranks that all spike together share their weights, and none of them started it.
    if record.kind == "received" or (record.level != "fault" and len(alike) > 1):
        return event
    return replace(event, rank=record.rank, host=record.get("host") or None, rank_is_certain=True)


def _facts(record: Record) -> dict[str, str]:
    facts = {name.replace(" ", "_"): "; ".join(field.text for field in record.named(name)) for name in _FACTS}
    facts |= {"summary": record.summary, "dtype": record.get("precision")}
    if job := job_command(_requoted(record.get("command")), ""):
        facts |= {"command": job.program, "command.set_up": job.set_up}
    if path := _MODULE_PATH.fullmatch(record.get("module")):
        # The same layer of the other blocks is about as close to the limit.
        facts["module_pattern"] = ".".join("*" if part.isdigit() else part for part in path[1].split("."))
    if record.step:
        facts["step_before"] = str(max(record.step - 1, 1))
    return {name: text for name, text in facts.items() if text}


def _requoted(text: str) -> str:
    """Quoted afresh, since it will be offered for running and a log can hold anything."""
    try:
        return "" if text.endswith(CUT_SHORT) else shlex.join(shlex.split(text))
    except ValueError:
        return ""


def _location(record: Record, name: str, code_name: str) -> Location | None:
    return next((location_of(field, record.get(code_name)) for field in record.named(name)), None)
