"""Tells, by the names of its folders and files, a project's own code from what lies beside it."""

import re
from functools import lru_cache
from pathlib import Path

_TESTS = re.compile(r"(?i)^(?:(?:unit_?)?tests?|testing|conftest)$|^test_.*_|_tests?$")
_DEMONSTRATIONS = re.compile(
    r"(?i)(?:^|[_-])(?:demos?|examples?|tutorials?|quickstart|bench|benchmarks?)(?:_|$)|^docs?$"
)
_VENDORED = re.compile(r"(?i)^_?(?:(?:third|3rd)[_-]?party|vendor(?:ed)?|extern(?:al)?|deps|submodules|deprecated)$")
_COLLECTIONS = re.compile(r"(?i)^(?:projects|research|research_projects|recipes|contrib|egs\d?)$")


@lru_cache(maxsize=4096)
def is_test(path: Path, project: Path) -> bool:
    """Whether it is a file of tests. A `test.py` or `test_net.py` beside the other scripts evaluates a model."""
    *folders, name = _parts(path, project)
    return any(map(_TESTS.search, folders)) or (name != "test" and _TESTS.search(name) is not None)


def is_demonstration(path: Path, project: Path) -> bool:
    """Whether it is a test, an example or a benchmark: one of the ways in which the code can be used."""
    return is_test(path, project) or any(map(_DEMONSTRATIONS.search, _parts(path, project)))


@lru_cache(maxsize=4096)
def side_folder(path: Path, project: Path) -> Path | None:
    """Returns the folder of the example, side project or vendored package that a file belongs to, if any."""
    folders = _parts(path, project)[:-1]
    for depth, name in enumerate(folders):
        if any(kind.search(name) for kind in (_TESTS, _DEMONSTRATIONS, _VENDORED, _COLLECTIONS)):
            return project.joinpath(*folders[: depth + 2])
    return None


@lru_cache(maxsize=4096)
def _parts(path: Path, project: Path) -> tuple[str, ...]:
    folders = path.parent.relative_to(project).parts if path.is_relative_to(project) else ()
    return (*folders, path.stem)
