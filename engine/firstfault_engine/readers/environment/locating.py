"""Finds the environment that a log came from, and tells it from another machine's that has the same paths."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.versions.installed import active_environments, environments_in
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.model.run import Setup
from firstfault_engine.model.traceback import Frame, Raised
from firstfault_engine.privacy.secrets import MASK
from firstfault_engine.readers.environment.builds import build_tag, torch_build
from firstfault_engine.readers.environment.files import local_path, text_of
from firstfault_engine.readers.environment.packages import Environment, canonical

MAX_FRAMES = 60  # compared with their files, the innermost first

_IN_PACKAGES = lazy_pattern(r"(.*[/\\](?:site|dist)-packages)[/\\](.*)")
_IN_MESSAGE = lazy_pattern(r"(?:^|[ ('])((?:/|[A-Z]:\\)[^\s()']{1,300}-packages[/\\][^\s():']{1,300})")
_NOT_A_FILE = lazy_pattern(r"^(?:<|Cell |Input )|ipykernel_\d|ipython-input")


class Located(NamedTuple):
    own: Environment | None  # the job's
    is_proven: bool  # by the log, and not only by the caller's word
    meant: list[Environment]  # those that the user has chosen for this code
    others: list[Environment]  # all at hand that it may have run in, the likeliest first
    note: str | None = None


def locate(errors: list[Raised], stated: Mapping[str, str], setup: Setup) -> Located:
    """`stated` are the versions that the log gives, by package."""
    frames = _distinct(frame for error in errors for frame in reversed(error.frames))
    own_code = [_agrees(frame, source_file(frame, setup)) for frame in frames if _is_users_file(frame)]
    ran_here = True in own_code and False not in own_code
    named = Environment.of_interpreter(setup.python) if setup.python else None
    shown = _shown_in(frames, errors, ran_here) if False not in own_code else None
    shown = shown if shown and not _differing_version(shown, stated) else None
    own, note = shown, None
    if named and not named.folders:
        named, note = None, f"No packages were found for {setup.python}, so its environment was not read."
    elif named and shown and _same_folder(named.prefix, shown.prefix):
        own = Environment(named.prefix, named.python, shown.folders)
    elif named and shown and not any(_same_folder(one, other) for one in named.folders for other in shown.folders):
        note = f"The log's frames are in {shown.prefix}, so that environment was read, and not that of {setup.python}."
    elif named and not shown:
        if differing := _differing_file(named, frames) or _differing_version(named, stated):
            named, note = None, f"The environment of {setup.python} was not read: its {differing} is not the log's."
        own = named
    chosen, usual = (_chosen(setup), [] if setup.python else _usual()) if ran_here else ([], [])
    if not shown:  # the same script may have run on another machine, or in a container
        is_foreign = any(_agrees(frame, file) is False for frame, file in _package_files(frames))
        chosen = [each for each in chosen if not (is_foreign or _differing_version(each, stated))]
        usual = [each for each in usual if not (is_foreign or _differing_version(each, stated))]
    meant = [*filter(None, [named]), *chosen]
    others = [*meant, *usual]
    distinct = {os.path.realpath(each.prefix): each for each in reversed(others)}
    return Located(own, shown is not None, meant, [each for each in others if each in distinct.values()], note)


def source_file(frame: Frame, setup: Setup) -> Path | None:
    """Returns where a frame's file would be on this machine."""
    if frame.path.startswith("~/"):  # as IPython shortens it
        return Path(os.path.expanduser(frame.path))
    is_relative = not frame.path.startswith(("/", "\\")) and ":" not in frame.path
    return (setup.source or Path.cwd()) / frame.path if is_relative else local_path(frame.path)


def verified_file(frame: Frame, setup: Setup, environment: Environment | None) -> Path | None:
    """Returns the frame's file, if it is here and still has the quoted line."""
    inside = _within_packages(frame)
    folders = environment.folders if environment else []
    files = [each / inside for each in folders] if inside else [source_file(frame, setup)]
    return next((file for file in files if _agrees(frame, file)), None)


def _within_packages(frame: Frame) -> str | None:
    """Returns a frame's path below site-packages, less the roots, drives and `..` that would lead out of it."""
    found = _IN_PACKAGES.fullmatch(frame.path)
    parts = found[2].replace("\\", "/").split("/") if found else []
    return "/".join(part for part in parts if part not in ("", "..") and ":" not in part) or None


def _package_files(frames: list[Frame]) -> list[tuple[Frame, Path | None]]:
    return [(frame, source_file(frame, Setup())) for frame in frames if _IN_PACKAGES.fullmatch(frame.path)]


def _shown_in(frames: list[Frame], errors: list[Raised], ran_here: bool) -> Environment | None:
    """Returns the environment of the log's own paths, if all that the log quotes from them is here."""
    files = _package_files(frames)
    agreed = [_agrees(frame, file) for frame, file in files]
    mentioned = [local_path(path) for error in errors for path in _IN_MESSAGE.findall(error.message[:2000])]
    if False in agreed or not (True in agreed or ran_here):
        return None
    paths = [*(file for _, file in files), *(path for path in mentioned if path and os.path.exists(path))]
    folders = list(dict.fromkeys(Path(found[1]) for path in paths if (found := _IN_PACKAGES.fullmatch(str(path)))))
    prefixes = [_prefix_above(folder) for folder in folders]
    # The user's own site, ~/.local, belongs to no interpreter.
    prefix = min(prefixes, key=lambda each: each.name == ".local", default=None)
    is_one = len({each for each in prefixes if os.path.isfile(each / "pyvenv.cfg")}) < 2
    return Environment(prefix, None, folders) if prefix and is_one else None


def _prefix_above(folder: Path) -> Path:
    library = folder.parent if folder.parent.name.lower() == "lib" else folder.parent.parent
    return Path("/usr") if library.parent == Path("/usr/local") and "dist-" in folder.name else library.parent


def _chosen(setup: Setup) -> list[Environment]:
    """Returns the editor's environment, the active one, and those in the project's folder."""
    project = environments_in(setup.source) if setup.source else []
    pythons = [setup.selected_python, *active_environments(), *sorted(project)]
    return [Environment.of_interpreter(python) for python in pythons if python]


def _usual() -> list[Environment]:
    """Returns the environment of `python` on PATH, and our own."""
    return [Environment.of_interpreter(Path(python)) for python in (shutil.which("python"), sys.executable) if python]


def _differing_file(environment: Environment, frames: list[Frame]) -> str | None:
    for frame in frames:
        name = _within_packages(frame) if frame.code else None
        if name and all(_agrees(frame, folder / name) is False for folder in environment.folders):
            return name
    return None


def _differing_version(environment: Environment, stated: Mapping[str, str]) -> str | None:
    for name, version in stated.items():
        package = environment.packages.get(canonical(name))
        if package and not re.match(rf"{re.escape(version.partition('+')[0])}(?!\d)", package.version):
            return str(package)
    if (wanted := build_tag(stated.get("torch", ""))) and (build := torch_build(environment)) not in (None, wanted):
        return f"torch for {build}"
    return None


def _agrees(frame: Frame, file: Path | None) -> bool | None:
    """Whether the file has the frame's line. None where the file is there, and the frame quotes nothing."""
    if file is None or (text := text_of(file)) is None:
        return False
    if not frame.code or not frame.line:
        return None
    line = "".join("".join(text.split("\n")[frame.line - 1 : frame.line]).split())
    # A masked secret, a box's edge or the further lines of a call make the quotation differ towards its end.
    quoted = "".join(frame.code.partition(MASK)[0].partition("…")[0].split())
    return bool(line) and (line.startswith(quoted) or quoted.startswith(line))


def _is_users_file(frame: Frame) -> bool:
    return frame.is_users and not _NOT_A_FILE.search(frame.path)


def _distinct(frames: Iterable[Frame]) -> list[Frame]:
    return list({(frame.path, frame.line): frame for frame in frames}.values())[:MAX_FRAMES]


def _same_folder(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
