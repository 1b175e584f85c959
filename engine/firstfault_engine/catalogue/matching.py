"""Which catalogue entry an exception, a line or a signal is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from firstfault_engine.catalogue.conditions import holds
from firstfault_engine.catalogue.entries import Catalogue, Listing
from firstfault_engine.catalogue.patterns import search_near
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.entry import Entry, Match
from firstfault_engine.model.lines import template_of

# From here on a message guesses or advises, and may name failures that did not happen.
_ADVICE = lazy_pattern(
    r"This is (?:typically|most likely|usually) caused|This (?:can|could|may|might|typically) (?:be|happen|indicate)"
    r"|It is possible that|[Pp]otential root causes|Possible (?:root )?(?:causes|reasons)|For debugging consider"
    r"|Compile with `|\b(?:[Ii]f you|[Ii]n case of|[Tt]o avoid|[Tt]o prevent|Tip:|Hint:|may (?:cause|lead|result))"
)

_PUNCTUATION = lazy_pattern(r"[^a-z0-9<>=]+")

MIN_TELLING_LENGTH = 14  # a shorter literal may be part of any sentence
MAX_RETYPED = 2000  # characters of a message

Place = Literal["exception", "line", "any"]


class Subject(NamedTuple):
    """What is matched: the lines of a message, with the facts and frames that go with it."""

    texts: Sequence[str]
    facts: Mapping[str, str]
    place: Place = "line"  # "any": a logged line that quotes an exception
    frames: str = ""


class Hit(NamedTuple):
    entry: Entry
    match: Match
    groups: dict[str, str]
    row: int = 0  # which of the subject's texts holds the literal
    is_advice: bool = False

    @property
    def precedence(self) -> tuple[bool, bool, int, bool, int, int]:
        match = self.match
        conditions = (match.frame is not None) + len(match.when)
        is_wrapper = self.entry.role == "wrapper"
        return not self.is_advice, not is_wrapper, self.entry.priority, self.row == 0, conditions, len(match.text or "")


class Matcher:
    def __init__(self, catalogue: Catalogue) -> None:
        self.frameworks = catalogue.frameworks
        self._by_literal: dict[str, list[Listing]] = {}
        self._by_signal: dict[str, list[Listing]] = {}
        self._by_template: dict[str, list[str]] = {}
        for listing in catalogue.listings:
            for literal in listing.literals:
                self._by_literal.setdefault(literal, []).append(listing)
            for signal in listing.signals:
                self._by_signal.setdefault(signal, []).append(listing)
        self._templates = [(template_of(literal), literal) for literal in self._by_literal]

    @property
    def literals(self) -> list[str]:
        return list(self._by_literal)

    def match_text(self, subject: Subject) -> Hit | None:
        """The foremost hit, with the facts that the other matches of its entry found."""
        hits = sorted(self._text_hits(subject), key=lambda hit: hit.precedence, reverse=True)
        for other in hits[1:]:
            if other.entry is hits[0].entry:
                hits[0].groups.update(other.groups | hits[0].groups)
        return hits[0] if hits else None

    def match_retyped(self, subject: Subject) -> Hit | None:
        """The same for a message whose first line has lost its case, spacing or punctuation to Markdown or a person."""
        text = subject.texts[0][:MAX_RETYPED]
        letters = _letters(text)
        hits = []
        for wanted, literal in self._by_letters:
            is_retyped = wanted in letters and literal not in text
            if is_retyped and (found := re.search(_retyped(literal, wanted), text, re.IGNORECASE)):
                restored = text[: found.start()] + literal + text[found.end() :]
                hits.append(self.match_text(subject._replace(texts=[restored, *subject.texts[1:]])))
        return max(filter(None, hits), key=lambda hit: hit.precedence, default=None)

    @cached_property
    def _by_letters(self) -> list[tuple[str, str]]:
        pairs = ((_letters(literal), literal) for literal in self._by_literal)
        return [(letters, literal) for letters, literal in pairs if len(letters) >= MIN_TELLING_LENGTH]

    def match_signal(self, signal: str, subject: Subject) -> Hit | None:
        whole = "\n".join(subject.texts)
        if signal not in self._by_signal:
            signal = signal.partition("-")[0] + "-*"  # stands for those of its family that no entry names
        hits = (
            Hit(entry, match, groups)
            for entry, match in _matches(self._by_signal.get(signal, []))
            if match.signal == signal and (groups := _groups(match, whole, subject)) is not None
        )
        return max(hits, key=lambda hit: (hit.precedence, hit.match.pattern is not None), default=None)

    def _text_hits(self, subject: Subject) -> Iterator[Hit]:
        whole = "\n".join(subject.texts)
        for row, text in enumerate(subject.texts):
            for literal in self._literals_like(text):
                start = text.find(literal)
                if start < 0:
                    continue
                is_advice = _ADVICE.search(text, 0, start) is not None
                for entry, match in _matches(self._by_literal[literal]):
                    if match.text != literal or ("any" not in (match.on, subject.place) and match.on != subject.place):
                        continue
                    if (entry.role == "noise" and row > 0) or (is_advice and subject.place != "exception"):
                        continue
                    if entry.category == "user-code" and row > 0 and not subject.texts[row - 1].endswith(":"):
                        continue  # Python's own messages are one line, so this is the program's next output
                    if (groups := _groups(match, whole, subject)) is not None:
                        yield Hit(entry, match, groups, row, is_advice)

    def _literals_like(self, text: str) -> list[str]:
        """A thousand ranks say the same but for the numbers, so each template is searched once."""
        template = template_of(text)
        if template not in self._by_template:
            self._by_template[template] = [literal for wanted, literal in self._templates if wanted in template]
        return self._by_template[template]


def _matches(listings: list[Listing]) -> list[tuple[Entry, Match]]:
    return [(listing.entry, match) for listing in listings for match in listing.entry.match]


def _retyped(literal: str, letters: str) -> str:
    """The pattern of a literal with any punctuation. But `hidden_size` is no retyping of words, nor the reverse."""
    gap = "[^a-z0-9 ]" if " " not in literal else "[^a-z0-9]" if "_" in literal else "[^a-z0-9_]"
    end = r"(?![ _]?[a-z])" if literal.endswith(("[", "(", " '")) else "(?!_[a-z])"
    return f"{gap}{{0,4}}".join(letters) + end


def _letters(text: str) -> str:
    return _PUNCTUATION.sub("", text.lower())


def _groups(match: Match, text: str, subject: Subject) -> dict[str, str] | None:
    """The pattern's named groups, or None where any condition of the match fails."""
    if any(literal in text for literal in match.unless) or (match.frame and match.frame not in subject.frames):
        return None
    groups = search_near(match.pattern, match.text or "", text) if match.pattern else {}
    if groups is None or (match.when and not holds(match.when, {**subject.facts, **groups})):
        return None
    return groups
