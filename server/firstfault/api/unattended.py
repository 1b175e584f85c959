"""For a caller that is a program: its paths are checked before any is opened, and fixes are shown and never made."""

import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from firstfault.api.linting import fix_groups, linters_for, project_for
from firstfault_engine.errors import InputError
from firstfault_engine.model.findings import FixResult, LintResult, merged
from firstfault_engine.privacy.masking import mask_model
from firstfault_engine.privacy.secrets import Secrets

_Model = TypeVar("_Model", bound=BaseModel)


def readable_path(given: str, folder: Path) -> Path:
    """Returns the absolute path of a plain file or a folder. A pipe or a device could be read for ever."""
    path = Path(os.path.abspath(folder / os.path.expanduser(given)))
    if path.drive.startswith("\\\\") and path.drive != folder.drive:  # merely to look would contact that host
        raise InputError(f"{given} is on another machine")
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{given}: no such file or folder; relative paths start at {folder}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{given}: {getattr(error, 'strerror', None) or error}") from None
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise InputError(f"{given} is a pipe or a device: save its output to a file")
    return path


def masked(result: _Model) -> _Model:
    """Masks the secrets in every text of it, in place."""
    mask_model(result, Secrets.of_environment())
    return result


class Code:
    """Saved files and folders, each under its project's settings. Without a project, `folder` may stand for one."""

    def __init__(self, paths: Sequence[Path], folder: Path, assume_fp16: bool, python: Path | None) -> None:
        projects: dict[Path, list[Path]] = {}
        for path in paths:
            projects.setdefault(project_for(path, folder), []).append(path)
        self._groups = [
            group
            for project, own in projects.items()
            for group in linters_for(own, assume_fp16=assume_fp16, default_project=project, python=python)
        ]

    def lint(self, progress: Callable[[int, int], None] | None) -> LintResult:
        return _usable(merged(linter.lint_paths(paths, progress) for linter, paths in self._groups))

    def fixes(self, unsafe: bool) -> FixResult:
        """Returns what `lint --fix` would change."""
        result = fix_groups(self._groups, unsafe, write=False)
        _usable(result.remaining)
        return result


def _usable(result: LintResult) -> LintResult:
    """Where nothing was checked, no findings would read as good news."""
    if not result.files:
        why = "".join(f"; {each.path}: {each.reason}" for each in result.skipped[:3])
        raise InputError(f"no Python file or notebook could be checked{why}")
    return result
