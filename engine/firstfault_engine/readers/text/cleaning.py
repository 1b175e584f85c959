"""Cleans one raw line: takes out escapes and control characters, and parts the writes that were glued together."""

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.metrics.parsing import BAR
from firstfault_engine.readers.text.run_together import split_run_together

MAX_LINE_CHARS = 16_000  # a longer line goes on in another Line with the same number
_LOST_WORD = 12  # bytes; so few may be a farewell, and no error

# The second form is an escape as `cat -v`, rsyslog, a repr or a browser spells it out.
_ESCAPE = lazy_pattern(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()][0-9A-B]|[=>78M])"
    r"|(?:\^\[|#033|\\x1b|\\033|\\u001b|␛|\ufffd)\[[0-9;]{0,20}[mKA]"
)
_INVISIBLE = lazy_pattern(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\ufffd\ud800-\udfff]"
)
_FENCE = lazy_pattern(r"[ >]*(?:```|~~~(?=[a-z]))[\w+-]{0,20}$")
_STARTS_ANEW = lazy_pattern(
    r"\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std(?:out|err)>:"
    r"|\[[EWF](?:\d{3,4} [\d:.]{8,20})? \w+\.cpp:\d+\]"
    r"|T(?<![\s'\"]T)(?<!\\nT)raceback \(most recent call last\):"
    r"| (?<!\s )(?<!\\n ) File \""
    r"|s(?<!\ss)(?:lurmstepd|run): error: "
)
# A line feed or carriage return as rsyslog and CloudWatch spell it.
_SPELLED_BREAK = lazy_pattern(r"#01[25](?=#01[25]|  | ?\d{1,3}%|[A-Z\[])")
_RUN_TOGETHER = lazy_pattern(
    r" ?(?:\[rank\d+\]: ?)?(?:Traceback \(most recent call last\):(?: ?\[rank\d+\]:)? *)?"
    r'File "[^"]{1,500}", line \d+, in [\w<>]+ .*[a-z](?:Error|Exception): '
)


def decode(raw: bytes) -> str:
    """The text of a line, without its colours and the bytes that are not UTF-8."""
    text = raw.decode("utf-8", "ignore")
    return strip_escapes(text) if "\x1b" in text or "[0m" in text or "[39m" in text else text


def is_lost(raw: bytes) -> bool:
    """Whether it is a message of which most is not UTF-8. A line with digits is a step or a bar, and is still read."""
    text = "".join(raw.decode("utf-8", "replace").split())
    return 2 * text.count("\ufffd") > max(len(text), _LOST_WORD) and not any(
        map(str.isdigit, filter(str.isascii, text))
    )


def tidy(text: str) -> str:
    """The text without what a terminal would obey, and without a Markdown fence."""
    if not text.isprintable():
        text = _INVISIBLE.sub("", strip_escapes(text)).replace("\xa0", " ").replace("\t", "    ")
    if "```" in text or "~~~" in text:
        text = "" if _FENCE.match(text.rstrip()) else text.rstrip().removeprefix("```").removesuffix("```")
    return text.rstrip()


def unfolded(text: str) -> list[str]:
    """The lines of a text whose line breaks were spelled out, or turned into spaces as a web page does."""
    if "#01" in text:
        return _SPELLED_BREAK.split(text)
    return split_run_together(text) if len(text) <= MAX_LINE_CHARS and _RUN_TOGETHER.match(text) else [text]


def strip_escapes(text: str) -> str:
    return _ESCAPE.sub("", text)


def first_piece_end(text: str, start: int) -> int:
    """Where another write begins in a line whose prefixes end at `start`: its length if none does."""
    end = min(len(text), start + MAX_LINE_CHARS)
    if end < len(text):
        # A cut at a space leaves a secret in one piece, where it is recognised.
        end = max(text.rfind(" ", start, end), end - 1000)
    if glued := _STARTS_ANEW.search(text, start + 1, end):
        end = glued.start()
    if text.find("/s", start, end) >= 0 or text.find("s/", start, end) >= 0:
        bar = BAR.search(text, start, end)
        if bar and bar[0].endswith("]") and not text.startswith((",", " |", ":"), bar.end()):
            end = bar.end()
    return end
