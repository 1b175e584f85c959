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
    r"(?:(?:(?<![\w./~>)}*:-])|(?<=\\n)|(?<=\s-[IL])|(?<=:)(?!//))(?:/|\\\\|[A-Za-z]:[/\\]{1,2})"
    r"|\b(?:file|s3a?|gs|hdfs|oss|az)://(?:[\w.-]+:\d+)?/?)"
    r"((?:[\w.@+=-]{1,100}[/\\]{1,2}){1,40}[\w.@+=-]{0,100})"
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
_AREA = lazy_pattern(r"(?i)scratch\d*|work(?:space)?|media|shm|groups|projects?")  # is divided among its users
_CONDA = lazy_pattern(r"(?:ana|mini|micro)(?:conda|forge|mamba)\d?")
_INSTALLATION = lazy_pattern(r"\..+|conda|v?envs?|lib(?:64)?|\w+-packages")
_FILE = lazy_pattern(
    r".*\.(?:pyc?|ipynb|sh|log|out|err|txt|jsonl?|ya?ml|csv|pth?|bin|ckpt|safetensors|so[.\d]*|cpp|cu|h)"
)
_OWNERS_IN_HOME = 2  # a group's folder, and then a user's
_OWNERS = 4  # elsewhere a site's and a project's may come first


class PathName(NamedTuple):
    name: str
    is_user: bool  # otherwise it may as well be a group's or a project's


def names_in_paths(text: str) -> Iterator[PathName]:
    for path in dict.fromkeys(_PATH.findall(text)):
        *folders, last = re.split(r"[/\\]+", path.rstrip("."))
        yield from _owners(list(filter(None, folders if _FILE.fullmatch(last) else [*folders, last])))


def _owners(folders: list[str]) -> Iterator[PathName]:
    """The first folders that are no part of the storage's own layout, and the first after each `home` or `scratch`."""
    left, is_in_home = 0 if folders[0] in _SYSTEM else _OWNERS, False
    for folder, following in zip(folders, [*folders[1:], ""], strict=True):
        if _HOME.fullmatch(folder):
            left, is_in_home = _OWNERS_IN_HOME, True
        elif _AREA.fullmatch(folder):
            left = max(left, _OWNERS_IN_HOME)
        elif _INSTALLATION.fullmatch(folder) or _CONDA.fullmatch(folder):
            return
        elif (left or _CONDA.fullmatch(following)) and not _STORAGE.fullmatch(folder):
            if folder.lower() not in GENERIC and folder not in _SYSTEM:
                yield PathName(folder, is_in_home)
            left, is_in_home = max(left - 1, 0), False
