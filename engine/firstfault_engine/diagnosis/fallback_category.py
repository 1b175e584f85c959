"""Guesses the category of an error that the catalogue does not know, by its words and by where it was raised."""

import re

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.framework import Frameworks
from firstfault_engine.model.report import Category
from firstfault_engine.model.traceback import Frame, Raised
from firstfault_engine.readers.tracebacks.prose import prose_of

MAX_WORDS = 240  # characters: a message says what is wrong first, and advises or quotes data after
_QUOTED = lazy_pattern(r"""(?<= )['"]\S{40,}.*""")
_OF_THE_LANGUAGE = ("AttributeError", "KeyError", "NameError", "TypeError", "UnboundLocalError")


def topic_of(raised: Raised, chain_frames: list[Frame], frameworks: Frameworks) -> Category:
    words = " ".join(raised.texts[:2] if raised.texts[0].endswith(":") else raised.texts[:1])
    if any(text.startswith("from user code") for text in raised.texts):  # Dynamo adds it to errors of its own
        return "compile"
    # The messages of the language's own errors quote names, which say nothing of the fault.
    if raised.name not in _OF_THE_LANGUAGE and (category := topic_of_words(words, frameworks)):
        return category
    if raised.frames and not raised.frames[-1].is_users:
        last_own = max((index for index, frame in enumerate(raised.frames) if frame.is_users), default=-1)
        inside = " ".join(f"{frame.path} {frame.function}" for frame in raised.frames[last_own + 1 :][-4:])
        for topic in (topic for framework in frameworks for topic in framework.topics):
            if topic.frames and re.search(topic.frames, inside.replace("\\", "/")):
                return topic.category
    return "data" if any("utils/data/" in frame.path.replace("\\", "/") for frame in chain_frames) else "user-code"


def topic_of_words(text: str, frameworks: Frameworks) -> Category | None:
    words = _QUOTED.sub("", prose_of(text[:MAX_WORDS])).lower()
    topics = (topic for framework in frameworks for topic in framework.topics)
    return next((topic.category for topic in topics if topic.words and re.search(topic.words, words)), None)
