"""The known failures and frameworks that a diagnosis is handed."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from firstfault_engine.catalogue.searching import is_title_of, relevance
from firstfault_engine.model.entry import Entry
from firstfault_engine.model.framework import Framework, Frameworks


class Listing:
    """What an entry is looked up by. A log needs few entries, so each is loaded only when it is asked for."""

    def __init__(self, entry_id: str, literals: list[str], signals: list[str], load: Callable[[], Entry]) -> None:
        self.id, self.literals, self.signals, self._load = entry_id, literals, signals, load

    @classmethod
    def of(cls, entry: Entry) -> "Listing":
        literals = dict.fromkeys(match.text for match in entry.match if match.text)
        signals = dict.fromkeys(match.signal for match in entry.match if match.signal)
        return cls(entry.id, list(literals), list(signals), lambda: entry)

    @cached_property
    def entry(self) -> Entry:
        return self._load()


class Catalogue:
    def __init__(
        self, entries: Iterable[Entry | Listing], frameworks: Iterable[Framework] = (), api_history: Path | None = None
    ) -> None:
        self.listings = [each if isinstance(each, Listing) else Listing.of(each) for each in entries]
        self.frameworks = Frameworks(frameworks)
        self.api_history = api_history  # the folder of its tables
        self._by_id = {listing.id: listing for listing in self.listings}

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(listing.entry for listing in self.listings)

    def get(self, entry_id: str) -> Entry | None:
        listing = self._by_id.get(entry_id)
        return listing.entry if listing else None

    def titled(self, words: str) -> Entry | None:
        """The one entry that the words are the plain name of."""
        found = [entry for entry in self.entries if is_title_of(entry, words)]
        return found[0] if len(found) == 1 else None

    def search(self, words: str | Iterable[str]) -> list[Entry]:
        """The entries that the words are about, or whose message is quoted in them; the best first."""
        query = words if isinstance(words, str) else " ".join(words)
        scored = [(relevance(entry, query), entry) for entry in self.entries]
        return [entry for score, entry in sorted(scored, key=lambda pair: (-pair[0], pair[1].id)) if score]

    @cached_property
    def needles(self) -> tuple[str, ...]:
        """The literals whose lines a reader must keep: every entry's messages, and the frameworks' wordings."""
        texts = {literal for listing in self.listings for literal in listing.literals}
        return tuple(sorted(texts | self.frameworks.needles))
