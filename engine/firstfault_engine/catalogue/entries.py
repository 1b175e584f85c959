"""The known failures and frameworks that a diagnosis is handed."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from firstfault_engine.catalogue.searching import is_title_of, relevance
from firstfault_engine.model.entry import Entry
from firstfault_engine.model.framework import Framework, Frameworks


class Catalogue:
    def __init__(
        self, entries: Iterable[Entry], frameworks: Iterable[Framework] = (), api_history: Path | None = None
    ) -> None:
        self.entries = tuple(entries)
        self.frameworks = Frameworks(frameworks)
        self.api_history = api_history  # the folder of its tables
        self._by_id = {entry.id: entry for entry in self.entries}

    def get(self, entry_id: str) -> Entry | None:
        return self._by_id.get(entry_id)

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
        texts = {match.text for entry in self.entries for match in entry.match if match.text}
        return tuple(sorted(texts | self.frameworks.needles))
