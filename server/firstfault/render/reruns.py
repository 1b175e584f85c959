"""Words for what one run of a job showed about the failure of another."""

from firstfault.api.history.store import Outcome, Record
from firstfault.render import words

# Each is said of the earlier run, and then of the later one.
_LABELS = {
    "fixed": ("Fixed", "Passed"),
    "same": ("Came again", "The same failure"),
    "new": ("Gave way to a new failure", "A new failure"),
    "avoided": ("Passed with other arguments", "Passed with other arguments"),
    "unproven": ("Not shown to be fixed", "Not shown to be fixed"),
}
_OF_EARLIER = {
    "fixed": "The run at {when} got past this.",
    "same": "The run at {when} failed in the same way.",
    "new": "The run at {when} failed in another way, so this may or may not be gone.",
    "avoided": "The run at {when} did not fail, but this command has not been run again.",
    "unproven": "The job ran again at {when}.",
}
_OF_LATER = {
    "fixed": "This run got past the failure before it: {failure}.",
    "same": "The same failure as in the run before.",
    "new": "A new failure. The one before it was: {failure}.",
    "avoided": "This run passed, with other arguments than the one that failed: {failure}.",
    "unproven": "This run does not show whether the failure before it is gone: {failure}.",
}


def label_of(outcome: Outcome, is_later: bool = False) -> str:
    return _LABELS[outcome.kind][is_later]


def said_of_earlier(outcome: Outcome, when: str) -> str:
    return f"{_OF_EARLIER[outcome.kind].format(when=when)} {outcome.note}".strip()


def said_of_later(outcome: Outcome) -> str:
    return f"{_OF_LATER[outcome.kind].format(failure=outcome.failure)} {outcome.note}".strip()


def notice_of(record: Record, outcome: Outcome) -> str | None:
    """Returns the notification on a rerun. None for one that failed, which has its own."""
    if outcome.kind in ("same", "new") or (outcome.kind == "unproven" and record.report.verdict != "no-failure"):
        return None
    ending = "ran again" if outcome.kind == "unproven" else "passed"
    told = f"{words.shorten(record.subject, 60)} {ending}. {outcome.note.replace('`', '')}"
    return words.printable(f"{label_of(outcome)}: {words.shorten(outcome.failure, 160)}. {told}".strip())
