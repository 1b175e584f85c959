"""The Markdown that a brief is made of. Each piece has a bounded size, and none lets its text become markup."""

from collections.abc import Iterable, Sequence

from firstfault.render import words
from firstfault.render.markdown import code, escape, fenced
from firstfault_engine.model.report import Location

LINE_LIMIT = 600
ITEMS_SHOWN = 8


def section(title: str, *parts: str, lead: str = "") -> str:
    """Returns nothing if all parts are empty. `lead` says how to read them."""
    body = "\n\n".join(filter(None, map(str.strip, parts)))
    return "\n\n".join(filter(None, [f"### {title}", lead, body])) if body else ""


def prose(text: str) -> str:
    return escape(words.shorten(text, LINE_LIMIT))


def span(text: str) -> str:
    return code(words.shorten(text.strip(), LINE_LIMIT))


def bullets(items: Sequence[str]) -> str:
    rest = [f"- and {len(items) - ITEMS_SHOWN:,} more"] if len(items) > ITEMS_SHOWN else []
    return "\n".join([*(f"- {prose(item)}" for item in items[:ITEMS_SHOWN]), *rest])


def numbered(items: Iterable[str]) -> str:
    return "\n".join(f"{number}. {prose(item)}" for number, item in enumerate(items, 1))


def place_item(place: Location, note: str = "") -> str:
    quoted = f": {span(place.code)}" if place.code else ""
    return f"- {span(words.place(place))}{quoted}" + (f" — {prose(note)}" if note else "")


def rows(lines: Sequence[str], room: int, width: int = LINE_LIMIT) -> str:
    """Returns a code block of as many of the first lines as fit, which says how many did not."""
    kept: list[str] = []
    for line in lines:
        line = words.shorten(line, width)
        room -= len(line) + 1
        if room < 0:
            kept.append(f"[{words.count(len(lines) - len(kept), 'more line')}]")
            break
        kept.append(line)
    return fenced("\n".join(kept))
