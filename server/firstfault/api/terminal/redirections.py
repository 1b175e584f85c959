"""Works out which files a command line sends its job's output to."""

import glob
import os
import re
from typing import Literal, NamedTuple

from firstfault.api.terminal.invocations import Invocation, unquoted
from firstfault_engine.readers.profile.job_command import Step

_REDIRECTION = re.compile(r"(?P<streams>[\d*&]?)>(?P<how>[>|&]?)[ \t]*(?P<target>.*)", re.S)
_EXPANDED = re.compile(r"\$\([^()]*\)|`[^`]*`|\$\{[^}]*\}|\$[\w$]+")
_TERMINAL_DEVICES = {"/dev/stdout": "1", "/dev/stderr": "2"}
_NOWHERE = ("/dev/null", "nul", "$null", "-")


class Target(NamedTuple):
    pattern: str  # for `glob`: only the shell knew what a variable or `$(date)` stood for
    is_appended: bool = False
    is_copy: bool = False  # of what `tee` shows in the terminal too


_Sink = Target | Literal["terminal", "pipe", "lost"]


class Redirections(NamedTuple):
    output: _Sink = "terminal"
    errors: _Sink = "terminal"

    @property
    def files(self) -> list[Target]:
        return [sink for sink in dict.fromkeys(self) if isinstance(sink, Target)]

    @property
    def is_one_file(self) -> bool:
        """Whether one file gets all of it, and the terminal none."""
        return isinstance(self.output, Target) and self.output == self.errors and not self.output.is_copy


def redirections_of(invocation: Invocation) -> Redirections:
    if not invocation.pipeline:
        return Redirections()
    job, *piped = invocation.pipeline
    sinks = _sinks(job, invocation)
    if "nohup" in job.words[:3]:
        if sinks["1"] == "terminal":
            sinks["1"] = _target("nohup.out", True, invocation)
        if sinks["2"] == "terminal":
            sinks["2"] = sinks["1"]
    end = _end_of_pipe(piped, invocation) if piped else "lost"
    return Redirections(*(end if sinks[stream] == "pipe" else sinks[stream] for stream in "12"))


def _sinks(step: Step, invocation: Invocation) -> dict[str, _Sink]:
    """Follows the redirections from left to right, as a shell does."""
    sinks: dict[str, _Sink] = {"1": "pipe" if step.after in ("|", "|&") else "terminal", "2": "terminal"}
    for found in filter(None, map(_REDIRECTION.fullmatch, step.redirections)):
        target = _TERMINAL_DEVICES.get(found["target"], found["target"])
        is_copy = target in sinks and (found["how"] == "&" or target != found["target"])
        is_both = found["streams"] in ("&", "*") or (found["how"] == "&" and not (found["streams"] or is_copy))
        for stream in "12" if is_both else found["streams"] or "1":
            if is_copy:
                sinks[stream] = sinks[target]
            elif not target.startswith(">("):  # `> >(tee log)` goes on to the terminal
                sinks[stream] = _target(target, found["how"] == ">", invocation)
    if step.after == "|&":
        sinks["2"] = sinks["1"]
    return sinks


def _end_of_pipe(piped: list[Step], invocation: Invocation) -> _Sink:
    """What comes out of any program but `tee` may be only a part."""
    first = piped[0]
    if first.command[:1] != ["tee"]:
        return "lost"
    is_shown = _sinks(first, invocation)["1"] == "terminal"
    for word in (word for word in first.words[1:] if not word.startswith("-")):
        target = _target(word, not {"-a", "--append"}.isdisjoint(first.words), invocation)
        if isinstance(target, Target):
            return target._replace(is_copy=is_shown)
    return "terminal" if is_shown else "lost"


def _target(word: str, is_appended: bool, invocation: Invocation) -> _Sink:
    # A name that is all variable could be any file.
    if word.lower() in _NOWHERE or not os.path.basename(unquoted(_EXPANDED.sub("", word))):
        return "lost"
    name = os.path.expanduser(unquoted(_EXPANDED.sub("\0", word)))
    return Target(glob.escape(os.path.join(invocation.folder, name)).replace("\0", "*"), is_appended)
