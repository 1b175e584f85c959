"""Keeps of an exception what is needed to follow it into the source later, when the log is gone."""

from firstfault_engine.excerpts import start_of
from firstfault_engine.model.event import Event
from firstfault_engine.model.report import Location, Trace
from firstfault_engine.model.traceback import Raised

MAX_FRAMES = 16
MAX_MESSAGE_LINES = 12
MAX_LINE = 500

_KEPT_FACTS = ("api.", "misfit.", "live.")  # what the releases, the environment and the live process showed


def trace_of(event: Event) -> Trace | None:
    """None where no frame is in the user's code."""
    if event.places:
        return Trace(message="", frames=[], facts=dict(event.facts), places=dict(event.places))
    chain = event.traceback.chain if event.traceback else []
    stacks = [frames for raised in chain if (frames := _user_frames(raised))]
    own = next((frames for frames in reversed(stacks) if frames[-1] == event.location), None)
    if own is None:  # a failure that was worked out from several ranks has only its place
        return Trace(message="", frames=[event.location.model_copy()]) if event.location else None
    # A worker's frames, or those below a `try`, lack the way there from the top of the script.
    outer = (
        [] if own[0].function == "<module>" else next((each for each in stacks if each[0].function == "<module>"), [])
    )
    frames = [*outer, *own]
    message = event.facts.get("message", "")
    # A library that raises the error anew often says more of it.
    later = [
        raised.message for raised in chain[-1:] if raised.relation in ("cause", "context") and raised.message != message
    ]
    lines = [line for text in (message, *later) for line in text.split("\n")[:MAX_MESSAGE_LINES]]
    return Trace(
        message="\n".join(start_of(line, MAX_LINE) for line in lines),
        frames=[*frames[:1], *frames[1:][1 - MAX_FRAMES :]],
        facts={name: text for name, text in event.facts.items() if name.startswith(_KEPT_FACTS)},
    )


def _user_frames(raised: Raised) -> list[Location]:
    return [frame.location for frame in raised.frames if frame.is_users]
