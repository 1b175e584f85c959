"""Tells which of a project's files a failed job runs: its script, and what that imports."""

import ast
import os
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from firstfault.api.frames import frames, words_of_command
from firstfault_engine.analysis.linter import Linter
from firstfault_engine.analysis.module import Module, imported_names
from firstfault_engine.model.report import Report

# With these, a configuration or a string chooses the code, and any module may run.
_LOADS_BY_NAME = re.compile(
    r"\b(?:import_module|__import__|spec_from_file_location|runpy|subprocess|instantiate|LightningCLI|walk_packages"
    r"|trust_remote_code|custom_imports|torch\.hub|weights_only ?= ?False)\b|(?<![\w.])exec\("
)


def files_of_job(
    report: Report, linters: dict[Path, Linter], folder: Path | None
) -> Generator[None, None, dict[Path, Linter]]:
    """Returns those of the files that the job may run, or all where that is not known. Yields after each one.

    `folder` is where its command ran.
    """
    modules: dict[str, list[Path]] = {}  # by the last part of their name
    for file in linters:
        modules.setdefault(_dotted(file)[-1], []).append(file)
    scripts = list(_scripts(report, modules, folder))
    if not scripts:
        return linters
    in_frames = (Path(frame.local_path) for frame in frames(report.cause) if frame.local_path)
    pending = list({*scripts, *(file for file in in_frames if file in linters)})
    reached = set(pending)
    while pending:
        module = linters[file := pending.pop()].module_of(file)
        if module is None or _LOADS_BY_NAME.search(module.text):
            return linters
        for name in _imports(module):
            imported = set(_files_of(name, modules, [file.parent, *(script.parent for script in scripts)])) - reached
            reached |= imported
            pending += imported
        yield
    return {file: linter for file, linter in linters.items() if file in reached}


def _scripts(report: Report, modules: dict[str, list[Path]], folder: Path | None) -> Iterator[Path]:
    """Yields the files that the command names, and the one at which the traceback starts."""
    words, trace = [word.replace("\\", "/") for word in words_of_command(report)], report.cause and report.cause.trace
    outermost = [frame for frame in trace.frames[:1] if frame.function == "<module>"] if trace else []
    for before, word in zip(["", *words], words, strict=False):
        if before == "-m":
            yield from _files_of(f"{word}.__main__", modules, [folder] if folder else [])
    for path in (Path(each) for each in (*words, *(frame.path for frame in outermost)) if each.endswith(".py")):
        named = [file for file in modules.get(path.stem, ()) if file.name == path.name]
        yield from [file for file in named if folder and str(file) == os.path.normpath(folder / path)] or named


def _imports(module: Module) -> Iterator[str]:
    yield from (alias.name for statement in module.nodes(ast.Import) for alias in statement.names)
    yield from (target for statement in module.nodes(ast.ImportFrom) for _, target in imported_names(statement))


def _files_of(name: str, modules: dict[str, list[Path]], roots: Sequence[Path]) -> Iterator[Path]:
    """Yields the module and the packages around it. Where no root has it, `sys.path` may lead to any of that name."""
    parts = tuple(name.strip(".").split("."))
    for end in range(1, len(parts) + 1):
        fitting = [file for file in modules.get(parts[end - 1], ()) if _dotted(file)[-end:] == parts[:end]]
        beside = [file for file in fitting if Path(*_dotted(file)[:-end]) in roots]
        yield from fitting if name.startswith("..") else beside or fitting


def _dotted(file: Path) -> tuple[str, ...]:
    return file.parent.parts if file.stem == "__init__" else (*file.parent.parts, file.stem)
