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
    for old in Path(file.name).parent.glob(f"{_PREFIX}{'[a-z0-9_]' * 8}{suffix}"):
        with suppress(OSError):  # another user's
            if time.time() - old.lstat().st_mtime > KEPT_SECONDS:
                old.unlink()
    return file.name
