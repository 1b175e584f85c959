"""Takes the training command out of a shell's command line, without the steps that would do harm if run again."""

import re
import shlex
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.profile.shell import MAX_COMMAND, is_ordinary, simple_commands

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"])*"|\$\([^()]*\)|`[^`\n]*`|\\[^\n]|[^\s;&|<>()'"])+"""
_TOKEN = lazy_pattern(
    r"(?P<space>[ \t\r]+|[\\`]\r?\n|#[^\n]*)"
    rf"|(?P<output>\d*>&[\d-]+|(?:[\d*]?|&)>[>|&]?[ \t]*(?:>\([^()]*\)|{_WORD}))"
    r"|(?P<operator>&&|\|\||\|&?|[;&\n])"
    r"|(?P<bracket>[()]|<<)"
    rf"|(?P<word><?{_WORD}|<)"
)
# What these change lasts only as long as the shell, and the job may not start without it.
_SET_UP = lazy_pattern(
    r"(?i)(?:cd|pushd|popd|chdir|set-location|module|ml|export|setenv|set|unset|ulimit|umask|workon"
    r"|(?:conda|mamba|micromamba) (?:de)?activate|pyenv (?:shell|activate)|spack load)(?: .*)?"
    r"|(?:\.|source) \S*(?:activate|env|rc\b|profile|conda|set_?up|vars|module|init|secret).*"
    r"|eval \"\$\(\S+ (?:shell|init)\b.*|\S*activate(?:\.\w+)?|\$env:\w+ ?=.*"
)
_ASSIGNMENT = lazy_pattern(r"\w+=")
_KEYWORDS = frozenset({"for", "foreach", "while", "until", "if", "case", "{", "function"})
_NEEDLESS_PREFIXES = frozenset({"exec", "nohup", "time"})
_SHELLS = frozenset({"bash", "sh", "zsh", "dash", "fish", "ssh", "cmd", "powershell", "pwsh"})
_SUBMITTERS = frozenset({"pytest", "sbatch"})  # are not run again, but may be the step that ran the job
_TRAINS = lazy_pattern(r"(?:run_|pre)?(?:train|finetun).*|torchrun|torch\.distributed\..*|accelerate|deepspeed")
_SCRIPT = lazy_pattern(r"[\w.-]+\.(?:py|sh)\b")
_UNDER_PROBE = lazy_pattern(r"^firstfault\s+(?:probe|run)\s(?:.{0,200}?\s)??--\s+")


class JobCommand(NamedTuple):
    set_up: str  # `cd runs && `, to be put before whatever runs the job
    program: str  # can stand behind another program, as in `firstfault probe -- …`


class Step(NamedTuple):
    words: list[str]  # as typed, less the redirections that would overwrite the failed run's log
    before: str  # the operators around it
    after: str
    redirections: list[str]  # of its output, as typed

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def command(self) -> list[str]:
        """Its words without their quotes, from the bare name of the program on."""
        return next(iter(simple_commands(self.text)), [])

    @property
    def is_set_up(self) -> bool:
        return bool(_SET_UP.fullmatch(self.text)) or all(map(_ASSIGNMENT.match, self.words))


def job_command(line: str, log: str) -> JobCommand | None:
    """None where the line runs no job, or where the job cannot be told or parted from the rest of it."""
    steps = steps_of(line)
    job = job_among(steps, log)
    if job is None or (job.before.startswith("|") and job.before != "||"):
        return None
    earlier = steps[: steps.index(job)]
    set_up = "".join(step.text + ("; " if step.after == ";" else " && ") for step in earlier if step.is_set_up)
    if script := _inline_script(job):
        is_bare = len(job.words) == 3 and job.words[1] in ("-c", "-lc")  # not behind srun, docker or ssh
        inner = job_command(script, log) if is_bare else None
        return inner and JobCommand(set_up + inner.set_up, inner.program)
    words = job.words
    while len(words) > 1 and words[0] in _NEEDLESS_PREFIXES and not words[1].startswith("-"):
        words = words[1:]
    program = _UNDER_PROBE.sub("", " ".join(words))
    return JobCommand(set_up, f"env {program}" if _ASSIGNMENT.match(program) else program)


def other_steps(line: str) -> list[str]:
    """The steps that are neither a job nor its set-up, such as `rm -rf out`, also those inside `bash -c`."""
    steps = steps_of(line)
    inner = [text for step in steps if (script := _inline_script(step)) for text in other_steps(script)]
    return [*(step.text for step in steps if not step.is_set_up and step.command and is_ordinary(step.command)), *inner]


def steps_of(line: str) -> list[Step]:
    """Empty for a line with loops, subshells or open quotes."""
    steps: list[Step] = []
    words: list[str] = []
    redirections: list[str] = []
    before = ""
    for kind, text in _tokens(line + "\n"):
        if kind == "bracket" or (not words and text in _KEYWORDS):
            return []
        if kind == "word":
            words.append(text)
        elif kind == "output":
            redirections.append(text)
        elif kind == "operator" and words:
            steps.append(Step(words, before, text, redirections))
            words, redirections, before = [], [], text
    return steps


def _tokens(line: str) -> Iterator[tuple[str | None, str]]:
    position = 0
    while position < len(line):
        token = _TOKEN.match(line, position, MAX_COMMAND)
        if token is None:
            yield "bracket", ""
            return
        yield token.lastgroup, token[0]
        position = token.end()


def job_among(steps: list[Step], log: str) -> Step | None:
    """Of several, the one that the log names or that is named for training. A guess could be the clean-up."""
    jobs = [step for step in steps if step.command and not step.is_set_up]
    jobs = [step for step in jobs if step.command[0] in _SUBMITTERS or not is_ordinary(step.command)]
    jobs = [step for step in jobs if any(script in log for script in _SCRIPT.findall(step.text))] or jobs
    jobs = [
        step for step in jobs if any(_TRAINS.fullmatch(PureWindowsPath(word).name) for word in step.command[:2])
    ] or jobs
    return jobs[0] if len(jobs) == 1 and not is_ordinary(jobs[0].command) else None


def _inline_script(step: Step) -> str | None:
    """The commands that the step hands to another shell, if there are several, as in `bash -c "rm …; python …"`."""
    shells = [at for at, word in enumerate(step.words) if PureWindowsPath(word).stem in _SHELLS]
    for word in step.words[shells[0] + 1 :] if shells else []:
        if word[0] in "'\"" and re.search(r"[;&|>\n]", word):
            try:
                return " ".join(shlex.split(word))
            except ValueError:
                return word
    return None
