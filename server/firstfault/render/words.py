"""Phrases that every rendering of a report shares."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firstfault_engine.model.report import Cause, Hypothesis, Location, Report, Suspect

# C0 and C1 controls but tab and newline, the bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# What an ASCII locale makes of the accents in a file's name.
_UNDECODED = re.compile("[\udc80-\udcff]+")
_PROBE_MARGIN = re.compile(r"^firstfault-probe \| +")
_RANGES_SHOWN = 8

NO_DIFF = "The fix's diff is left out, because the lines in it hold a secret."
CAUSE_UNKNOWN = "firstfault does not know the cause."
ALSO_BROKEN = "The same upgrade also breaks"
ROLES = {"initiator": "started it", "collateral": "collateral", "silent": "said nothing"}
COMPARISONS = {
    "same-failure": "The same failure as in the earlier run.",
    "different-failure": "A different failure from the earlier run's.",
    "passed": "Past the point where the earlier run failed.",
    "not-there-yet": "Not yet at the point where the earlier run failed.",
}
_QUIET_STATES = {"finished": "The job finished.", "running": "The log stops with no ending; the job may be running."}


def printable(text: str) -> str:
    """Returns the text with nothing that a terminal would obey rather than show."""
    text = _UNDECODED.sub(lambda found: found[0].encode(errors="surrogateescape").decode(errors="replace"), text)
    return _UNPRINTABLE.sub("\ufffd", text)


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters, cut in the middle: an error's end says as much as its start."""
    if len(text) <= limit:
        return text
    tail = limit // 3
    return f"{text[: limit - tail - 3]} … {text[len(text) - tail :]}"


def without_probe_margin(line: str) -> str:
    """Returns the line without the probe's prefix, which would crowd out the figures. One that names a rank stays."""
    return _PROBE_MARGIN.sub("", line)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def headline(report: Report) -> str:
    if report.cause:
        return report.cause.title
    if report.state == "stalled":
        return "The job has stalled" if report.timeline else "The job has fallen silent"
    if report.verdict == "inconclusive" and report.state == "failed":
        return "The job failed, but its cause is not in these logs"
    if report.verdict == "inconclusive":
        return "Too little to judge" if report.stops_at else "The job may have failed"
    if report.warnings:
        return f"No failure, but {count(len(report.warnings), 'warning')}"
    return "No failure in these logs" if report.state else "No NaN or Inf in what was saved"


def leading_cause(report: Report) -> Cause | None:
    """Returns the cause, or the gravest warning of a job that did not fail."""
    return report.cause or next(iter(report.warnings if report.verdict == "no-failure" else ()), None)


def plain_headline(report: Report) -> str:
    """Returns the title of that, or else the headline, for places that show no code spans."""
    lead = leading_cause(report)
    return printable(" ".join((lead.title if lead else headline(report)).replace("`", "").split())).rstrip(".")


def badge(report: Report) -> str:
    if report.cause is None:
        return report.verdict
    return "cause unknown" if is_cause_unknown(report) else f"{report.cause.confidence} · {report.cause.category}"


def last_step_of(report: Report) -> str:
    return f"{report.last_step:,}" + ("" if report.last_epoch is None else f" (epoch {report.last_epoch:,})")


def summary(report: Report) -> str:
    if report.cause:
        return report.cause.explanation
    last_step = "" if report.last_step is None else f" The last step seen is {last_step_of(report)}."
    if report.state == "stalled":
        said = (
            "It has stopped making progress." if report.timeline else "It may hang, or be at work that prints nothing."
        )
        return f"{said}{last_step}"
    if report.verdict == "inconclusive" and report.state == "failed":
        return f"What is visible follows from some other fault.{last_step}"
    if report.stops_at:
        return "These logs show no known error, but no work and no end either. The job may be starting, hung or gone."
    if report.verdict == "inconclusive":
        return f"These inputs neither show a cause nor rule one out.{last_step}"
    if report.state is None:
        tensors = count(sum(each.tensors for each in report.checkpoints), "tensor")
        names = shorten(", ".join(each.path for each in report.checkpoints), 300)
        return f"Read {tensors} of floats, in {names}."
    clean = "".join(f" {each.path} holds no NaN or Inf." for each in report.checkpoints[:1] if each.state == "clean")
    return f"{_QUIET_STATES.get(report.state, '')}{last_step}{clean}".strip()


def who_and_when(cause: Cause) -> list[str]:
    """Returns the rank, host and step, as far as the logs show."""
    parts = []
    if cause.rank is not None:
        parts.append(f"rank {cause.rank}")
    elif cause.local_rank is not None:
        parts.append(f"local rank {cause.local_rank}")
    if cause.host:
        parts.append(f"host {cause.host}")
    if cause.step is not None:
        epoch = "" if cause.epoch is None else f" (epoch {cause.epoch:,})"
        parts.append(f"{'after' if cause.is_after_step else 'at'} step {cause.step:,}{epoch}")
    return parts


def place(location: Location) -> str:
    cell = f"cell {location.cell}:" if location.cell else ""
    return f"{location.local_path or location.path}:{cell}{location.line}"


def own_words(cause: Cause) -> str | None:
    """Returns the error as it was raised, unless the title already says it."""
    return cause.error if cause.error and cause.error.partition(": ")[2] not in cause.title else None


def way_from_origin(cause: Cause) -> list[tuple[Location, str]]:
    """Returns the lines from the mistake to the crash, each with what happens there."""
    if cause.chain:
        return [(link, link.note) for link in cause.chain]
    return [(cause.origin, "")] if cause.origin else []


def open_hypotheses(cause: Cause) -> list[Hypothesis]:
    return [] if _is_settled(cause) else cause.hypotheses


def still_to_collect(report: Report) -> list[str]:
    return [] if report.cause and _is_settled(report.cause) else report.missing


def is_cause_unknown(report: Report) -> bool:
    """Whether something went wrong, and the report can say no more of why than the error does."""
    if cause := report.cause:
        return cause.is_catch_all and not (cause.origin or cause.observations or cause.outdated or cause.repair)
    return report.verdict == "inconclusive" or report.state == "stalled"


def _is_settled(cause: Cause) -> bool:
    """Whether the source or the live process has shown what guesses and further measurements would look for."""
    return bool(cause.origin or (cause.crash_state and cause.observations))


def also_broken(cause: Cause) -> list[tuple[Location, str]]:
    """Returns the other places that the same upgrade breaks, each with what it needs."""
    origin = cause.origin and (cause.origin.path, cause.origin.line)
    return [(use, use.note) for use in cause.outdated if (use.path, use.line) != origin]


def place_detail(location: Location) -> str:
    """Returns what follows the file and line: the function, and for a library its name and version."""
    function = f" in {location.function}" if location.function else ""
    package = " ".join(filter(None, (location.package, location.version)))
    return f"{function} ({package})" if package else function


def suspect_standing(suspect: Suspect) -> str:
    return "the probe saw it happen" if suspect.proven else "it fits this failure, which is not proof"


def rank_list(ranks: Iterable[int]) -> str:
    """Returns `ranks 0–2, 5`, short even for a thousand ranks."""
    ordered = sorted(set(ranks))
    if not ordered:
        return ""
    runs = [[ordered[0], ordered[0]]]
    for rank in ordered[1:]:
        if rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in runs[:_RANGES_SHOWN])
    rest = f", … ({len(ordered):,} in all)" if len(runs) > _RANGES_SHOWN else ""
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {shown}{rest}"


def collateral_lines(report: Report) -> list[str]:
    return [": ".join(filter(None, (rank_list(item.ranks), item.title))) for item in report.collateral]


def alternative_lines(report: Report) -> list[str]:
    """Returns each candidate that lost, where it shows, and why it lost."""
    lines = []
    for each in report.alternatives:
        rank = "" if each.rank is None else f"rank {each.rank}, "
        lines.append(f"{each.title.rstrip('.')} ({rank}{each.evidence.source}:{each.evidence.line}). {each.reason}")
    return lines


def resume_lines(report: Report) -> list[str]:
    return [report.resume.advice, *report.resume.warnings] if report.resume else []


def other_job_lines(report: Report) -> list[str]:
    return [f"{job.name}: {job.verdict}" + (f", {job.title}" if job.title else "") for job in report.other_jobs]
