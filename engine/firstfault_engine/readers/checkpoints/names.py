"""What the name of a checkpoint says."""

from functools import lru_cache
from pathlib import PureWindowsPath

from firstfault_engine.lazy_pattern import lazy_pattern

STEP_IN_TEXT = lazy_pattern(r"(?i)(?:\b|_)(?:step|iter(?:ation)?)[ :=]{0,12}(\d{1,12})\b")
_STEP = lazy_pattern(r"(?i)(?:(?:step|iter(?:ation)?)s?[-_=]?|^checkpoint-(?=\d+$))(\d{1,12})(?!\d)")
_PATH = lazy_pattern(r"""(?<![^\s'"\[(=,])[^\s'"\[(,]*?(?:[/\\]|\.(?:pt|pth|ckpt|bin|safetensors)\b)[^\s'"\]),:;]*""")
_OTHER_FILE = lazy_pattern(r"[^/\\]+\.(?!pt|ckpt|bin|safetensors|tar|tmp)[a-z]{2,5}$")
_EPOCH = lazy_pattern(r"(?i)(?:epoch|(?<![a-z])ep)[-_=]?(\d{1,9})(?!\d)")


@lru_cache(maxsize=8192)
def parts_of(path: str) -> tuple[str, ...]:
    """Splits at both kinds of slash, since the log may be of another system."""
    return PureWindowsPath(path).parts or (path,)


def prose_of(text: str) -> str:
    """Returns `text` with its paths blanked out in place, but for the names of files that hold no weights."""
    return _PATH.sub(lambda path: "".join(_OTHER_FILE.findall(path[0])).rjust(len(path[0]), "#"), text)


def step_in(path: str) -> int | None:
    return int(found[1]) if (found := _STEP.search(parts_of(path)[-1])) else None


def is_numbered(path: str) -> bool:
    return (step_in(path), epoch_in(path)) != (None, None)


def epoch_in(path: str) -> int | None:
    return int(found[1]) if (found := _EPOCH.search(parts_of(path)[-1])) else None
