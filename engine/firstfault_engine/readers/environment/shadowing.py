"""Finds a file of the user's that was imported in place of an installed package or a standard module."""

import os
import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from firstfault_engine.model.run import Run
from firstfault_engine.model.traceback import Frame, Raised
from firstfault_engine.readers.environment.files import text_of
from firstfault_engine.readers.environment.locating import verified_file
from firstfault_engine.readers.environment.misfits import Misfit, stated_files
from firstfault_engine.readers.environment.packages import Environment


class Shadow(NamedTuple):
    module: str
    path: str  # of the file, or of the folder's __init__.py
    file: Path | None  # the same on this machine


def find_shadow(
    raised: Raised, misfit: Misfit | None, script: Frame | None, environments: list[Environment], run: Run
) -> Shadow | None:
    """`script` is the frame of the file that was run, whose folder comes first on the path."""
    here = verified_file(script, run.setup, None) if script else None
    for module, path, importer in _suspects(raised, misfit, here):
        name = PurePosixPath(path.replace("\\", "/"))
        is_file = name.name == f"{module}.py"
        folder = name.parent if is_file else name.parent.parent
        beside = PurePosixPath(script.path.replace("\\", "/")).parent if script else folder
        if folder != beside and not (script and script.path == name.name):
            continue
        file = here.parent / name.relative_to(folder) if here else None
        is_outsider = importer is not None and not importer.is_users and _spells_out(importer, module, misfit)
        is_standard = module in sys.stdlib_module_names and (is_outsider or _standard_may_have(module, misfit))
        imports_itself = importer is not None and importer.path == path and module in run.frameworks.distributions
        # No library means to import a lone file of its user's.
        is_plain = is_file and (is_standard or is_outsider or imports_itself)
        if is_plain or (file and any(_is_meant(each, module, misfit, file, is_outsider) for each in environments)):
            return Shadow(module, path, file if file and text_of(file) is not None else None)
    return None


def _suspects(raised: Raised, misfit: Misfit | None, script: Path | None) -> Iterator[tuple[str, str, Frame | None]]:
    """Yields each module of the user's that the error involves, with its path and the frame that wanted it."""
    for outer, inner in pairwise(frame for frame in raised.frames if not frame.path.startswith("<frozen")):
        imported = re.match(r"(?:from|import) (\w+)", outer.code or "")
        if imported and not outer.is_users and inner.is_users and _is_module_file(inner.path, imported[1]):
            yield imported[1], inner.path, outer
    for frame in raised.frames[-1:]:  # a file that imports its own name
        imported = re.match(r"(?:from|import) (\w+)", frame.code or "")
        if imported and frame.is_users and _is_module_file(frame.path, imported[1]):
            yield imported[1], frame.path, frame
    if not (misfit and (module := misfit.module)):
        return
    asker = next((frame for frame in reversed(raised.frames) if not frame.path.startswith("<frozen")), None)
    beside = [script.parent / f"{module}.py", script.parent / module / "__init__.py"] if script else []
    paths = stated_files(raised) or [str(file) for file in beside if text_of(file) is not None]
    for path in paths:
        if Frame(path, 0).is_users and _is_module_file(path, module):
            yield module, path, asker


def _spells_out(frame: Frame, module: str, misfit: Misfit | None) -> bool:
    """Whether a line names what it wanted. A loader that is handed a name does mean the user's module."""
    words = re.findall(r"\w+", frame.code or "")
    return not words or module in words or (misfit is not None and misfit.name in words)


def _standard_may_have(module: str, misfit: Misfit | None) -> bool:
    """False if our own copy of a standard module shows that the missing name is none of its."""
    if not (misfit and misfit.name and misfit.owner == module):
        return True
    text = text_of(Path(os.__file__).with_name(f"{module}.py"))
    return not text or "import *" in text or misfit.name in text


def _is_module_file(path: str, module: str) -> bool:
    return ("/" + path.replace("\\", "/")).endswith((f"/{module}.py", f"/{module}/__init__.py"))


def _is_meant(environment: Environment, module: str, misfit: Misfit | None, file: Path, by_library: bool) -> bool:
    """Whether the installed module of that name is another one, and the one that the code wanted."""
    place = environment.place_of(module)
    if place is None or place.resolve() in (file.resolve(), file.resolve().parent):
        return False
    if by_library or misfit is None:
        return by_library
    if misfit.kind == "module":
        return environment.place_of(misfit.owner) is not None
    from firstfault_engine.readers.environment.source.modules import InstalledSource

    installed = InstalledSource(environment)
    source = installed.module(misfit.owner)
    return source is not None and installed.members(source, misfit.name) is not None
