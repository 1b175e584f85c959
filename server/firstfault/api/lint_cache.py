"""Keeps the result of a lint run in the user's cache folder, for as long as nothing that it rests on has changed."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import firstfault_engine.analysis.workspace  # with it, every `lint_input` is known
import firstfault_rules
from firstfault_engine.analysis.inputs import are_unchanged, recording_inputs
from firstfault_engine.model.findings import LintResult
from firstfault_rules.failures import cache_folder

MAX_RESULTS = 100
MAX_BYTES = 50_000_000  # of all results together
_LIBRARIES = ("yaml", "pathspec", "pydantic")


def cached(request: object, lint: Callable[[], LintResult]) -> LintResult:
    """Returns `lint()`, or its stored result. The `repr` of `request` holds the paths, settings and options."""
    folder = cache_folder()
    if folder is None:
        return lint()
    file = folder / "lint" / f"{hashlib.sha256(repr((request, sys.executable)).encode()).hexdigest()[:32]}.json"
    program = _program_digest()
    if (result := _load(file, program)) is not None:
        return result
    with recording_inputs() as inputs:
        result = lint()
    if inputs.is_repeatable and _program_digest() == program:
        # `vars` keeps a fix's edits and proof, which pydantic's own dump leaves out.
        _store(file, json.dumps({"program": program, "inputs": inputs.as_json(), "result": result}, default=vars))
    return result


def _program_digest() -> str:
    """Goes by our own files' content, as installers do not keep their times, and a checkout keeps its version."""
    libraries = [
        (spec.origin, os.stat(spec.origin).st_mtime) for spec in map(find_spec, _LIBRARIES) if spec and spec.origin
    ]
    digest = hashlib.sha256(repr((sys.version, libraries)).encode())
    for top in (*firstfault_engine.__path__, *firstfault_rules.__path__, os.path.dirname(__file__)):
        for parent, folders, names in os.walk(top):
            folders[:] = sorted(set(folders) - {"__pycache__", "catalogue", "api_history"})  # not read by lint
            for name in sorted(names):
                with suppress(OSError), open(os.path.join(parent, name), "rb", buffering=0) as source:
                    digest.update(os.fsencode(name) + b"\0" + source.read() + b"\0")
    return digest.hexdigest()


def _load(file: Path, program: str) -> LintResult | None:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # a damaged result is only slow
        if hasattr(os, "geteuid") and file.lstat().st_uid != os.geteuid():
            return None
        stored = json.loads(file.read_bytes())
        if stored["program"] == program and are_unchanged(stored["inputs"]):
            return LintResult.model_validate(stored["result"])
    return None


def _store(file: Path, text: str) -> None:
    """Replaces the file in one step. It quotes the user's code, so nobody else may read it."""
    with suppress(OSError):  # a read-only or full home folder is common on clusters
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="ascii", dir=file.parent, delete=False) as partial:
            partial.write(text)
        os.replace(partial.name, file)
    with suppress(OSError):
        _drop_oldest(file.parent)


def _drop_oldest(folder: Path) -> None:
    size = 0
    for count, entry in enumerate(sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime_ns), 1):
        size += entry.stat().st_size
        if count > MAX_RESULTS or size > MAX_BYTES:
            os.unlink(entry)
