"""TOML files, read the same way on every supported Python."""

import sys
from pathlib import Path
from typing import Any

from firstfault_engine.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return parse_toml(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError for text that is not TOML."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads(text)
