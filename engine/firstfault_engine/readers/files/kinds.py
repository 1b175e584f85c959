"""Says what a file of a job is, by its name and its first bytes. The same holds in a folder and in an archive."""

import re
from collections.abc import Callable
from enum import Enum, auto
from posixpath import splitext

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.files.documents import TRAINER_STATE
from firstfault_engine.readers.files.encodings import is_binary, to_text
from firstfault_engine.readers.files.formats import format_of, reads_like_a_log
from firstfault_engine.readers.files.streams import HEAD_BYTES
from firstfault_engine.readers.text.json_records import is_log_record


class Kind(Enum):
    LOG = auto()  # as text, or in one of the formats that hold a log
    ARCHIVE = auto()
    UNKNOWN_ARCHIVE = auto()
    METRICS = auto()
    CONFIG = auto()
    TRAINER_STATE = auto()
    DUMP = auto()  # of the Flight Recorder
    CHECKPOINT = auto()
    OTHER = auto()


TOOL_FOLDERS = frozenset({"__pycache__", "__MACOSX", "node_modules", "site-packages", "conda-meta", "lost+found"})
CHECKPOINT_FOLDER = lazy_pattern(r"(?:checkpoint[-_]|ckpt[-_]|global_step_?|iter_|step[-_])\d+")
SAFETENSORS = lazy_pattern(rb'(?s).{4}\0{4}\{\s*["}]')
LEGACY_TORCH = lazy_pattern(rb"(?s)\x80.{1,10}\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19")  # a pickle of its magic number

_COMPRESSED = lazy_pattern(r"(?i)(?:\.(?:gz|xz|bz2|zstd?))+$")
_WEIGHTS = frozenset({".pt", ".pth", ".ckpt", ".safetensors", ".distcp"})
_WEIGHTS_AS_BIN = lazy_pattern(r"(?:pytorch_|adapter_)model[\w.-]*\.bin$|^optimizer\.bin$")
_NOT_LOGS = frozenset({
    ".py", ".pyi", ".pyc", ".sh", ".bash", ".sbatch", ".slurm", ".pbs", ".ps1", ".bat", ".c", ".cc", ".cpp", ".h",
    ".hpp", ".cu", ".cuh", ".js", ".ts", ".rs", ".go", ".java", ".css", ".xml", ".svg", ".tex", ".rst",
    ".toml", ".cfg", ".ini", ".lock", ".patch", ".diff", ".jinja", ".parquet", ".arrow", ".npy", ".npz",
    ".bin", ".idx", ".model", ".onnx", ".gguf", ".so", ".png", ".jpg", ".jpeg", ".gif", ".wav", ".mp3", ".mp4", ".pdf",
    ".flac", ".webp", ".whl", ".egg", ".jar", ".nemo", ".keras", ".docx", ".xlsx", ".pptx", ".pem", ".key", ".env",
})  # fmt: skip
_NOT_LOG_NAMES = lazy_pattern(
    r"(?i)(?:readme|licen[cs]e|changelog|contributing|agents|notice|makefile|dockerfile|cmakelists|requirements|vocab"
    r"|merges)(?:[._-]|$)"
)
_LOG_NAME = lazy_pattern(
    r"(?i)(?<![a-z])(?:logs?|out|err|errors?|outputs?|stdout|stderr|slurm|rank|crash|exports?|traceback|job|runs?)(?![a-z])"
)
_DATA_NAME = lazy_pattern(r"(?i)(?<![a-z])(?:data|datasets?|corpus|shards?|samples|images|weights)(?![a-z])")
_CONSOLE_NAME = lazy_pattern(r"(?i)(?<![a-z])(?:logs?|console|stdout|stderr|attempt_\d+)(?![a-z])[^/\\]*$")
_TEXT_SUFFIX = lazy_pattern(r"(?i)\.(?:log|out|err|txt)(?:[.-][\w-]+)*$")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
_DATA_SUFFIXES = (*_CONFIG_SUFFIXES, ".jsonl", ".ndjson", ".csv", ".tsv", ".html", ".htm")
_CONFIG_KEYS = (b"zero_optimization", b"train_micro_batch_size_per_gpu", b"train_batch_size", b"distributed_type")
_DUMP_NAME = lazy_pattern(r"(?i)(?:trace|dump|fr|flight)[\w.-]{0,40}\d(?:\.json|\.pkl|\.pickle)?$")
_DUMP_KEYS = (b"pg_config", b"collective_seq_id", b"profiling_name", b"pg_status", b"nccl_comm_state")
_ARCHIVE = lazy_pattern(rb"(?s)PK(?:\x03\x04|\x05\x06)|.{257}ustar(?:\x0000|  \0)")
_UNKNOWN_ARCHIVE = lazy_pattern(rb"7z\xbc\xaf|Rar!\x1a|\x04\x22M\x18|\x1f\x9d|LZIP|\x89LZO|Salted__|age-encryption")
_ARCHIVE_SUFFIXES = frozenset({
    ".zip", ".tar", ".tgz", ".txz", ".tbz2", ".tzst", ".7z", ".rar", ".lz4", ".lzma", ".br", ".z", ".gpg", ".enc"
})  # fmt: skip


def kind_of(path: str, is_named: bool, read_head: Callable[[], bytes]) -> Kind:
    """What a file is. One that the user named is taken for a log unless it is clearly something else.

    `read_head` gives its first bytes, decompressed, and is not called where the name says enough.
    """
    path = plain_name(path)
    *folders, name = re.split(r"[/\\]", path)
    suffix = splitext(name)[1].lower()
    if suffix in _WEIGHTS or suffix in _NOT_LOGS or (_NOT_LOG_NAMES.match(name) and not is_named_as_log(name)):
        if is_named:
            return Kind.LOG
        return Kind.CHECKPOINT if is_checkpoint_name(name) else Kind.OTHER
    if name == TRAINER_STATE:
        return Kind.LOG if is_named else Kind.TRAINER_STATE
    if not is_named and "wandb" in folders[-3:] and ("debug" in name or not has_text_suffix(name)):
        return Kind.METRICS if _is_metric_file(path, read_head()) else Kind.OTHER
    head = read_head()
    if _ARCHIVE.match(head):
        # torch.save writes a zip file, under any name.
        return Kind.ARCHIVE if b"/data.pkl" not in head[:300] else Kind.LOG if is_named else Kind.CHECKPOINT
    if _UNKNOWN_ARCHIVE.match(head) or (suffix in _ARCHIVE_SUFFIXES and is_binary(head)):
        return Kind.UNKNOWN_ARCHIVE
    if _is_dump(name, head):
        return Kind.DUMP
    if suffix in (".log", ".out", ".err") or name.endswith("error.json") or _has_a_logs_format(name, head):
        return Kind.LOG
    if _is_metric_file(path, head):
        return Kind.METRICS
    if is_named:
        return Kind.LOG
    if suffix in _CONFIG_SUFFIXES and len(head) < HEAD_BYTES and any(key in head for key in _CONFIG_KEYS):
        return Kind.CONFIG
    if suffix in _DATA_SUFFIXES:
        return Kind.LOG if any(map(is_log_record, to_text(head).split("\n")[:5])) else Kind.OTHER
    return Kind.OTHER if name.startswith("events.out.tfevents") or (head[:2] == b"#!" and not suffix) else Kind.LOG


def plain_name(path: str) -> str:
    """The path without the suffix of its compression."""
    return _COMPRESSED.sub("", path)


def is_named_as_log(path: str) -> bool:
    """Whether a word of the file's name says that it holds what a job printed."""
    return bool(_LOG_NAME.search(re.split(r"[/\\]", path)[-1]))


def is_named_as_console(path: str) -> bool:
    """Like `is_named_as_log`, but without the words that a manual's page or a checkpoint's part may have."""
    return bool(_CONSOLE_NAME.search(path))


def is_named_as_data(path: str) -> bool:
    """Whether the file's name says that it is a data set, or weights."""
    name = re.split(r"[/\\]", path)[-1]
    return bool(_DATA_NAME.search(name) or name.lower().startswith("model")) and not _LOG_NAME.search(name)


def is_log_in_checkpoint(folder: str, name: str) -> bool:
    """Whether to read an entry of a folder that is named like a checkpoint. `step_2` may as well be a pipeline's."""
    is_text = has_text_suffix(name) and not _NOT_LOG_NAMES.match(name)
    return is_named_as_console(name) or (is_text and (is_named_as_log(name) or folder.startswith(("step", "iter"))))


def is_checkpoint_name(name: str) -> bool:
    return splitext(name)[1].lower() in _WEIGHTS or bool(_WEIGHTS_AS_BIN.search(name))


def is_named_checkpoint(name: str, head: bytes) -> bool:
    """Whether a file that the user named is a checkpoint, or the index of one, by its name or its first bytes."""
    if is_checkpoint_name(name) or name.endswith((".safetensors.index.json", ".bin.index.json")):
        return True
    is_torch_zip = head.startswith(b"PK\x03\x04") and b"/data.pkl" in head[:300]
    return is_torch_zip or bool(SAFETENSORS.match(head) or LEGACY_TORCH.match(head))


def is_weights(name: str) -> bool:
    return name.endswith((*_WEIGHTS, ".bin"))


def has_text_suffix(path: str) -> bool:
    """Whether the name ends as that of a log does, also after rotation."""
    return bool(_TEXT_SUFFIX.search(path))


def may_be_log(path: str) -> bool:
    """Whether a file that cannot be read may be a log or hold one, by its name."""
    is_log = path.lower().endswith(_DATA_SUFFIXES) or kind_of(path, False, bytes) not in (Kind.OTHER, Kind.CHECKPOINT)
    return is_log and not is_named_as_data(path)


def is_evidently_log(path: str, head: bytes) -> bool:
    """The test for text in an archive that was only found, where data sets are as common as logs."""
    if any(map(is_named_as_log, path.split("/"))) or _has_a_logs_format(plain_name(path), head):
        return True
    return not _DATA_NAME.search(path) and reads_like_a_log(to_text(head))


def is_skipped_member(path: str) -> bool:
    """Whether an archive's member lies where the walk of a folder does not go."""
    *folders, name = (part for part in ["", *path.split("/")] if part not in (".", ".."))
    if any(part.startswith(".") or part in TOOL_FOLDERS for part in (*folders, name)):
        return True
    checkpoints = filter(CHECKPOINT_FOLDER.fullmatch, folders)
    return name != TRAINER_STATE and not all(is_log_in_checkpoint(folder, name) for folder in checkpoints)


def can_grow(path: str) -> bool:
    """Whether a log of this name is plain text, to which a running job may add."""
    whole = (*_ARCHIVE_SUFFIXES, ".csv", ".tsv", ".html", ".htm", ".ipynb", TRAINER_STATE, "error.json")
    return plain_name(path) == path and not path.lower().endswith(whole)


def _has_a_logs_format(name: str, head: bytes) -> bool:
    holder = format_of(name, head)
    return holder is not None and (holder.is_log or (holder.is_dated and is_named_as_log(name)))


def _is_metric_file(path: str, head: bytes) -> bool:
    from firstfault_engine.readers.metrics.files.reading import format_of

    return format_of(path, head) is not None


def _is_dump(name: str, head: bytes) -> bool:
    if head.startswith(b"\x80"):
        return bool(_DUMP_NAME.search(name)) or any(key in head for key in _DUMP_KEYS)
    return head.startswith(b"{") and any(b'"%s"' % key in head for key in _DUMP_KEYS)
