"""Groups weight files into checkpoints, and those into series that follow one another."""

import os
from contextlib import suppress
from pathlib import Path

from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.checkpoint import Contents
from firstfault_engine.readers.checkpoints.names import epoch_in, step_in
from firstfault_engine.readers.files.folders import name_of, natural_order
from firstfault_engine.readers.files.kinds import is_checkpoint_name

SHARD = lazy_pattern(r"-(\d{1,5})-of-(\d{1,5})(?=\.\w+$)")

# A number after any other word may be a rank's, a fold's or a model's size.
_COUNTED = lazy_pattern(
    r"(?i)(?:(?:.*[-_])?(?:checkpoint|ckpt|model|optim\w*?|state|snapshot|weights|net)[-_]?)?(\d{1,12})(?:\.[a-z.]+)?"
)
_NO_TENSORS = ("rng_state", "random_states", "scheduler.", "scaler.", "training_args.", "sampler")
_MODEL_FOLDER_FILES = ("config.json", "adapter_config.json", ".metadata")

Number = tuple[int, int]


def series_of(paths: list[Path], named: set[Path]) -> list[list[Contents]]:
    """Returns the checkpoints, not yet read: in each series the newest first. One that was named stands alone."""
    grouped: dict[tuple[Path, Number | None, Path | None], Contents] = {}
    for path in paths:
        whole = _whole_of(path, path in named)
        number = None if whole in named else _number_in(whole.name)
        # The model's file and the optimizer's, or each rank's, have one number.
        key = (whole.parent, number, None if number else whole)
        contents = grouped.setdefault(key, Contents(whole, name_of(whole), [], step_in(whole.name)))
        contents.files += _files_of(path)
    series: dict[tuple[Path, Path | None], list[Contents]] = {}
    for (folder, _, alone), contents in sorted(grouped.items(), key=lambda each: each[0][1] or (-1, -1), reverse=True):
        contents.files = sorted(set(contents.files), key=lambda file: ("optim" in file.name, natural_order(file)))
        series.setdefault((folder, alone), []).append(contents)
    return sorted(series.values(), key=lambda each: -_modified(each[0].path))


def missing_shard(files: list[Path]) -> Path | None:
    """Returns a shard that the names of the others count, and that is not there."""
    for file in {file.with_name(SHARD.sub("", file.name)): file for file in files}.values():
        if found := SHARD.search(file.name):
            total, width = int(found[2]), len(found[1])
            shards = [file.with_name(SHARD.sub(f"-{n:0{width}}-of-{found[2]}", file.name)) for n in range(total + 1)]
            if absent := [each for each in (shards[:-1] if shards[0].exists() else shards[1:]) if not each.exists()]:
                return absent[0]
    return None


def _whole_of(path: Path, is_named: bool) -> Path:
    """Returns the checkpoint of which a file is a part."""
    if path.is_dir() or (is_named and path.suffix != ".json") or _number_in(path.name):
        return path
    folder = path.parent
    is_part = path.suffix in (".json", ".distcp") or SHARD.search(path.name)
    is_model = path.suffix in (".safetensors", ".bin") and any((folder / each).exists() for each in _MODEL_FOLDER_FILES)
    return folder if is_part or is_model or (_number_in(folder.name) and path.suffix != ".ckpt") else path


def _files_of(path: Path) -> list[Path]:
    if path.suffix == ".json":  # an index, whose shards lie beside it
        stem, suffix = os.path.splitext(path.name.removesuffix(".index.json"))
        return [each for each in path.parent.iterdir() if each.name.startswith(stem) and each.suffix == suffix]
    if not path.is_dir():
        return [path]
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names if is_checkpoint_name(name))
    return [file for file in files if file.is_file() and not file.name.startswith((".", *_NO_TENSORS))]


def _number_in(name: str) -> Number | None:
    epoch, step = epoch_in(name or "."), step_in(name or ".")
    if (epoch, step) == (None, None) and (found := _COUNTED.fullmatch(name)):
        step = None if name.isdigit() else int(found[1])  # a folder's bare number may be a seed or a job's id
    return None if (epoch, step) == (None, None) else (epoch or 0, step or 0)


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0
