"""The files that `firstfault run` leaves in the temporary folder: a report with a patch, or a brief."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

KEPT_SECONDS = 7 * 86_400
_PREFIX = "firstfault-tmp-"


def leave(text: str, suffix: str) -> str | None:
    """Returns the path of a new file that only the user can read, or None. Deletes the old ones."""
    try:
        with tempfile.NamedTemporaryFile("wb", prefix=_PREFIX, suffix=suffix, delete=False) as file:
            file.write(text.encode())
    except OSError:
        return None
    delete_old(Path(file.name).parent, f"{_PREFIX}{'[a-z0-9_]' * 8}{suffix}", KEPT_SECONDS)
    return file.name


def delete_old(folder: Path, pattern: str, kept_seconds: float) -> None:
    for file in folder.glob(pattern):
        with suppress(OSError):  # another user's, or just deleted
            if time.time() - file.lstat().st_mtime > kept_seconds:
                file.unlink()
