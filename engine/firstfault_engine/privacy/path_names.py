"""Finds the users' names in file paths. Each site lays out its storage differently, so position tells, not a list."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from firstfault_engine.lazy_pattern import lazy_pattern

# These name nobody, and some are words that the advice itself uses.
GENERIC = frozenset({
    "user", "users", "root", "admin", "ubuntu", "runner", "app", "localhost", "none", "null", "data", "train", "test",
    "work", "shared", "models", "datasets", "checkpoints", "cache", "tmp", "project", "node", "host", "master",
    "worker", "model", "dataset", "checkpoint", "ckpt", "log", "logs", "out", "output", "outputs", "run", "runs", "src",
    "code", "repo", "proj", "scripts", "config", "configs", "results", "experiments", "job", "jobs", "public",
    "python", "torch", "pytorch", "cuda", "nccl", "transformers", "deepspeed", "vllm", "lightning", "huggingface",
})  # fmt: skip

_PATH = lazy_pattern(
    r"(?:(?<![\w./~>)}*-])|(?<=file://)|(?<=\\n)|(?<=\s-[IL]))"
    r"(?:/|[A-Za-z]:[/\\]{1,2})((?:[\w.@+=-]{1,100}[/\\]{1,2}){1,40}[\w.@+=-]{0,100})"
)
_SYSTEM = frozenset({
    "usr", "opt", "etc", "lib", "lib64", "bin", "sbin", "proc", "sys", "dev", "run", "var", "root", "pytorch", "__w",
    "Library", "System", "Applications", "Windows", "ProgramData", "default_pg", "v1", "api",
})  # fmt: skip
_HOME = lazy_pattern(r"(?i)(?:export)?homes?\d*|users?\d*|u\d*|people")
# File systems, the folders that group users, and the shards of both: `lustre`, `staff`, `scratch2`, `9`, `j`.
_STORAGE = lazy_pattern(
    r"(?i)(?:mnt|media|net|vol(?:umes?)?|export|global|cluster|[a-z]{0,8}fs[a-z]?|lustre|lus|scratch|storage|store"
    r"|disk|ssd|hdd|nvme|raid|nas|ceph|weka|vast|work(?:space|dir)?|projects?|groups?|labs?|share|data|local|staff"
    r"|students?|grads?|faculty|[a-z])[_-]?\d*|\d+"
)
_INSTALLATION = lazy_pattern(r"\..+|(?:ana|mini|micro)?(?:conda|forge|mamba)\d?|v?envs?|lib(?:64)?|\w+-packages")
_SUFFIX = lazy_pattern(r"\.[a-z]{1,11}\d?$")
_OWNERS = 2  # a group's folder, and then a user's


class PathName(NamedTuple):
    name: str
    is_user: bool  # otherwise it may as well be a group's or a project's


def names_in_paths(text: str) -> Iterator[PathName]:
    for path in dict.fromkeys(_PATH.findall(text)):
        *folders, last = re.split(r"[/\\]+", path.rstrip("."))
        if folders[0] not in _SYSTEM or any(map(_is_home, folders)):
            is_file = _SUFFIX.search(last) and not _is_home(folders[-1])  # /home/jo.li is none
            yield from _owners(folders if is_file else [*folders, last])


def _owners(folders: list[str]) -> Iterator[PathName]:
    """The first folders that are no part of the storage's own layout, and the first after each `home` or `users`."""
    left, is_in_home = 0 if folders[0] in _SYSTEM else _OWNERS, False
    for folder in filter(None, folders):
        if _is_home(folder):
            left, is_in_home = _OWNERS, True
        elif _INSTALLATION.fullmatch(folder):
            return
        elif left and not _STORAGE.fullmatch(folder):
            if folder.lower() not in GENERIC:
                yield PathName(folder, is_in_home)
            left, is_in_home = left - 1, False


def _is_home(folder: str) -> bool:
    return bool(_HOME.fullmatch(folder))
