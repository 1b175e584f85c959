"""Finds the values that their name shows to be secret: `DB_PASS=…`, `--hf_token …`, `"apiKey": "…"`."""

import re
from collections.abc import Iterator
from typing import Literal

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.privacy.randomness import has_random_part

# Every name that can be a secret's holds one of these.
NAME_HINTS = ("token", "key", "secret", "pass", "pw", "cred", "auth", "cookie", "_pat", "_api", "jwt", "signature")
NAME_HINT = lazy_pattern("|".join(NAME_HINTS))

_Kind = Literal["password", "key", "doubtful"]  # the last is a secret only if its value looks generated

_PASSWORD = lazy_pattern(r".*(?:password|passwd|passphrase|passcode|[^n]pwd)|pwd|(?:db|ssh|smtp|user|admin)?pass")
_KEY = lazy_pattern(r".*(?:secret|credentials?|(?:api|access|auth|secret|private)(?:key|token))|creds")
_DOUBTFUL = lazy_pattern(r".*(?:keys?|tokens?)|auth|authorization|cookies?|pat|api|pw|jwt|signature|secrets|passwords")
# What a credential is for. Any other `key` is more likely a dictionary's.
_GRANTS = frozenset({
    "access", "account", "admin", "anthropic", "api", "app", "auth", "client", "comet", "deploy", "encryption", "hf",
    "kaggle", "licence", "license", "master", "openai", "private", "secret", "service", "signing", "storage",
    "subscription", "wandb", "hub", "huggingface", "github", "gitlab", "gh", "git", "slack", "bearer", "refresh",
    "session", "oauth", "security", "user", "write", "read",
})  # fmt: skip
# Before `token`, `pass` or `key`, these make a term of machine learning.
_TERMS = frozenset({
    "bos", "eos", "eod", "eot", "bot", "boi", "eoi", "sos", "pad", "unk", "sep", "cls", "class", "mask", "special",
    "image", "video", "audio", "start", "end", "stop", "next", "last", "first", "second", "new", "per", "max", "min",
    "num", "unexpected", "invalid", "unknown", "placeholder", "initializer", "instance", "prefix", "suffix", "blank",
    "delimiter", "forward", "backward", "fwd", "bwd", "single", "multi", "one", "two", "low", "high", "band", "pre",
    "post", "custom", "grad", "graph", "fusion", "compiler", "optimization", "eval", "train", "fx", "n",
})  # fmt: skip
# A name that ends so is about a secret, and holds none.
_DESCRIPTIONS = frozenset({
    "dir", "error", "file", "fingerprint", "hash", "id", "ids", "name", "path", "sha", "sock", "type", "uri", "url",
})  # fmt: skip
_MIN_TOKEN_LENGTH = 8
_JUDGED_CHARACTERS = 100

NAME = lazy_pattern(rf"(?<![\w.-])[\w.-]{{0,80}}?(?i:{'|'.join(NAME_HINTS)})[\w.-]{{0,40}}")
_WORD = lazy_pattern(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SEPARATOR = lazy_pattern(
    r"""(?P<assigns>(?:\\?['"`]\]?|\*\*)?(?:: ?str(?: \| None)?)?[ \t]{0,120}(?::=|=>|==?|[:：│┃|]|%3D)[ \t]{0,120}"""
    r"""| \.{2,120} |>(?=[^<]{1,500}</)|\\?['"], ?\\?['"]?value\\?['"]?: ?)"""
    r"""|(?P<lists>\\?['"], ?(?=\\?['"]))"""  # the words of a command, or the arguments of `setdefault`
    r"""|(?P<aligns>\t[ \t]{0,120}|[ ]{2,120})"""
    r"""|(?P<says>(?: [a-z]{2,12}){1,3}: | is | )"""
)
_JOINED = r"""'"'"'|'\\''"""  # a single quote within a shell's single quotes
_QUOTED = lazy_pattern(
    rf"""(?:SecretStr\(|[bruf]|\[)?(?P<quote>(?P<joined>{_JOINED})|\\?['"`])"""
    rf"""(?P<value>(?:(?(joined)(?!)|(?:{_JOINED})(?=\w))|(?!(?P=quote))(?:\\.|.)){{0,4000}})"""
)
_UNQUOTED = lazy_pattern(r"(?:(?i:basic|bearer|token) )?(?P<value>\S{1,4000}(?:(?<=\\) \S{1,200})*)")
_PHRASE = lazy_pattern(r"(?P<value>[^\s=:#(]{1,200}(?: [^\s=:#(]{1,200}){1,30})(?:\s+#.*)?")
_CLOSERS = ",;)]}'\"`"
_NO_VALUE = lazy_pattern(
    r"(?i)none|null|nil|true|false|yes|no|unset|not|str|bool|any|\*+|-+|\.+|[\[({]*|<[^<>]{1,40}>|\[[a-z_]{1,20}\]?"
    r"|\d+\.\d+(?:e[-+]?\d+)?[a-z%/]{0,5}|\$\{.*|\$\(.*|\$env:\w+|\{+[a-z_][\w.]*(?:[}\[(].*)?|%s|(?-i:\$(?:[A-Z_]+|\d))"
    r"|\\|[|>][-+]?|\d{1,3}|torch\..*|tensor\(.*|[\w.]*(?:error|exception|warning):"
)
_SETTING = lazy_pattern(r"(?:self|cls|args|opts?|cfg|conf|config|settings|os)\.[A-Za-z_]")
_EXPRESSION = lazy_pattern(r"(?P<variable>[A-Za-z_][A-Za-z_.]*)(?:\d*[\[(]|(?P<end>[,):}]|\s|$))|\{")
_PATH = lazy_pattern(r"(?:~|\.{0,2}|[A-Z]:)[/\\].*")
# Hydra names a run's folder after its overrides.
_IN_PATH = lazy_pattern(r"""(?<![^\s'"(])[\w.~:-]*[/\\][\w./\\,=+-]*$""")
_IN_SENTENCE = lazy_pattern(r"[A-Za-z] $")
_LINE_START = lazy_pattern(r"^\s*$|(?:[\]:|-]|INFO|DEBUG) +$|\]:$")  # or the end of a logger's prefix
_NUMBER = lazy_pattern(r"-?\d{1,7}")


def named_secrets(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each such value in one line."""
    position = 0
    while name := NAME.search(text, position):
        position = name.end()
        if (separator := _SEPARATOR.match(text, position)) and (span := _secret_after(name, separator)):
            yield span
            position = span[1]


def _secret_after(name: re.Match[str], separator: re.Match[str]) -> tuple[int, int] | None:
    text = name.string
    before = text[max(name.start() - 20, 0) : name.start()]
    kind = "password" if name[0] + separator[0] == "PASS=" else kind_of(name[0], before)  # `PASS: ` is a test's
    if kind is None:
        return None
    is_flag = name[0].startswith("-")
    is_in_sentence = _IN_SENTENCE.search(before) and not _LINE_START.search(before)
    if kind == "key" and separator[0] == ": " and name[0].isalpha() and is_in_sentence:
        kind = "doubtful"  # "Unable to locate credentials: timed out"
    if not separator["assigns"]:
        if is_flag and text[separator.end() :].lstrip("\\'\"").startswith("--"):
            return None
        is_variable = separator["lists"] and name[0].isupper() and before.rstrip("\\'\"").endswith("(")
        if not (is_flag or is_variable or (separator["aligns"] and not before.strip(" \t│|"))):
            kind = "doubtful"
    if quoted := _QUOTED.match(text, separator.end()):
        return quoted.span("value") if _is_secret(quoted["value"], name[0], kind) else None
    start, end = _unquoted_span(text, separator, before)
    if _is_code(text, start, separator[0], before) or not _is_secret(text[start:end], name[0], kind):
        return None
    is_own_line = kind == "password" and not is_flag and _LINE_START.search(before)
    phrase = _PHRASE.fullmatch(text, start) if is_own_line and separator[0].endswith(" ") else None
    return phrase.span("value") if phrase else (start, end)


def _unquoted_span(text: str, separator: re.Match[str], before: str) -> tuple[int, int]:
    """A password may hold any punctuation, so only white space ends it, or the list that it is known to be in."""
    found = _UNQUOTED.match(text, separator.end())
    if found is None:
        return separator.end(), separator.end()
    value = found["value"]
    if _IN_PATH.search(text, max(separator.start() - 300, 0), separator.start()):
        value = re.split(r"[/\\]", value)[0]
    if separator[0] == ">":
        value = value.partition("</")[0]
    elif before.endswith(("?", "&", ";", ",")):
        delimiter = before[-1].replace("?", "&")
        value = re.split(rf"{delimiter}(?=[\w.-]+=)", value)[0]
    return found.start("value"), found.start("value") + len(value.rstrip(_CLOSERS))


def _is_code(text: str, start: int, separator: str, before: str) -> bool:
    """Whether an unquoted value only says where a program gets it: `args.token`, `getpass()`, `(token=hf_token)`."""
    if _SETTING.match(text, start):
        return True
    found = _EXPRESSION.match(text, start)
    is_spaced = separator.endswith("= ")
    if found is None or not (is_spaced or before.endswith(("(", ", ", "    ", '"')) or found["end"] == ","):
        return False
    is_variable = found["end"] is not None
    return not is_variable or (bool(kind_of(found["variable"], "")) and (is_spaced or bool(found["end"].strip())))


def kind_of(name: str, before: str) -> _Kind | None:
    """What the name says of its value. `before` may hold the name's first words, as in `API key: …`."""
    words = [word.lower() for word in _WORD.findall(name)]
    if words[-2:] == ["key", "id"]:
        words.pop()
    if not words or words[-1] in _DESCRIPTIONS:
        return None
    last, is_compound = words[-1], len(words) > 1
    qualifier = words[-2] if is_compound else "".join(re.findall(r"([a-z]+)[ /]$", before.lower()))
    is_term = qualifier in _TERMS and not (name.isupper() and qualifier == "bot")
    if _PASSWORD.fullmatch(last) or (last == "pw" and is_compound):
        if last != "pass":
            return "password"
        is_named = is_compound or name.startswith("-")
        return "password" if is_named and not is_term else "doubtful"
    if qualifier in ("cache", "hash", "public"):
        return None
    if _KEY.fullmatch(last) or (last in ("key", "token") and qualifier in _GRANTS):
        return "key"
    if last == "token" and not is_term and (name.isupper() or not is_compound):
        return "key"
    if name.isupper() and any(word in ("password", "secret") for word in words):  # SECRET_KEY_BASE, PASSWORD_PROD
        return "key"
    is_related = any(kind.fullmatch(word) for word in words for kind in (_PASSWORD, _KEY, _DOUBTFUL))
    return "doubtful" if is_related else None


def _is_secret(value: str, name: str, kind: _Kind) -> bool:
    if _NO_VALUE.fullmatch(value):
        return False
    if kind == "password":
        return not (name.lower() in ("pwd", "oldpwd") and _PATH.fullmatch(value))
    if kind == "doubtful":
        return has_random_part(value[:_JUDGED_CHARACTERS])
    if _NUMBER.fullmatch(value) or (_PATH.fullmatch(value) and not has_random_part(value)):
        return False
    return len(value) >= _MIN_TOKEN_LENGTH or name != "token"  # which may be a word of a text
