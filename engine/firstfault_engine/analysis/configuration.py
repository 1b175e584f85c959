"""The settings in a project's JSON, YAML and TOML files and launch scripts, each with its line."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.inputs import lint_input
from firstfault_engine.analysis.precision import Place
from firstfault_engine.decoding import decode

MAX_CONFIGURATION_BYTES = 256_000  # larger files of these kinds hold data
DATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")

_NAMES_A_CLASS = re.compile(r"_target_|target: *\w+\.\w")
_MENTIONS_PRECISION = re.compile(r"fp16|bf16|float16|half|precision|deepspeed|\bamp:")


class Setting(NamedTuple):
    keys: tuple[str, ...]
    value: object
    place: Place
    is_launcher: bool = False  # it is given to a launcher: on a command line, or in accelerate's own file
    scripts: tuple[str, ...] = ()  # the Python files that its command names, without their suffix


class Configuration:
    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._settings: dict[Path, list[Setting]] = {}
        self._relevant: dict[Path, str] | None = None
        self._with_targets: list[Path] | None = None

    def file_named(self, name: str, reader: Path) -> Path | None:
        """The project's file that a path in the code means. Of several, the one nearest to the code."""
        parts = tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))
        found = [file for file in self._files if parts and file.parts[-len(parts) :] == parts]
        return max(found, key=lambda file: len(set(file.parents) & set(reader.parents)), default=None)

    def setting_at(self, path: Path, keys: tuple[str, ...]) -> Setting | None:
        return next((s for s in self.settings_of(path) if s.keys == keys and s.value is not ...), None)

    def keys_under(self, path: Path, keys: tuple[str, ...]) -> list[str]:
        depth = len(keys)
        below = (s.keys[depth] for s in self.settings_of(path) if len(s.keys) > depth and s.keys[:depth] == keys)
        return list(dict.fromkeys(below))

    def settings_named(self, key: str, script: Path) -> list[Setting]:
        """What any file sets this key to, but for commands that run another script."""
        return [s for s in self._for(script, key) if s.keys[-1] == key and s.value is not ...]

    def targets_for(self, key: str, field: str = "_target_") -> list[tuple[Path, tuple[str, ...]]]:
        """The parts of files whose `field` names a class for this key: under it, or in a folder of its name."""
        if self._with_targets is None:
            self._with_targets = [file for file in self._files if _NAMES_A_CLASS.search(read_settings(file))]
        found = (
            (file, setting.keys[:-1])
            for file in self._with_targets
            for setting in self.settings_of(file)
            if setting.keys[-2:] == (key, field) or (setting.keys == (field,) and file.parent.name == key)
        )
        return sorted(set(found))

    def deepspeed_switch(self, script: Path, dtype: str) -> Setting | None:
        """Where fp16 or bf16 is enabled: in the file that the script is launched with, or else in any."""
        named = [
            file
            for setting in self._for(script, "deepspeed")
            if setting.keys[-1] in ("deepspeed", "deepspeed_config") and isinstance(setting.value, str)
            if (file := self.file_named(setting.value, setting.place.path))
        ]
        enabling = (s for s in self._for(script, dtype) if s.keys[-2:] == (dtype, "enabled") and s.value is True)
        return next((setting for setting in enabling if not named or setting.place.path in named), None)

    def _for(self, script: Path, key: str) -> Iterator[Setting]:
        """The settings for that script in the files that speak of precision and of `key`. No others are parsed."""
        if self._relevant is None:
            texts = ((file, read_settings(file).lower().replace("-", "_")) for file in self._files)
            self._relevant = {file: text for file, text in texts if _MENTIONS_PRECISION.search(text)}
        word = key.lower().replace("-", "_")
        settings = (s for file, text in self._relevant.items() if word in text for s in self.settings_of(file))
        return (setting for setting in settings if not setting.scripts or script.stem in setting.scripts)

    def settings_of(self, path: Path) -> list[Setting]:
        if path not in self._settings:
            scan = _parse_data if path.suffix in DATA_SUFFIXES else _scan_script
            self._settings[path] = list(scan(path, "\n".join(read_settings(path).splitlines())))
        return self._settings[path]


@lint_input
def read_settings(path: Path) -> str:
    """Returns the text of a configuration file or launch script. Empty if it is too large, or cannot be read."""
    try:
        data = path.read_bytes() if path.stat().st_size <= MAX_CONFIGURATION_BYTES else b""
    except OSError:
        return ""
    return decode(data)


def _parse_data(path: Path, text: str) -> Iterator[Setting]:
    from firstfault_engine.analysis.data_files import items_of

    is_launcher = path.suffix != ".json" and (
        "distributed_type" in text or "compute_environment" in text or "accelerate" in path.as_posix()[-60:]
    )
    return (Setting(keys, value, _place(path, line), is_launcher) for keys, value, line in items_of(text, path.suffix))


def _scan_script(path: Path, text: str) -> Iterator[Setting]:
    """`--key value`, `--key=value`, `--switch` and `KEY=value`."""
    words: list[tuple[str, int]] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        code = "" if line.lstrip().startswith("#") else line.partition(" #")[0].rstrip()
        words += [(word.strip("\"'"), number) for word in code.removesuffix("\\").split()]
        if not code.endswith("\\"):
            yield from _scan_command(path, words)
            words = []


def _scan_command(path: Path, words: Sequence[tuple[str, int]]) -> Iterator[Setting]:
    from firstfault_engine.analysis.data_files import scalar

    pairs = list(zip(words, [*(word for word, _ in words[1:]), "--"], strict=False))
    scripts = [word.rpartition("/")[2].removesuffix(".py") for word, _ in words if word.endswith(".py")]
    scripts += [following.rpartition(".")[2] for (word, _), following in pairs if word in ("-m", "--module")]
    named = tuple(scripts)
    for (word, line), following in pairs:
        key, equals, value = word.partition("=")
        if not equals and word.startswith("--"):
            value = "true" if following.startswith("-") or following.endswith(".py") else following
        if value and "$" not in value:
            key = key.lstrip("-+").lower().replace("-", "_").removeprefix("accelerate_").rpartition(".")[2]
            yield Setting(
                (key,), value.strip("\"'") if value[0] in "\"'" else scalar(value), _place(path, line), True, named
            )


def _place(path: Path, line: int) -> Place:
    return Place(path, (line, 0, line, 0))
