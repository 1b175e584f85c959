"""Tells the terminal's PyTorch commands from its ordinary ones."""

import re
from pathlib import Path

from firstfault_engine.privacy.secrets import Secrets
from firstfault_engine.readers.files.reading import clean_text
from firstfault_engine.readers.profile.shell import is_ordinary, simple_commands

_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "torchx", "vllm", "fabric", "tune", "torch.distributed.run"}
_STARTS_RANKS = {"torchrun", "accelerate", "deepspeed", "torch.distributed.run", "torch.distributed.launch"}
_IMPORTS_TORCH = re.compile(
    rb"^[ \t]*(?:import|from)[ \t]+(?:torch|transformers|lightning|pytorch_lightning|deepspeed|accelerate|vllm)\b", re.M
)
_TORCH_OUTPUT = re.compile(
    r"[/\\]torch[/\\]|\btorch\.\w|\[rank\d+\]:|\bNCCL\b|\bCUDA (?:error|out of)|firstfault-probe"
)
_SCRIPT_FRAME = re.compile(r'File "([^"\n]{1,1000}\.py)"')
_SCRIPT_BYTES = 65_536
_SCRIPTS_READ = 20


class CommandLine:
    def __init__(self, text: str) -> None:
        self._text = text
        self._commands = simple_commands(text)

    @property
    def masked(self) -> str:
        """The command on one line, without its secrets."""
        return " ".join(Secrets().mask(clean_text(self._text)).split())

    @property
    def runs_a_job(self) -> bool:
        """Whether it may be a job at all. An unknown command may, and so may an empty line, as of a task."""
        return not self._commands or not all(map(is_ordinary, self._commands))

    @property
    def starts_ranks(self) -> bool:
        """Whether it names a launcher of ranks, which can wait for each other for ever."""
        return self.runs_a_job and any(Path(word).name in _STARTS_RANKS for words in self._commands for word in words)

    @property
    def shows_a_live_log(self) -> bool:
        return any(words[0] == "tail" and {"-f", "-F", "--follow"} & set(words) for words in self._commands)

    @property
    def submits_a_job(self) -> bool:
        return any(words[0] == "sbatch" for words in self._commands)

    def used_torch(self, output: str, cwd: Path | None) -> bool:
        """Whether it did, going by its launcher, its output, or the imports of a script that either names."""
        words = [word for command in self._commands for word in command]
        if any(command[0] in _LAUNCHERS for command in self._commands) or _TORCH_OUTPUT.search(output):
            return True
        if any(_IMPORTS_TORCH.search(word.encode()) for word in words):  # python -c
            return True
        scripts = dict.fromkeys([*(word for word in words if word.endswith(".py")), *_SCRIPT_FRAME.findall(output)])
        return any(_imports_torch((cwd or Path()) / script) for script in list(scripts)[:_SCRIPTS_READ])


def _imports_torch(script: Path) -> bool:
    try:
        if not script.is_file():  # a named pipe would block
            return False
        with script.open("rb") as stream:
            return bool(_IMPORTS_TORCH.search(stream.read(_SCRIPT_BYTES)))
    except (OSError, ValueError):
        return False
