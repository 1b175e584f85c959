"""Says how well an entry fits a pasted message, or a problem in plain words."""

import re
from functools import lru_cache

from firstfault_engine.model.entry import Entry

_FILLERS = frozenset([
    "a", "an", "the", "my", "i", "it", "its", "is", "are", "was", "be", "do", "does", "did", "why", "how", "what",
    "when", "while", "to", "of", "in", "on", "at", "with", "and", "get", "gets", "getting", "got", "keeps", "error",
    "problem", "fix", "pytorch", "just",
])  # fmt: skip
# Other ways to say a word that the keywords use.
_SYNONYMS = {
    "gpu": r"(?:graphics|video) cards?",
    "nan": r"not a number",
    "not": r"unable to|fail(?:s|ed)? to",
    "not available": r"unavailable",
    "detected": r"sees?|seen|seeing|recogni[sz]\w+",
    "using": r"use[sd]?",
}
_KEYWORD_WEIGHT = 20


def relevance(entry: Entry, query: str) -> int:
    """Returns 0 unless the query quotes one of the entry's messages, or holds its keyword, or names it word by word."""
    messages = [match.text.lower() for match in entry.match if match.text]
    quoted = max((len(message) for message in messages if message in query.lower()), default=0)
    asked = _words(query)
    phrases = [_words(keyword) for keyword in entry.keywords]
    called = max((len(phrase) for phrase in phrases if phrase and phrase <= asked), default=0)
    # Words that are spread over several sentences say nothing together.
    name = _words(f"{entry.id} {entry.category} {entry.title}")
    is_named = bool(asked) and any(asked <= name | _words(text) for text in ("", *messages, *entry.symptoms))
    named = 1 + 5 * len(asked & name) + (asked >= _words(entry.id)) if is_named else 0
    return quoted + _KEYWORD_WEIGHT * called + named


def is_title_of(entry: Entry, query: str) -> bool:
    """Whether the query is one of the entry's keywords, and its title says so in several words."""
    asked = _words(query)
    return len(asked) > 2 and asked <= _words(entry.title) and asked in map(_words, entry.keywords)


@lru_cache(maxsize=8192)
def _words(text: str) -> frozenset[str]:
    """The telling words, each without its ending."""
    spelt = re.sub(r"(?:can|wo|does|do|is|did)n?['’]t\b|\bcannot\b|\bnever\b", " not", text.lower())
    for usual, others in _SYNONYMS.items():
        spelt = re.sub(rf"\b(?:{others})\b", usual, spelt)
    words = (word for word in re.findall(r"[^\W_]+", spelt) if word not in _FILLERS)
    return frozenset(re.sub(r"(?<=\w{3})(?:ing|ed|es|e|(?<!s)s)$", "", word) for word in words)
