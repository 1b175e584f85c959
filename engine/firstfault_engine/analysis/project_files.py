"""What a search of a whole project needs of the workspace that holds it."""

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from firstfault_engine.analysis.documents import Texts
from firstfault_engine.analysis.module import Module


class ProjectFiles(Protocol):
    project: Path

    @property
    def files(self) -> Collection[Path]: ...

    def texts(self, path: Path) -> Texts: ...

    def is_parsed(self, path: Path) -> bool: ...

    def last_good_module(self, path: Path) -> Module | None: ...

    def drop_tree(self, path: Path) -> None: ...
