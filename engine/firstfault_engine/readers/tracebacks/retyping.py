"""Undoes what copying by hand or through a web page does to an exception's line."""

from firstfault_engine.lazy_pattern import lazy_pattern

_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_BUILT_IN = {
    name.lower(): name
    for name in (
        "Assertion", "Attribute", "FileNotFound", "Import", "Index", "Key", "ModuleNotFound", "Name", "NotImplemented",
        "OS", "Runtime", "Type", "Value",
    )
}  # fmt: skip
# "Value error: 0.12" is a metric.
_RESPELLED_TYPE = lazy_pattern(rf"(?i)^({'|'.join(_BUILT_IN)}) ?error(?:( ?[:：] ?| (?='))(?![ \d.-])|$)")
_IN_MARKDOWN = lazy_pattern(r"`([^`].*)`|\*\*(.+)\*\*")
# How a logger prints `sys.exc_info()`.
_CLASS_REPR = lazy_pattern(r"<class '([\w.]{1,200}(?:Error|Exception))'>[ :,>-]{0,8}")
# Markdown takes the underscores of `__init__` for bold type.
_BARE_SPECIAL_METHOD = lazy_pattern(
    r"(?:(?<=Error: )|(?<=\w\.))\*{0,2}(init|call|new)\*{0,2}(?=\(\) (?:got|missing|takes))"
)
# The interpreter puts the names in these messages in single quotes.
_HAS_NAMES = lazy_pattern(r"No module named |cannot import name | has no attribute |an unexpected keyword argument ")
_REQUOTED_NAME = lazy_pattern(
    r"""(?:(?<=named )|(?<=name )|(?<=from )|(?<=attribute )|(?<=argument )|(?<=module )|(?<=Error: )|^)"([\w.]+)\""""
)


def as_printed(text: str) -> str:
    """Returns the line as Python would have printed it."""
    if quoted := _IN_MARKDOWN.fullmatch(text):
        text = quoted[1] or quoted[2]
    text = _CLASS_REPR.sub(r"\1: ", text.translate(_STRAIGHT_QUOTES))
    text = _RESPELLED_TYPE.sub(lambda found: _BUILT_IN[found[1].lower()] + ("Error: " if found[2] else "Error"), text)
    if '"' in text and _HAS_NAMES.search(text):
        text = _REQUOTED_NAME.sub(r"'\1'", text)
    return _BARE_SPECIAL_METHOD.sub(r"__\1__", text).rstrip()
