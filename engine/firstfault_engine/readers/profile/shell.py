"""A shell's command line: which programs it runs, and which of them are no job."""

import shlex
from collections.abc import Iterator
from pathlib import PureWindowsPath

from firstfault_engine.lazy_pattern import lazy_pattern

MAX_COMMAND = 10_000  # characters

# These print old logs, or fail in ways that mention torch, without running a job.
_ORDINARY = {
    "ag", "apt", "apt-get", "awk", "bat", "cat", "cd", "chmod", "clear", "cp", "curl", "cut", "del", "diff", "echo",
    "emacs", "export", "find", "gh", "git", "grep", "head", "jq", "kill", "less", "ln", "ls", "man", "mkdir", "more",
    "mv", "mypy", "nano", "nvim", "pip", "pip3", "pkill", "printf", "pyright", "pytest", "Remove-Item", "rg", "rm",
    "rmdir", "rsync", "ruff", "sacct", "sbatch", "scancel", "scp", "sed", "sleep", "sort", "squeue", "tail", "tee",
    "touch", "true", "type", "unittest", "vi", "vim", "wc", "wget", "zcat", "zgrep", "zless",
}  # fmt: skip
_RUNNERS = {"conda", "mamba", "micromamba", "pixi", "poetry", "uv"}  # ordinary but for their `run`
_PREFIXES = {"command", "env", "exec", "nice", "nohup", "sudo", "time"}
_PYTHON = lazy_pattern(r"i?python[\d.]*|py")


def simple_commands(text: str) -> list[list[str]]:
    """The words of each command in a pipeline or list, from the bare name of its program on."""
    return [words for words in map(_unwrap, _split(text[:MAX_COMMAND])) if words]


def is_ordinary(words: list[str]) -> bool:
    program = words[0]
    if program == "firstfault":
        return words[1:2] not in (["probe"], ["run"])
    is_prompt = len(words) == 1 and bool(_PYTHON.fullmatch(program))
    return program in _ORDINARY or program in _RUNNERS or is_prompt


def _split(text: str) -> Iterator[list[str]]:
    """The simple commands of a pipeline or list."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars="();|&")
    lexer.whitespace_split, lexer.escape = True, ""  # a backslash may be Windows' separator
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = text.split()
    words: list[str] = []
    for token in tokens:
        is_redirection = token == "&" and bool(words) and words[-1].endswith(">")  # 2>&1
        if token.strip("();|&") or is_redirection:
            words.append(token)
        else:
            yield words
            words = []
    yield words


def _unwrap(words: list[str]) -> list[str]:
    """From the program that matters, by its bare name: `X=1 time uv run python -m pytest` is `pytest`."""
    while words:
        program = PureWindowsPath(words[0]).name.removesuffix(".exe") or words[0]
        if program in _PREFIXES or "=" in words[0]:
            words = words[1:]
        elif (program in _RUNNERS and words[1:2] == ["run"]) or (_PYTHON.fullmatch(program) and words[1:2] == ["-m"]):
            words = words[2:]
        else:
            return [program, *words[1:]]
    return words
