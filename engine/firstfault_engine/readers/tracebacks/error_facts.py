"""Reads the facts that advice needs from an error's message and from the code of its failing line."""

import re
from collections.abc import Mapping
from itertools import takewhile

from firstfault_engine.model.framework import Frameworks
from firstfault_engine.readers.tracebacks.gpu_memory import memory_facts
from firstfault_engine.readers.tracebacks.model_parts import INNERMOST, model_parts
from firstfault_engine.readers.tracebacks.named_settings import named_settings
from firstfault_engine.readers.tracebacks.operands import native_library, none_facts
from firstfault_engine.readers.tracebacks.phase import phase_facts
from firstfault_engine.readers.tracebacks.prose import prose_of

MAX_CONDITION = 120
MAX_SEARCHED = 2000
MAX_LINES = 10

_HINTS = ("Hint: ", "HINT: ", "Note: ", "NOTE: ", "Tip: ", "Fix: ", "Solution: ")
_OF_LOOKUPS = ("AttributeError", "KeyError")  # which a `__getattr__` raises for the language

_CREATES_TENSOR = r"torch\.(?:ones|zeros|empty|full|arange|linspace|eye|rand|randn|randint|randperm|tensor)(?=\()"
_READS = r"(?i)(?<![a-z])(?:(?:im)?read|load(?!er)|open|decod|pars|unpickl|file|json|csv|getitem)|\.(?:npy|pth?|h5)\b"
_UNPACKS_CALL = (
    r"[\w., ()*]{3,200} = (?![\w.]*\.(?:size|r?split|chunk|unbind)\(|zip\(|map\(|next\()([\w.]{1,80})\([^()]*\)?"
)
_PLACES_TENSOR = r"device|\.to\(|\.cuda\(|type_as\("
_VERB = (
    r"(?:try|consider|make sure|use|set(?! to)|pass|(?:re|un)?install|upgrade|downgrade|update|(?:re-?)?run|remove"
    r"|delete|disable|enable|specify|increase|reduce|you (?:can|should|must|need to))"
)
_IMPERATIVE = (
    r"(?:[.!;:,] |^[\s*-]{0,8}|^\d\. )((?:(?:If|To|For|When) [^.,\n]{3,120}, (?:please )?"
    + _VERB
    + r"|[Pp]lease|Try|Consider|Make sure|Ensure|Use|Set|Pass|Call|Install|Upgrade"
    r"|Update|Run|Remove|Disable|Enable|Specify|Provide|Increase|Decrease|Reduce|Either|Did you (?:mean|forget)"
    r"|Delete|Rename|Reinstall|Downgrade|Download|Rebuild|Add|Change|Convert|Switch to"
    r"|(?<=[;,] )"
    + _VERB
    + r"|To (?:fix|avoid|solve|resolve|use)|You (?:can|should|must|need|have to|may (?:need|want)|might (?:need|want)))"
    r":? (?!report|file |open an|submit|contact|see |refer|visit|note|time|failed)"
    r"(?:[^.\n]|\.(?=\S)){5,240}(?:\.(?!\S)|$))"
)
# Advice that is appended to every error of a kind, and only makes it say more.
_BOILERPLATE = (
    r"TORCH_LOGS|_VERBOSE|_FULL_ERROR|_LAUNCH_BLOCKING|_DSA\b|_DEBUG=|suppress_errors|for (?:more )?(?:details|info)"
    r"|\b(?:check|look|read)\b.{0,60}\babove(?! (?!for |to see))"
)
_OTHER_WRITER = r"\[|\W{0,3}\d{2}|[A-Z]{4,}\b|[IWE]\d{4} |\w+: |\S+:\d+: "


def error_facts(facts: Mapping[str, str], frameworks: Frameworks) -> dict[str, str]:
    message, last_code = facts.get("message", ""), facts.get("last_code", "")
    lines = _own_lines(message or facts.get("headline", ""))
    found = memory_facts(message) | phase_facts(facts.get("frames", "")) | _own_advice(lines)
    code = (each[:MAX_SEARCHED] for each in (last_code, facts.get("library.code", "")))
    used = [each for each in frameworks.used_by(facts) if each.kind != "base"]
    known = (setting.names[0] for each in reversed(used) for setting in each.settings.values())
    found |= model_parts(facts.get("frames", ""), last_code[:MAX_SEARCHED])
    found |= native_library(lines[0]) | (none := none_facts(lines[0], last_code[:MAX_SEARCHED]))
    if none and facts.get("frames", "").endswith((":__init__", ":__post_init__")):
        found["none.in_constructor"] = "true"
    if not none:  # else the settings that the line reads are not at fault
        found |= named_settings("\n".join(map(prose_of, lines[:2])), code, known)
    if re.search(r"\bgetattr\([\w.]{1,80}, [\w.]{1,80}\)", last_code[:MAX_SEARCHED]):
        found["looked_up"] = "true"
    if last_code.startswith(("raise ", "assert ")) and facts.get("exception") not in _OF_LOOKUPS:
        found["refused"] = "true"
    if re.search(_READS, f"{lines[0]} {last_code[:MAX_SEARCHED]} {_innermost_functions(facts.get('frames', ''))}"):
        found["reads_file"] = "true"
    if call := re.fullmatch(_UNPACKS_CALL, last_code[:MAX_SEARCHED]):
        found["unpacked_call"] = call[1]
    return found | _unplaced_tensor(facts.get("code", "")) | _asserted(last_code)


def _innermost_functions(frames: str) -> str:
    return " ".join(frame.rpartition(":")[2] for frame in frames.splitlines()[-INNERMOST:])


def _own_lines(message: str) -> list[str]:
    """The message's lines, up to one that looks like a logger's."""
    first, *later = message[:MAX_SEARCHED].split("\n")[:MAX_LINES]
    return [first, *takewhile(lambda line: line.startswith(_HINTS) or not re.match(_OTHER_WRITER, line), later)]


def _own_advice(lines: list[str]) -> dict[str, str]:
    """The first advice that the message gives by itself, which a title is too short for."""
    sentences = (found[1] for line in lines for found in re.finditer(_IMPERATIVE, line))
    advice = next((each for each in sentences if not re.search(_BOILERPLATE, each) and not each.endswith(":")), None)
    advice = advice and re.sub(r" \([^)]*$", ".", advice)  # it ended at the full stop of an "(e.g."
    return {"own_advice": f"“{advice}”"} if advice else {}


def _asserted(code: str) -> dict[str, str]:
    """The condition of an `assert` that fits on its line."""
    condition = re.split(r""", f?["']|\s#""", code.removeprefix("assert "), maxsplit=1)[0].rstrip(", \\")
    is_whole = condition.count("(") == condition.count(")") and len(condition) <= MAX_CONDITION
    return {"asserted": condition} if code.startswith("assert ") and is_whole and condition != "False" else {}


def _unplaced_tensor(code: str) -> dict[str, str]:
    """The function with which the line makes a tensor, without saying on which device."""
    created = re.search(_CREATES_TENSOR, code)
    is_whole = code.count("(") == code.count(")")  # else `device=` may be on the next line
    return {"unplaced_tensor": created[0]} if created and is_whole and not re.search(_PLACES_TENSOR, code) else {}
