"""Tells the words of a message from the data that it quotes, whose words are no evidence of anything."""

import re

from firstfault_engine.lazy_pattern import lazy_pattern

_DATA = lazy_pattern(
    r"""[\[{]{1,4}['"](?:.*[\]}]|.*)"""  # a dictionary or a list of names, which may be cut short
    r"|<[\w.<>]{1,200} (?:object )?at 0x\w+>|https?://\S+|Command ['\"].*"
)
_SENTENCE = lazy_pattern(r"""['"]([A-Za-z][^'" ]{0,80} [^'" ]{1,80} [^'"]{1,400})""")
_PATH = lazy_pattern(r"""(?<![^\s'"`(=])(?:[A-Za-z]:|[\w.~-]{0,80})(?:[/\\][\w.@+-]{1,200}){2,40}""")


def prose_of(message: str) -> str:
    """Returns the message without its data, but for sentences inside that. A path keeps only its file's ending."""
    text = _DATA.sub(
        lambda data: "" if data[0].startswith("Command") else " ".join(_SENTENCE.findall(data[0])), message
    )
    return _PATH.sub(lambda path: "/x" + "".join(re.findall(r"\.\w{1,11}(?=\.?$)", path[0])), text)
