"""Replaces user names, hosts and addresses throughout a report, each by the same stand-in everywhere."""

import getpass
import ipaddress
import platform
import re
from collections.abc import Iterable
from contextlib import suppress

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.report import Report
from firstfault_engine.privacy.log_names import hide_log_names
from firstfault_engine.privacy.path_names import GENERIC, names_in_paths
from firstfault_engine.privacy.texts import rewrite_texts, texts_of

_NAME = r"([^\W_][\w-]{0,62}(?:\.[^\W_][\w-]{0,62}){0,6})"
_USER_PLACES = (
    r"(?i)(?:\\|[a-z]:/|/c/)Users[\\/]{1,2}([^\\/\"':\n]{1,40})[\\/]",  # on Windows it may hold spaces
    rf"(?:(?<=\.\./)(?:home|[Uu]sers)/|(?<![\w~])~(?=[^\W\d][\w.-]*/)){_NAME}",
    rf"(?:torchinductor_|pytest-of-|logged in as: |wandb\.ai/){_NAME}",
    rf"\b(?:(?:SLURM_JOB_|SUDO_)?USER|USERNAME|LOGNAME|UserId|username)={_NAME}",
    rf"(?<![\w.-]){_NAME}@[\w.-]{{1,64}}[: ][~/\w]",
)
_HOST_PLACES = (
    rf"(?i:\bhost(?:_?name)?|master_addr|nodelist|rdzv[_-]endpoint)['\"]?(?: {{0,10}}[:=] ?|(?<=_addr) )['\"]?{_NAME}",
    rf"(?:\b(?:[Hh]ost|[Nn]ode|on|ON|peer|from) |@|\[pod/|tcp://|srun: error: )(?=[\w.-]{{0,60}}[a-z][.-]?\d){_NAME}",
    rf"(?<![\w.-]){_NAME}:\d+:\d+ \[\d+\] ",
    rf"(?m)^{_NAME}: (?:\[rank\d|\[default\d|\[20\d\d-)",
    rf"(?:connect to|validate) \({_NAME}, \d+\)",
    rf"(?:addr|remote)=\[{_NAME}\]",
    rf"\bON {_NAME} CANCELLED",
    rf"srun: error: {_NAME}: task",
    rf"@{_NAME}:[~/]",
    rf"(?m)^[A-Z][a-z]{{2}} [ \d]\d \d\d:\d\d:\d\d {_NAME} kernel",
    r"(?<![\w.-])((?:[\w-]{1,63}\.){1,6}(?i:internal|local|lan|edu|gov))(?![\w.(/-])",
)
_ADDRESS = lazy_pattern(
    r"(?i)(?P<email>(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,5}\.[a-z]{2,10}\b)"
    r"|(?P<mac>(?<![\w:])(?:(?:[0-9a-f]{2}:){5}|(?:[0-9a-f]{2}-){5})[0-9a-f]{2}(?![\w:]))"
    r"|(?P<ip>(?<![\w.])(?<!==)(?<!version )(?<![a-z]-)\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)"
    r"|(?<![\w:])[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7}(?![\w:.]))"
)
# The fields that hold the log's own words, or the job's code.
_QUOTING = ("text", "traceback", "source", "title", "error", "message", "code", "patch", "diff")
_VERSION = lazy_pattern(r"[\d.]+")
_NOT_A_HOST = lazy_pattern(
    r"(?i)[\d.]+|(?:cuda|gpu|rank|fp|bf|float|bfloat|int|sm|[vahtlb]|python|x|mlx|utf)[_-]?[\d._]+s?"
)


def anonymize(report: Report) -> Report:
    anonymous = report.model_copy(deep=True)
    names = _StandIns("\n".join(texts_of(report)), report.cause.host if report.cause else None)
    rewrite_texts(anonymous, names.replace)
    hide_log_names(anonymous)
    anonymous.environment |= {name: value for name, value in report.environment.items() if _VERSION.fullmatch(value)}
    return anonymous


class _StandIns:
    def __init__(self, text: str, host: str | None) -> None:
        self._stand_ins: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        in_paths = list(names_in_paths(text))
        users = [name for place in _USER_PLACES for name in re.findall(place, text)]
        users += [found.name for found in in_paths if found.is_user]
        with suppress(OSError, KeyError):
            users.append(getpass.getuser())
        hosts = [name for place in _HOST_PLACES for name in re.findall(place, text) if not _NOT_A_HOST.fullmatch(name)]
        for name in filter(None, [host, *hosts, platform.node()]):
            short = name.partition(".")[0]
            if short.lower() not in GENERIC and not short.isdigit():
                self._stand_ins[name] = self._stand_in(short, "host")
        for name in users:
            if name.lower() not in GENERIC and len(name) > 1 and not name.isdigit():
                self._stand_in(name, "user")
        for name in [name for name, stand_in in self._stand_ins.items() if stand_in.startswith("host")]:
            for in_domain in re.findall(rf"\b{re.escape(name)}(?:\.[A-Za-z][\w-]*){{2,}}", text):
                self._stand_ins[in_domain] = self._stand_ins[name]
        names = rf"(?<![A-Za-z0-9])(?:{_any_of(self._stand_ins)})(?![A-Za-z0-9])"
        # These may be plain words, such as a project's name. So the advice loses them only where they name a folder.
        folders = _any_of({each.name: self._stand_in(each.name, "folder") for each in in_paths if not each.is_user})
        self._in_advice = re.compile(rf"(?<=[/\\])(?:{folders})(?![\w-]|\.\w)|{names}")
        self._in_quotes = re.compile(rf"(?<![A-Za-z0-9])(?:{folders})(?![A-Za-z0-9])|{names}")

    def replace(self, field: str, text: str) -> str:
        names = self._in_quotes if field in _QUOTING else self._in_advice
        return names.sub(lambda found: self._stand_ins[found[0]], _ADDRESS.sub(self._address, text))

    def _address(self, found: re.Match[str]) -> str:
        if found["ip"]:
            try:
                address = ipaddress.ip_address(found[0])
            except ValueError:
                return found[0]
            if address.is_loopback or address.is_unspecified:
                return found[0]  # that a job listens only to itself is often the very fault
        return self._stand_in(found[0], "email" if found["email"] else "address")

    def _stand_in(self, name: str, kind: str) -> str:
        if name not in self._stand_ins:
            self._counts[kind] = self._counts.get(kind, 0) + 1
            self._stand_ins[name] = f"{kind}-{self._counts[kind]}"
        return self._stand_ins[name]


def _any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of them."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
