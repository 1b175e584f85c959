"""Finds tokens, keys and passwords in text, by their form, their place or their name, and masks them."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.privacy.named_secrets import NAME_HINT, named_secrets
from firstfault_engine.privacy.randomness import is_random
from firstfault_engine.privacy.wrapped_values import WrappedValues, opening_of

MASK = "***"
MAX_KNOWN = 100  # values that are looked for again; a data set of passwords must not slow the reading

_CACHED_CHARS = 2000
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_RUN = lazy_pattern(r"[A-Za-z0-9]{20}")
# Every alternative starts with a plain letter, which lets the search skip ahead. Each must also match with zeros for
# its digits, as `_has_hint` sees it.
_FORM = lazy_pattern(
    r"hf_(?:oauth_|jwt_)[\w.-]{20,}|"
    + "".join(
        rf"{prefix}_[A-Za-z0-9]{{20,}}|"
        for prefix in ("hf", "api_org", "gh[posur]", "gsk", "r[08]", "npm", "sk_live", "sk_test", "rk_live")
    )
    + "".join(
        rf"{prefix}(?=[a-z-]{{0,40}}[A-Z\d_]|[a-z]{{20}})[\w-]{{20,}}|"
        for prefix in ("sk-", "xai-", "nvapi-", "pplx-", "tvly-", "glpat-", "gl[dr]t-", "pypi-AgE", "GOCSPX-", "AIza")
    )
    + r"github_pat_\w{20,}|dckr_pat_[\w-]{20,}|wandb_v\d_[\w-]{20,}|lsv[02]_[a-z]{2}_\w{20,}|KGAT_\w{20,}"
    r"|dapi[\da-f]{32,}|local-[\da-f]{32,}|x(?:ox[a-z]|app)-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}\b|ya(?:29|00)\.[\w.-]{20,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|AA(?<=\d{8}:AA)[\w-]{30,}"
)
_WORD_START = lazy_pattern(r"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[\dA-F]{2})")  # also after an escape
_KEY_LINE = lazy_pattern(r"\s*((?=\S*[a-z])(?=\S*[A-Z])(?=\S*\d)[A-Za-z0-9+/]{64,76}={0,2})")
# A word that stands alone. In a path or a symbol, such as a cache folder or a C++ name, a hash is no secret.
_GENERATED_WORD = lazy_pattern(
    r"(?:(?<![\w/\\.+-])|(?<=\\[nrt]))(?!_+Z|_?N\d)"
    r"[A-Za-z0-9_+-][\w+/-]{31,500}={0,2}(?![\w/\\+-]|\.\w)"
)
_MIXED_RUN = lazy_pattern(r"(?<![A-Za-z0-9])(?=[A-Z\d]*[a-z])(?=[a-z\d]*[A-Z])(?=[A-Za-z]*\d)[A-Za-z0-9]{20,}")
_PLACE_HINT = lazy_pattern(r"://|bearer |login|curl |sshpass|mysql|redis-cli|auth|cookie:|private key|-stdin")
_PLACE = lazy_pattern(
    r"(?i)(?:(?<!http)(?<!https)|(?!://[^\s/:]*:\d{1,5}[/?]))"  # on the web, that is a port before a path
    r"://[^\s/:]{0,100}:([^\s'\"]{1,200})(?=@(?!sha256:)[\w\[])"
    r"|\becho (?:-n )?['\"]?([^\s'\"$]\S*?)['\"]? ?\|[^|]{0,200}(?:--password-stdin|--with-token)"
    r"|://([\w-]{20,200})(?=@)"
    r"|[?&](?:sig|signature|x-amz-(?:signature|credential)|x-goog-signature|key)=([^\s&'\"]+)"
    r"|authorization['\"]?[:=] ?['\"]?(?:basic|token) ([\w.~+/=-]{8,})"
    r"|bearer ((?=[a-z]{0,40}[\d_.-])[\w.~+/=-]{8,}|\w{20,})"
    r"|(?:wandb|swanlab) login (?:--\S+ )*([\w-]{20,})"
    r"|login\((?:key=)?['\"]([\w-]{16,})"
    r"|\b(?:login|sshpass)(?: [^\s;&|]+){0,6}? -p ?['\"]?([^\s'\"$]\S*?)['\"]?(?!\S)"
    r"|\bmysql\w*(?: [^\s;&|]+){0,8}? (?-i:-p)([^\s$]\S*)"
    r"|\bredis-cli(?: [^\s;&|]+){0,8}? -a ([^\s$]\S*)"
    r"|\bcurl(?: [^\s;&|]+){0,12}? (?:-u|--user) ['\"]?[^\s:]{0,100}:([^\s'\"$][^\s'\"]*)"
    r"|auth=?\(['\"][^'\"]{0,100}['\"], ?['\"]([^'\"]+)"
    r"|\bcookie: ([\w-]{1,60}=[^'\"]+)"
    r"|(?:hooks\.slack\.com/[a-z]+|discord(?:app)?\.com/api/webhooks|/bot/v2/hook|office\.com/webhookb2)/([\w/@-]+)"
    r"|PRIVATE KEY-----([^-]{16,})"
)
# Masked wherever it stands, a password such as `postgres` or `1234` would garble the log, and so give itself away.
_DISTINCTIVE = lazy_pattern(r"(?=.*[A-Za-z])(?=.*[\d!@#$%^&*])[^(\[]{6,500}|[a-z]{16,500}|\d{10,500}")


class Secrets:
    """Masks text, and remembers the values that it has found, to mask them also where they stand bare."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    @classmethod
    def of_environment(cls) -> "Secrets":
        """Knows those of our own environment, which is often the job's too."""
        secrets = cls()
        for name, value in os.environ.items():
            if NAME_HINT.search(name.lower()) or "@" in value:
                secrets.learn(f"{name}='{value}'")
        return secrets

    def learn(self, text: str) -> None:
        wrapped = WrappedValues()
        for position, line in enumerate(text.split("\n")):
            self._find(line, wrapped, position)

    def mask(self, text: str) -> str:
        wrapped = WrappedValues()
        return "\n".join([self.mask_line(line, wrapped, position) for position, line in enumerate(text.split("\n"))])

    def mask_line(self, line: str, wrapped: WrappedValues, position: int) -> str:
        """Masks one line of the text that `wrapped` follows."""
        spans = self._find(line, wrapped, position)
        for value in self._known:
            if value in line:
                spans += [found.span() for found in re.finditer(re.escape(value), line)]
        return _masked(line, spans) if spans else line

    def _find(self, line: str, wrapped: WrappedValues, position: int) -> list[tuple[int, int]]:
        if wrapped.opening is None and len(line) < _CACHED_CHARS and not _has_hint(_with_zeros(line)):
            return []
        found = (*wrapped.spans(line, position, _spans_in), *_spans_in(line))
        spans = [span for span in found if line[slice(*span)] != MASK]
        for start, end in spans:
            if len(self._known) < MAX_KNOWN and _DISTINCTIVE.fullmatch(line, start, end):
                self._known.add(line[start:end])
        return spans


def leaves_secret_open(line: str) -> bool:
    """Whether the lines after this one may hold a secret that only it shows to be one."""
    return opening_of(line) is not None and _has_hint(_with_zeros(line[-_CACHED_CHARS:]))


def _with_zeros(line: str) -> bytes:
    return line.encode(errors="surrogatepass").translate(_ZEROS)


@lru_cache(maxsize=1024)
def _has_hint(line: bytes) -> bool:
    """Whether a line may hold or announce a secret, whatever its digits. Most lines of a log differ only in those."""
    text = line.decode(errors="surrogatepass")
    lower = text.lower()
    return bool(_FORM.search(text) or _LONG_RUN.search(text) or _PLACE_HINT.search(lower) or NAME_HINT.search(lower))


def _spans_in(line: str) -> Iterator[tuple[int, int]]:
    """Most lines hold no secret, so each search is behind a cheap test."""
    position = 0
    while found := _FORM.search(line, position):
        position = found.start() + 1
        if _WORD_START.match(line, found.start()):
            yield found.span()
            position = found.end()
    if _LONG_RUN.search(line):
        if key_line := _KEY_LINE.fullmatch(line):
            yield key_line.span(1)
        for word in _GENERATED_WORD.finditer(line):
            if any(map(is_random, _MIXED_RUN.findall(word[0]))):
                yield word.span()
    lower = line.lower()
    if _PLACE_HINT.search(lower):
        yield from (found.span(found.lastindex or 0) for found in _PLACE.finditer(line))
    if NAME_HINT.search(lower):
        yield from named_secrets(line)


def _masked(text: str, spans: list[tuple[int, int]]) -> str:
    pieces, position = [], 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*pieces, text[position:]])
