"""Finds the secrets whose name stands on an earlier line: in a dump that wraps, a continued command, or at a prompt."""

from collections.abc import Callable, Iterable
from itertools import starmap, takewhile
from operator import eq
from typing import Literal, NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.privacy.named_secrets import NAME, NAME_HINT, kind_of, named_secrets

REACH = 40  # lines after its name on which a value may stand: a private key has some 30

Span = tuple[int, int]

_ENDING = 300  # characters of a line that are looked at
_WRAPPED_LENGTH = 60  # dumpers wrap near column 80
_ZEROS = str.maketrans("123456789", "0" * 9)
# What may follow a name in place of its value.
_NO_VALUE_YET = lazy_pattern(r"""['"]?\]? ?(?:(?P<block>: +[|>][-+\d]{0,2})|(?:[:：,]|=>?)?(?: ?[(\[])?)""")
_VALUE_GOES_ON = lazy_pattern(r"""['"]?: (?:'[^']* '|"[^"]* "|'[^']*|"[^"]*|(?P<plain>[^\s'"#:]+(?: [^\s#:]+)+))""")
_STATEMENT = lazy_pattern(r"(?:^|[\s>:])(?:if|elif|while|def|class|except|lambda|case|for \w+ in|with .* as) ")
_FIELD = lazy_pattern(r"""['"]?value['"]?: ?""")  # as Kubernetes and W&B's config.yaml have it
_STRING = lazy_pattern(r"""[bruf]?(['"])(?:\\.|(?!\1)[^\\])*\1[,)\]}]*""")
_WORD = lazy_pattern(r"""(?![\w.-]+=[^=])(?=\S*[^\W_])\S*[^\s:]""")
_PHRASE = lazy_pattern(r"""[^\s:='"(]+(?: [^\s:='"(]+)*""")
_MESSAGE = lazy_pattern(r"[A-Z][A-Za-z]*[.!…]*|\w+\.+|\^C.*")  # `Killed`, `EOFError`, `retrying...`
_PREFIX = lazy_pattern(r".*[\s:\]|]")


class Opening(NamedTuple):
    """A line that leaves a secret's value to the next ones."""

    form: Literal["value", "field", "text", "command"]  # a `field` is only named, and `text` goes on while indented
    margin: str  # what stands before the name
    head: str  # makes one line with the value


def opening_of(line: str) -> Opening | None:
    """Returns what the line leaves open, if anything."""
    line = line.rstrip()
    start = max(len(line) - _ENDING, 0)
    if line.endswith("\\"):
        return Opening("command", line, line[start:-1])
    for name in reversed(list(NAME.finditer(line, start))) if NAME_HINT.search(line[start:].lower()) else ():
        margin, rest = line[: name.start()].rstrip("'\""), line[name.end() :]
        kind = kind_of(name[0], margin[-20:])
        if kind is None or _STATEMENT.search(margin, start):
            continue
        head = f"{line[start : name.start()]}{name[0]}: "
        if found := _NO_VALUE_YET.fullmatch(rest):
            is_named_only = not rest.strip("'\",") and not name[0].startswith("--")
            return Opening("text" if found["block"] else "field" if is_named_only else "value", margin, head)
        wrapped = _VALUE_GOES_ON.fullmatch(rest) if len(line) >= _WRAPPED_LENGTH else None
        if wrapped and (not wrapped["plain"] or any(end == len(line) for _, end in named_secrets(line))):
            return Opening("text", margin, head)
        if rest.endswith(":") and rest.startswith(" ") and kind != "doubtful":  # `Password for me:`
            return Opening("value", margin, "password: " if kind == "password" else "key: ")
    return None


class WrappedValues:
    """Follows the lines of one text."""

    def __init__(self) -> None:
        self.opening: Opening | None = None
        self._position = 0  # of that line

    def spans(self, line: str, position: int, spans_in: Callable[[str], Iterable[Span]]) -> list[Span]:
        """Returns the secrets in it that an earlier line names. `spans_in` finds those of a single line."""
        spans: list[Span] = []
        opening, later = self.opening, opening_of(line)
        start = _shared_prefix(opening.margin, line) if opening else 0
        if opening and line[start:].strip() and 0 <= position - self._position <= REACH:
            is_indented = len(line) - len(line[start:].lstrip()) > len(opening.margin)
            if opening.form == "command":
                start = len(line) - len(line[start:].lstrip().removeprefix("> ").lstrip())
                spans = _joined(opening.head, line, start, spans_in)
                if later and later.form == "command":
                    later = later._replace(head=(opening.head + line[start:].rstrip()[:-1])[-_ENDING:])
            elif opening.form == "text":
                spans = _whole(opening.head, line, start) if is_indented else []
                later = None if spans else later
            else:
                spans = _value(opening, line, start, is_indented)
            is_item = line[start:].lstrip().startswith("- ")
            goes_on = is_indented if opening.form == "text" else bool(spans) and (is_indented or is_item)
            self.opening = opening if goes_on and opening.form != "command" else None
        elif position > self._position + REACH:
            self.opening = None
        if later:
            self.opening, self._position = later, position
        return spans


def _value(opening: Opening, line: str, start: int, is_indented: bool) -> list[Span]:
    """The secret in a line that is nothing but a value. A mapping's child or a message is none."""
    value = line[start:].lstrip().removeprefix("- ")
    field = _FIELD.match(value)
    value = value[field.end() if field else 0 :]
    start, value = len(line) - len(value), value.rstrip()
    if field or (opening.form == "value" and _STRING.fullmatch(value)):
        return _joined(opening.head, line, start, named_secrets)
    if opening.form == "field":
        return []
    if _WORD.fullmatch(value) and (is_indented or not _MESSAGE.fullmatch(value)):
        return _joined(opening.head, line, start, named_secrets)
    spans = _joined(opening.head, line, start, named_secrets) if is_indented and _PHRASE.fullmatch(value) else []
    return spans if spans == [(start, start + len(value))] and not value.endswith(".") else []


def _whole(head: str, line: str, start: int) -> list[Span]:
    """All of the line from `start`, if that is a secret by the name in `head`."""
    start, end = len(line) - len(line[start:].lstrip()), len(line.rstrip())
    return [(start, end)] if _joined(f"{head}`", line.replace("`", "'"), start, named_secrets) else []


def _joined(head: str, line: str, start: int, spans_in: Callable[[str], Iterable[Span]]) -> list[Span]:
    """The secrets that the line has from `start`, read as the end of `head`."""
    shift = start - len(head)
    return [(max(one + shift, start), end + shift) for one, end in spans_in(head + line[start:]) if end > len(head)]


def _shared_prefix(margin: str, line: str) -> int:
    """The length of the launcher's or logger's prefix that both start with, whatever its digits."""
    line = f"{line[:_ENDING]} "  # a blank one has lost the space that ends its prefix
    pairs = zip(margin[:_ENDING].translate(_ZEROS), line.translate(_ZEROS), strict=False)
    shared = sum(takewhile(bool, starmap(eq, pairs)))
    return prefix.end() if (prefix := _PREFIX.match(line, 0, shared)) else 0
