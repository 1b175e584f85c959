"""Replaces the words in the names of a report's logs. Jobs name them for their host, and nothing marks it there."""

import re

from firstfault_engine.model.report import Report
from firstfault_engine.privacy.path_names import GENERIC
from firstfault_engine.privacy.texts import rewrite_texts, texts_of

_PLAIN = GENERIC | {
    "terminal", "clipboard", "selection", "stdin", "stdout", "stderr", "err", "error", "errors", "debug", "console",
    "nohup", "slurm", "sacct", "rank", "local", "attempt", "default", "step", "epoch", "version", "events", "tfevents",
    "metrics", "trainer", "training", "state", "history", "trace", "wandb", "files", "home", "mnt", "scratch", "folder",
    "address", "email", "firstfault", "sample", "txt", "json", "jsonl", "csv", "html", "gz", "xz", "zst", "zip", "tar",
}  # fmt: skip
_CODE_OR_WEIGHTS = re.compile(r"\.(?:py|ipynb|pth?|ckpt|bin|safetensors|distcp)$")
# A host's number belongs to its name: `gpu-a07`, `cn-204`, `ip-10-0-1-5`.
_WORD = re.compile(r"[^\W\d_][^\W_]*(?:-[^\W_]+)*")
_NUMBERED_HOST = re.compile(r"(?i)(?:node|host|worker|master)\d")


def hide_log_names(report: Report) -> None:
    """Changes the report in place. What the logs' paths have besides plain words becomes `name-1` and so on."""
    stand_ins: dict[str, str] = {}

    def hidden(found: re.Match[str]) -> str:
        parts = re.findall(r"[^\W\d]+", found[0].lower())
        if _PLAIN.issuperset(parts) and not _NUMBERED_HOST.search(found[0]):
            return found[0]
        return stand_ins.setdefault(found[0], f"name-{len(stand_ins) + 1}")

    paths = [source for source in _sources(report) if re.search(r"[./\\]", source)]
    names = [name for path in paths if "." in (name := re.split(r"[/\\]", path)[-1])]
    renamed = {old: new for old in (*paths, *names) if (new := _WORD.sub(hidden, old)) != old}
    if renamed:
        old_names = "|".join(map(re.escape, sorted(renamed, key=len, reverse=True)))
        pattern = re.compile(rf"(?<![\w-])(?:{old_names})(?![\w-])")
        rewrite_texts(report, lambda _, text: pattern.sub(lambda found: renamed[found[0]], text))


def _sources(report: Report) -> list[str]:
    named = [*texts_of(report, "source"), *report.unread]
    return [source for source in dict.fromkeys(named) if not _CODE_OR_WEIGHTS.search(source)]
