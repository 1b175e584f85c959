"""Reads what the lines around an error add to it: a failure just above, and the projects whose versions are given."""

import re
from itertools import takewhile

from firstfault_engine.excerpts import start_of
from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import Raised, Traceback
from firstfault_engine.readers.text.severity import is_source_code, is_warning, says_handled

LINES_ABOVE = 8
LINES_POINTED_TO = 40
MAX_PASTE = 30  # lines: a longer log names many packages that have no part in its error
MAX_STATED = 3
MAX_LINE = 400
MAX_QUOTED = 160

_FAILED = r"(?i)\b(?:failed|unable to|could not)\b"
_ERROR = r"(?i)\b(?:\w*error|fatal|failed|unable to|could not)\b"
_POINTS_ABOVE = (
    r"(?i)\b(?:see|check|look|refer|read|scroll)\b[^.]{0,60}"
    r"\b(?:above(?! (?!for |to see|report|log|output))|previous (?:error|message|log|output))"
    r"|\b(?:errors?|exceptions?|traceback|logs?|output|messages?) above(?! (?!for |to see))"
    r"|\babove (?:error|exception|traceback)"
)
_VERSION = r"(?<![\w./\\-])([A-Za-z][\w-]{2,30})(?: ?==? ?|:? +)v?\d{1,2}\.\d{1,3}\.\d{1,3}(?![\d]|\.\d)"
_NO_PROJECT = (
    r"python|(?:py)?torch(?:vision|audio)?$|cu(?:da|dnn)|nccl|rocm|nvidia|driver|ubuntu|centos|debian|mac|windows|linux"
    r"|gcc|conda|kernel|os$|version|release|(?:and|the|with|from|using|for|got|found|than|not|but|is|are|was)$"
)


def read_surroundings(run: Run) -> None:
    for traceback in run.tracebacks[:1]:
        raised = traceback.chain[0]
        if raised.type and raised.texts[0] == raised.type:
            _add_failure_above(raised, traceback, run)
        elif raised.type and re.search(_POINTS_ABOVE, raised.texts[0][:MAX_LINE]):
            _add_error_pointed_to(raised, traceback, run)
        if raised.type and not raised.frames and len(run.log.lines) <= MAX_PASTE:
            _add_stated_projects(raised, run)


def _add_failure_above(raised: Raised, traceback: Traceback, run: Run) -> None:
    """An error with no message often only follows from one that was printed."""
    above = (line.text[:MAX_LINE] for line in run.log.before(traceback.lines[0], LINES_ABOVE))
    if failure := next((text for text in above if re.search(_FAILED, text) and not says_handled(text)), None):
        raised.facts["said_before"] = failure


def _add_error_pointed_to(raised: Raised, traceback: Traceback, run: Run) -> None:
    """A message that sends its reader upwards means the first error since the job was last at work."""
    raised.facts["points_above"] = "true"
    for line in takewhile(lambda line: not line.progress, run.log.before(traceback.lines[0], LINES_POINTED_TO)):
        text = line.text[:MAX_LINE].strip()
        if re.search(_ERROR, text) and not (says_handled(text) or is_warning(text) or is_source_code(text)):
            raised.facts["said_before"] = start_of(text, MAX_QUOTED)


def _add_stated_projects(raised: Raised, run: Run) -> None:
    """Who pastes a few versions beside an error names the projects that they were using."""
    lines = (line.text[:MAX_LINE] for line in run.log.lines if line is not raised.lines[0])
    stated = dict.fromkeys(name.lower().replace("_", "-") for text in lines for name in re.findall(_VERSION, text))
    names = [name for name in stated if not re.match(_NO_PROJECT, name) and name not in run.frameworks.plumbing]
    if len(names) > MAX_STATED:
        return
    known = {raised.facts.get(role, "").lower().replace("_", "-") for role in ("suspect", "other_suspect", "provider")}
    roles = [role for role in ("suspect", "other_suspect") if role not in raised.facts]
    for role, name in zip(roles, (name for name in names if name not in known), strict=False):
        raised.facts |= {role: name, f"{role}.distribution": name}
