"""Whose code a file holds, and what a person calls it."""

from __future__ import annotations

import functools
import os
import sys

PROBE_FOLDER = os.path.dirname(__file__) + os.sep
PACKAGE_FOLDERS = ("site-packages", "dist-packages")
STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep


@functools.lru_cache(maxsize=4096)
def is_users(path: str) -> bool:
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)  # which may be a checkout
    if torch_file and path.startswith(os.path.dirname(torch_file) + os.sep):
        return False
    if path.startswith((PROBE_FOLDER, STANDARD_FOLDER, "<frozen", "<eval_with_key>")):
        return False
    if any(folder in path.split(os.sep) for folder in PACKAGE_FOLDERS):
        return False
    holding = [each for each in sys.path if type(each) is str and each and path.startswith(os.path.join(each, ""))]
    folder = max(holding, key=len, default=None)
    return folder is None or not _is_installed(folder, path[len(os.path.join(folder, "")) :].split(os.sep)[0])


@functools.lru_cache(maxsize=256)
def _is_installed(folder: str, package: str) -> bool:
    """Whether pip has put the package into a folder of another name, as `--target` does."""
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    return any(name.lower().startswith(f"{package.lower()}-") and name.endswith(".dist-info") for name in names)


def cell_name(path: str) -> str | None:
    """The notebook cell, such as "Cell In[3]", that a kernel's temporary file name stands for."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(path)
    return " ".join(name) if name else None
