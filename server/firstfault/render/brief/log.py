"""The brief's last section: as much of the report's excerpt as there is room for."""

import re
from collections import Counter

from firstfault.render import words
from firstfault.render.brief.pieces import section, span
from firstfault.render.markdown import fenced
from firstfault_engine.model.report import Excerpt, ExcerptLine

_LEAD = "The job's output, with line numbers. Where the numbers skip, lines are left out."
_PACKAGES = re.compile(r"(?<![^\s\"'(])[^\s\"'(]{20,200}[/\\](?=(?:site|dist)-packages[/\\])")


def log_section(excerpt: Excerpt, room: int) -> str:
    """Returns at most `room` characters. The lines that are needed least go first."""
    lines = [line for file in excerpt.files for line in file.lines]
    if len(whole := _section(excerpt, max((line.priority for line in lines), default=0), "")) <= room:
        return whole
    folders = Counter(folder for line in lines for folder in _PACKAGES.findall(line.text))
    folder = next((folder for folder, times in folders.most_common(1) if times > 3), "")
    priorities = sorted(line.priority for line in lines)
    fitting, low, high = "", 0, len(priorities)
    while low < high:
        middle = (low + high) // 2
        text = _section(excerpt, priorities[middle], folder)
        fitting, low, high = (text, middle + 1, high) if len(text) <= room else (fitting, low, middle)
    return fitting


def _section(excerpt: Excerpt, lowest_priority: int, folder: str) -> str:
    """`folder` is where the packages lie, which is said once in place of in every frame."""
    blocks = []
    for file in excerpt.files:
        shown = "\n".join(_row(line) for line in file.lines if line.priority <= lowest_priority)
        if shown:
            blocks += [span(file.source), fenced(shown.replace(folder, "…/") if folder else shown)]
    return section("Log", *blocks, lead=_LEAD + (f" `…/` stands for {span(folder)}." if folder else ""))


def _row(line: ExcerptLine) -> str:
    ranks = f", from {words.rank_list(line.alike_ranks)}" if line.alike_ranks else ""
    return f"{line.line}: {line.text}" + (f"  [{line.alike:,}+ more like it{ranks}]" if line.alike else "")
