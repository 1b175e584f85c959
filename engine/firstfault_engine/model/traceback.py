"""A traceback, whatever style it was printed in."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.crash import CrashState
from firstfault_engine.model.lines import Line
from firstfault_engine.model.report import Location, OutdatedUse

CHAIN_ENDS = 20  # exceptions weighed at each end of a longer chain, whose middle is a retry loop
# What code raises and catches on purpose, to find out whether something is there.
LOOKUP_ERRORS = frozenset([
    "KeyError", "AttributeError", "ImportError", "ModuleNotFoundError", "StopIteration", "Empty", "TypeError",
    "FileNotFoundError", "IndexError", "ValueError", "PackageNotFoundError",
])  # fmt: skip

Relation = Literal[
    "first",
    "cause",  # raised `from` the exception printed before it
    "context",  # raised while that one was being handled
    "nested",  # quoted by that one: a worker's error, or a member of a group
]
Style = Literal[
    "python",
    "final",  # printed only for an error that ended the cell, the test or the process
    "forward",  # anomaly mode's stack of the forward call
    "stack",  # a dump of where threads were, with no error
]

_INSTALLED = lazy_pattern(r"(?:site|dist)-packages/(\w+)")
_CHECKED_OUT = lazy_pattern(
    r"(?:^|/)(?:pytorch/(torch)|src/(transformers|accelerate|peft|trl|diffusers|datasets|lightning)"
    r"|DeepSpeed/(deepspeed)|vllm/(vllm)|Megatron-LM/(megatron)|(transformers_modules))/|^(torch|ray)/"
    r"|/(torch)/(?:nn/modules|utils/data|autograd)/"
)
_INTERPRETER = lazy_pattern(
    r"/lib(?:64)?/python\d|/(?:[Pp]ython\d*|[Aa]naconda\d?|[Mm]iniconda\d?|envs/[^/]+)/[Ll]ib/|/bin/[\w-]+$|\.exe/"
    r"|^<(?!ipython|stdin|python-input)|\.pyx$|\.pxi$|torchinductor_|^code/__torch__|/debugpy/|/pydev/"
    r"|/firstfault_probe/"
)


@dataclass(slots=True)
class Frame:
    """One call in a traceback or a stack."""

    path: str
    line: int
    function: str | None = None
    code: str | None = None
    code_line: Line | None = None
    is_outside: bool = False  # of the project whose source is at hand

    @property
    def package(self) -> str | None:
        return _owner(self.path)[0]

    @property
    def is_users(self) -> bool:
        return _owner(self.path)[1] and not self.is_outside

    @property
    def location(self) -> Location:
        return Location(path=self.path, line=self.line, function=self.function, code=self.code, package=self.package)


@dataclass(slots=True)
class Raised:
    """One exception of a chain. Its `type` is empty where the traceback was cut off before it."""

    relation: Relation = "first"
    frames: list[Frame] = field(default_factory=list)  # outermost first
    type: str = ""
    texts: list[str] = field(default_factory=list)  # `Type: message`, then the lines that may continue it
    lines: list[Line] = field(default_factory=list)  # one for each text
    # What readers find out about it, beyond the log's words.
    facts: dict[str, str] = field(default_factory=dict)
    observations: list[str] = field(default_factory=list)
    crash_state: CrashState | None = None
    origin: Location | None = None
    outdated: list[OutdatedUse] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def message(self) -> str:
        return "\n".join(self.texts)

    def say(self, text: str, line: Line) -> None:
        self.texts.append(text)
        self.lines.append(line)


@dataclass(slots=True)
class Traceback:
    """An exception as it was printed, with those that it is chained to."""

    style: Style = "python"
    chain: list[Raised] = field(default_factory=lambda: [Raised()])  # as printed
    lines: list[Line] = field(default_factory=list)  # those that are surely part of it
    quoted: list[Line] = field(default_factory=list)  # frames and source: what they say is no evidence
    has_header: bool = False
    margin: str = ""  # what a logger put before its first line
    forward: "Traceback | None" = None  # for an error in the backward pass, anomaly mode's stack of the forward call

    @property
    def frames(self) -> list[Frame]:
        return [frame for raised in self.chain for frame in raised.frames]

    @property
    def script(self) -> str | None:
        """The user's file at whose top level it begins."""
        return next((frame.path for frame in self.frames if frame.is_users and frame.function == "<module>"), None)


@lru_cache(maxsize=4096)
def _owner(path: str) -> tuple[str | None, bool]:
    """The package that a file belongs to, and whether it is the user's own."""
    path = path.replace("\\", "/")
    if found := _INSTALLED.search(path) or _CHECKED_OUT.search(path):
        return found[found.lastindex or 0], False
    return None, not _INTERPRETER.search(path)
