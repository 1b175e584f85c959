"""Reads from an error what the code asked for and did not get: a module, a name, an attribute or a signature."""

from functools import partial
from itertools import dropwhile
from typing import Literal, NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.traceback import Frame, Raised

Kind = Literal["module", "name", "attribute", "keyword", "arguments", "symbol"]
MAX_SEARCHED = 1000

_CALLEE = r"(?<![\w.>])(?P<owner>[\w.<>]{1,200})\(\)"
_WORDINGS: list[tuple[Kind, str]] = [
    ("module", r"No module named '?(?P<owner>\w[\w.]{0,200})"),
    ("name", r"cannot import name '(?P<name>\w+)'(?: from (?:partially initialized module )?'(?P<owner>[\w.]+)')?"),
    ("name", r"[Mm]odule '?(?P<owner>[\w.]{1,200})'?(?: from '[^']{1,300}')? has no attribute '?(?P<name>\w+)"),
    ("attribute", r"'(?P<owner>[\w.]{1,200})'(?: object)? has no attribute '(?P<name>\w+)'"),
    ("attribute", r": (?P<owner>[A-Z]\w{1,200})(?: object)? has no attribute '?(?P<name>\w+)"),
    ("keyword", rf"{_CALLEE} got an unexpected keyword argument '(?P<name>\w+)'"),
    ("keyword", r"'(?P<name>\w{1,200})' is an invalid keyword argument for (?P<owner>[\w.]+)\(\)"),
    ("keyword", r": (?P<owner>)Unexpected keyword argument '(?P<name>\w+)'"),
    ("arguments", rf"{_CALLEE} (?:takes |missing \d|got multiple values)"),
    ("symbol", r"(?<!\S)(?P<owner>\S{1,400}\.(?:so|dylib)[.\d]{0,20}): undefined symbol: (?P<name>\w+)"),
]
_PATTERNS = [(kind, lazy_pattern(pattern)) for kind, pattern in _WORDINGS]
_TYPES = frozenset({"ImportError", "ModuleNotFoundError", "AttributeError", "TypeError", "OSError"})
_HOOKS = ("__getattr__", "__getattribute__", "import_module", "_get_module")
# What a web page makes of an error: Markdown takes the underscores of `__init__` for bold type.
_EATEN = lazy_pattern(r"(?<=[. ])\*{0,2}(init|call|new)\*{0,2}(?=\(\))")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019", "''")
_IMPORTS_FROM = lazy_pattern(r"from (\w[\w.]{0,200}) import ")
_FORWARDS = lazy_pattern(r"\*args, \*\*kw")
_STATED_FILE = lazy_pattern(r"[('](\S[^()']{0,300}\.py)[)']")


class Misfit(NamedTuple):
    kind: Kind
    owner: str  # the module, class, function or native library, as the message spells it
    name: str
    frames: list[Frame]  # from the one that asked for it outwards

    @property
    def module(self) -> str | None:
        """The top-level module, where the message names one."""
        return self.owner.partition(".")[0] or None if self.kind in ("module", "name") else None

    @property
    def subject(self) -> str:
        """The owner as people call it: "Trainer" for `Trainer.__init__`."""
        return self.owner.rpartition("<locals>.")[2].removesuffix("__init__").removesuffix(".")


def misfit_of(raised: Raised) -> Misfit | None:
    message = raised.message[:MAX_SEARCHED].partition("\n")[0] if raised.name in _TYPES else ""
    message = _EATEN.sub(r"__\1__", message.translate(_STRAIGHT_QUOTES))
    for kind, pattern in _PATTERNS if message else []:
        if found := pattern.search(message):
            name = found.groupdict().get("name") or ""
            frames = [frame for frame in reversed(raised.frames) if makes_demands(frame)]
            if kind == "keyword":
                frames = list(dropwhile(partial(_only_passes_up, name), frames))
            # Before Python 3.7 the message does not say from where.
            source = _IMPORTS_FROM.match(frames[0].code or "") if kind == "name" and frames else None
            return Misfit(kind, found["owner"] or (source[1] if source else ""), name, frames)
    return None


def stated_files(raised: Raised) -> list[str]:
    """The source files that its message names, as a failed import's does."""
    return _STATED_FILE.findall(raised.message[:2000])


def _only_passes_up(keyword: str, frame: Frame) -> bool:
    code = frame.code or ""
    return code.startswith("super(") and "**kw" in code and keyword not in code


def makes_demands(frame: Frame) -> bool:
    """Whether it is code with demands of its own, and no hook, wrapper or part of the interpreter."""
    is_hook = (frame.function or "").endswith(_HOOKS) or _FORWARDS.search(frame.code or "")
    return not is_hook and (frame.is_users or frame.package is not None)
