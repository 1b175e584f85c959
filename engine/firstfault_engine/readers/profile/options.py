"""Reads the named values that a job states in its command line, its argument dumps and its config files.

Only those places count. Error messages and warnings are full of `name=value` too, but as advice.
"""

import re
import shlex
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.framework import Frameworks

MAX_STATEMENT = 50_000  # characters of one command or dump that are read
MAX_RERUNNABLE_COMMAND = 160  # a longer one would push the rest of the report off the screen
MIN_PAIRS_IN_DUMP = 5


class Origin(IntEnum):
    """Where an option was stated, the most telling first."""

    COMMAND = 0
    DUMP = 1
    CONFIG = 2  # quoted keys, one to a line: a DeepSpeed config, but also the config of a pretrained model


class Option(NamedTuple):
    spelling: str  # as the user would type it: "--micro-batch-size", "learning_rate"
    value: str  # empty for a bare flag
    origin: Origin


Options = dict[str, Option]  # by name: lower case, with underscores

_FLAG = lazy_pattern(r"(?<!\S)(--[A-Za-z][\w.-]*)(?:=(\S*)| +(?!--)(\S+))?")
_VARIABLE = lazy_pattern(r"(?<!\S)([A-Za-z][\w.]*)=(\S+)")
_ALONE = lazy_pattern(
    r"""(?:.{0,160}(?:\] | - |Overriding: |export |:INFO:|:__main__:))?[ \t|│-]{0,40}"""
    r"""(?P<quote>["']?)(?P<name>[A-Za-z][\w.]{0,60}(?: [A-Za-z]{1,15}){0,5})["']?"""
    r"""(?P<separator> \.{2,80} | {0,40}[=:] {0,40}| {2,40})(?P<value>[^\s,]{1,300}),?[ |│]{0,80}"""
)
_PAIR = lazy_pattern(r"""(?<=[\s({,])["']?([A-Za-z]\w{0,60})(?:=|["']: ?)([^\s,(){}]{1,300})""")
# `optimizer=SGD lr=0.05 momentum=0.9 half=True`. A line of metrics looks the same, but its `lr` is that of the moment.
_PAIRS_ONLY = lazy_pattern(r"(?:\[.{0,160}\] )?(?P<pairs>(?:\w{1,60}[=:][^\s=:]{1,100}(?: |$)){4,40})")
_METRIC = lazy_pattern(r"(?i)loss|\b(?:global_)?(?:step|iter|iteration|epoch)[=:]")
_DUMP = lazy_pattern(r"Namespace\(|Arguments\(|Config\(|with config: |\b(?:[Aa]rg(?:ument)?s|[Cc]onfig)\W{1,4}\{")
_ONE_LINE_CONFIG = lazy_pattern(r'\s*\{(?=").*"(?:train_(?:micro_)?batch_size\w{0,8}|zero_optimization)":')
# Sections of a DeepSpeed config, and the key inside each that says what it does.
_SECTION = lazy_pattern(
    r"""["'](fp16|bf16|offload_optimizer|offload_param|zero_optimization)["']: ?\{"""
    r"""(?=(?:[^{}]|\{[^{}]{0,300}\}){0,600}?["'](?:enabled|device|stage)["']: ?["']?(\w+))"""
)


def option_name(spelling: str) -> str:
    """`--training.seq-len` is `seq_len`."""
    return re.sub(r"[- ]", "_", spelling.lstrip("-").rpartition(".")[2]).lower()


def read_options(text: str, frameworks: Frameworks) -> Options:
    """Of two statements of one option the more telling wins, then the later: a file may hold several runs."""
    options: Options = {}
    for option in _stated_options(text, frameworks):
        name = option_name(option.spelling)
        if name not in options or option.origin <= options[name].origin:
            options[name] = option
    return options


def rerunnable_command(text: str, frameworks: Frameworks) -> str | None:
    """The last command that the log shows being typed, quoted so that it stays one plain command."""
    commands = filter(None, map(_commands(frameworks)[0].fullmatch, _joined_lines(text)))
    # With no prompt, only a variable in front tells a command from a sentence or a usage line.
    typed = [command["words"] for command in commands if command["prompt"] or re.match(r"[A-Z_]+=", command["words"])]
    servers = [program for each in frameworks if each.kind == "server" for program in each.programs]
    scripts = [words for words in typed if any(part in words for part in (".py", *servers))]
    if not scripts or len(scripts[-1]) > MAX_RERUNNABLE_COMMAND or re.search(r"[|&;<>$`*~]| -c ", scripts[-1]):
        return None
    try:
        return shlex.join(shlex.split(scripts[-1]))
    except ValueError:
        return None


def starts_statement(start: str, frameworks: Frameworks) -> bool:
    """Whether a line that starts so is a command or a dump."""
    typed, quoted = _commands(frameworks)
    return bool(typed.match(start) or quoted.search(start) or _DUMP.search(start) or _ONE_LINE_CONFIG.match(start))


@lru_cache(maxsize=4)
def _commands(frameworks: Frameworks) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The patterns of a command as it was typed, and of a line in which a launcher quotes one."""
    programs = "".join(f"|{re.escape(program)}" for each in frameworks for program in each.programs)
    marks = "|".join(re.escape(mark) for each in frameworks for mark in each.command_marks)
    words = rf"(?:\w{{1,60}}=\S* )*(?:\S{{0,200}}/)?(?:python[\d.]{{0,5}}{programs}) .*"
    return re.compile(rf"(?P<prompt>[^$#\n]{{0,120}}\$ |\+{{1,3}} |!)?(?P<words>{words})"), re.compile(marks or "(?!)")


def _stated_options(text: str, frameworks: Frameworks) -> Iterator[Option]:
    typed, quoted = _commands(frameworks)
    for line in _joined_lines(text):
        if typed.match(line) or quoted.search(line):
            yield from _command_options(line)
        elif alone := _ALONE.fullmatch(line):
            yield _option_alone(alone)
        elif (banner := _PAIRS_ONLY.fullmatch(line)) and not _METRIC.search(line):
            pairs = re.findall(r"(\w+)[=:]([^\s,]+)", banner["pairs"])
            yield from (Option(name, value, Origin.DUMP) for name, value in pairs)
        elif _DUMP.search(line) and len(pairs := _PAIR.findall(line)) >= MIN_PAIRS_IN_DUMP:
            yield from (Option(name, value.strip("\"'"), Origin.DUMP) for name, value in pairs)
        elif _ONE_LINE_CONFIG.match(line):
            yield from (Option(name, value.strip('"'), Origin.CONFIG) for name, value in _PAIR.findall(line))
    for section, value in _SECTION.findall(text):
        yield Option(section, value, Origin.CONFIG)


def _joined_lines(text: str) -> Iterator[str]:
    return (line[:MAX_STATEMENT] for line in text.replace(" \\\n", " ").split("\n"))


def _command_options(line: str) -> Iterator[Option]:
    words = re.sub(r"""', '|'\]|["']""", " ", line)  # DeepSpeed prints a command as a Python list
    for flag, attached, following in _FLAG.findall(words):
        yield Option(flag, attached or ("" if following.endswith(".py") else following), Origin.COMMAND)
    for name, value in _VARIABLE.findall(words):  # the environment's, or Hydra overrides
        yield Option(name, value, Origin.COMMAND)


def _option_alone(alone: re.Match[str]) -> Option:
    name, value = alone["name"], alone["value"].strip("\"'")
    is_megatron_argument = ".." in alone["separator"] and "config.py" not in alone.string
    if is_megatron_argument:
        return Option("--" + name.replace("_", "-"), value, Origin.DUMP)
    return Option(name, value, Origin.CONFIG if alone["quote"] == '"' else Origin.DUMP)
