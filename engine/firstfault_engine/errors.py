"""The errors that the engine raises on purpose."""

from collections.abc import Callable
from pathlib import Path

OnFailure = Callable[[Path, str, BaseException], None]  # is told of the file that lint broke down on, and why


class InputError(Exception):
    """Input or settings that cannot be used. The message is one line that names the cause."""


class SettingsError(InputError):
    """A wrong setting in a file. The message starts with the cause, and ends with the place."""

    def __init__(self, cause: str, path: Path, line: int) -> None:
        super().__init__(cause, path, line)
        self.cause = cause
        self.path = path
        self.line = line

    def __str__(self) -> str:
        return f"{self.cause} ({self.path}:{self.line})"


class Cancelled(Exception):
    """Raised by a progress callback to stop long work."""
