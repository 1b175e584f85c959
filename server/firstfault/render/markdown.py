"""Puts text into Markdown so that it stays text."""

import re

_CODE_SPAN = re.compile(r"(`[^`\n]+`)")
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    """Returns prose on one line. Code spans are kept, since nothing inside one is markup; all else is escaped."""
    parts = _CODE_SPAN.split(" ".join(text.split()))
    return "".join(part if index % 2 else _MARKUP.sub(r"\\\g<0>", part) for index, part in enumerate(parts))


def code(text: str) -> str:
    ticks = "`" * (_longest_tick_run(text) + 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{' '.join(text.splitlines())}{padding}{ticks}"


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_tick_run(text) + 1)
    return f"{fence}{language}\n{text.strip(chr(10))}\n{fence}" if text.strip() else ""


def _longest_tick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
