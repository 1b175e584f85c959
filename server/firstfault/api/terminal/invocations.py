"""Reads from a command line which job it runs, with what arguments, and under which of our watchers."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path, PureWindowsPath

from firstfault_engine.readers.profile.job_command import Step, job_among, job_command, steps_of
from firstfault_engine.readers.profile.shell import is_ordinary, simple_commands

# These start a program and change nothing of what it computes.
_STARTERS = re.compile(r"i?python[\d.]*|py|bash|sh|env|exec|nice|nohup|time|stdbuf|uv|poetry|pixi|run|-u|-m|-[oe][L0]")
_SCRIPT = re.compile(r"[^-=][^=]*\.(?:py|sh)")
_OPTION = re.compile(r"--?[A-Za-z]|[+~]*[A-Za-z_][\w./-]*=")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)"|\\( )""")
_TAKES_A_VALUE = ("--report", "--ignore", "--save", "--from-step")  # of `run` and `probe`
_ASKS_ONLY = frozenset({"-h", "--help", "--version"})
_CHANGES_FOLDER = ("cd", "pushd", "chdir", "set-location")
_SHELLS = frozenset({"bash", "sh", "zsh", "fish", "pwsh", "powershell", "cmd", "python", "python3", "ipython"})
_ALWAYS_SESSIONS = frozenset({"tmux", "screen", "zellij", "jupyter", "jupyter-lab", "jupyter-notebook", "fg"})
_MAY_BE_SESSIONS = frozenset({"ssh", "mosh", "salloc", "su", "wsl", "docker", "podman", "apptainer", "singularity"})


@dataclass(frozen=True)
class Invocation:
    folder: Path
    name: str  # the script or program with its subcommand, which is what reruns have in common: `main.py fit`
    arguments: dict[str, str] = field(default_factory=dict)  # all else, by option: {"--lr": "--lr 0.1"}
    watcher: str | None = None  # "run" or "probe"
    watcher_options: dict[str, str] = field(default_factory=dict)
    pipeline: Sequence[Step] = ()  # the job's step, and those that its output is piped through
    has_own_status: bool = False  # a status of 0 is the job's, and not that of a `tee` or an `echo` after it

    @property
    def job(self) -> tuple[Path, str]:
        return self.folder, self.name

    @property
    def is_in_background(self) -> bool:
        return bool(self.pipeline) and self.pipeline[-1].after == "&"

    @property
    def asks_only(self) -> bool:
        """Whether it prints its usage or version, in place of running."""
        return not _ASKS_ONLY.isdisjoint(self.arguments)

    def runs_check(self, check: str, is_deep: bool) -> bool:
        """Whether `firstfault run` makes this training check."""
        silencing = f"{self.watcher_options.get('--ignore', '')} {self.arguments.get('FIRSTFAULT_IGNORE', '')}"
        is_on = "$" not in silencing and {check, "all"}.isdisjoint(re.split(r"[\s,=]", silencing))
        return self.watcher == "run" and is_on and (not is_deep or "--deep" in self.watcher_options)


@lru_cache(maxsize=256)
def invocation_of(line: str, cwd: Path) -> Invocation:
    """A line whose job cannot be told from its other steps is a job of its own."""
    steps = steps_of(line)
    job = job_among(steps, "")
    if job is None:
        return Invocation(cwd, " ".join(line.split()), has_own_status=not re.search(r"[;|\n]|(?<![&>])&(?![&>])", line))
    at = steps.index(job)
    words, watcher, options = _without_watcher([unquoted(word) for word in job.words])
    name, rest = _name_and_rest(words)
    # The failure may have been in another program of the same line.
    others = {step.text: step.text for step in steps if step is not job and _is_a_program(step, steps[at:])}
    piped = takewhile(lambda step: step.before in ("|", "|&"), steps[at + 1 :])
    return Invocation(
        _folder_after(steps[:at], cwd),
        name,
        _by_option(rest) | others,
        watcher,
        _by_option(options),
        [job, *piped],
        job.before != "||" and all(step.before == "&&" for step in steps[at + 1 :]) and steps[-1].after != "&",
    )


@lru_cache(maxsize=256)
def is_session(line: str) -> bool:
    """Whether it opens a prompt, as `ssh gpu` and `srun --pty bash` do. What ran there is not known."""
    commands = simple_commands(line)
    if not commands or any(words[0] in _ALWAYS_SESSIONS for words in commands):
        return bool(commands)
    if re.search(r"\.(?:py|sh)\b|\s-m\s", line):  # it names its job
        return False
    last = next((word for word in reversed(commands[-1]) if not word.startswith("-")), "")
    return _program(last) in _SHELLS or any(words[0] in _MAY_BE_SESSIONS for words in commands)


def under_run(line: str, is_deep: bool) -> str | None:
    """Returns the line's job under `firstfault run`, without what could overwrite its failed run."""
    job = job_command(line, "")
    if job is None:
        return None
    if _without_watcher(job.program.split())[1]:  # behind a launcher, where it belongs
        return job.set_up + job.program
    return f"{job.set_up}firstfault run {'--deep ' * is_deep}-- {job.program}"


def unquoted(word: str) -> str:
    return _QUOTED.sub(lambda found: found[1] or found[2] or found[3] or "", word)


def _is_a_program(step: Step, from_job: Sequence[Step]) -> bool:
    is_filter = step in from_job and step.before in ("|", "|&")
    return bool(step.command) and not (step.is_set_up or is_filter or is_ordinary(step.command))


def _folder_after(steps: Sequence[Step], folder: Path) -> Path:
    for step in steps:
        if step.words[0].lower() in _CHANGES_FOLDER:
            folder /= os.path.expanduser(unquoted(step.words[-1]) if step.words[1:] else "~")
    return Path(os.path.normpath(folder))


def _without_watcher(words: list[str]) -> tuple[list[str], str | None, list[str]]:
    """Returns the job's own words, `run` or `probe`, and the options of that."""
    for at, word in enumerate(words[:-1]):
        if PureWindowsPath(word).stem == "firstfault" and words[at + 1] in ("run", "probe"):
            end = at + 2
            while end < len(words) and words[end].startswith("-") and words[end] != "--":
                end += 2 if words[end] in _TAKES_A_VALUE else 1
            return words[:at] + words[end + (words[end : end + 1] == ["--"]) :], words[at + 1], words[at + 2 : end]
    return words, None, []


def _name_and_rest(words: list[str]) -> tuple[str, list[str]]:
    own = [at for at, word in enumerate(words) if not _STARTERS.fullmatch(_program(word))]
    scripts = (at for at in own if _SCRIPT.fullmatch(words[at]))
    modules = (at for at in own if at and words[at - 1] == "-m")
    programs = (at for at in own if "=" not in words[at])
    start = next((at for found in (scripts, modules, programs) for at in found), 0)
    positional = list(takewhile(lambda word: not _OPTION.match(word), words[start + 1 :]))
    name = [os.path.normpath(word) for word in words[start : start + 1]] + positional
    return " ".join(name), [words[at] for at in own if at < start] + words[start + len(name) :]


def _program(word: str) -> str:
    return word if "=" in word else PureWindowsPath(word).name.removesuffix(".exe")


def _by_option(words: Sequence[str]) -> dict[str, str]:
    """Their order, and whether `=` or a space comes before a value, make no difference."""
    options: dict[str, str] = {}
    for name, text in _options(words):
        options[name] = f"{options[name]} {text}" if name in options else text
    return options


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    name = ""
    for word in words:
        if _OPTION.match(word) or not name.startswith("-"):
            name = word.partition("=")[0]
            yield name, word.replace("=", " ", word.startswith("-"))
        else:
            yield name, word
