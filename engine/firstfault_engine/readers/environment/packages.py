"""The packages that an environment holds, from the names and the metadata of their records."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from firstfault_engine.analysis.versions.installed import package_folders, prefix_of
from firstfault_engine.lazy_pattern import lazy_pattern
from firstfault_engine.readers.environment.files import names_in, text_of

_RECORD = lazy_pattern(r"(\w[\w.]*)-(\d[\w.+!]*?)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_PYTHON = lazy_pattern(r"python(\d\.\d+)t?")
_CONFIGURED_PYTHON = lazy_pattern(r"(?m)^version(?:_info)?\s*=\s*(\d\.\d+)")


def canonical(name: str) -> str:
    """Returns a package's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


class Package(NamedTuple):
    name: str  # canonical
    version: str
    record: Path  # its .dist-info or .egg-info folder

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class Environment:
    """An interpreter's package folders, in the order in which it searches them."""

    def __init__(self, prefix: Path, python: Path | None = None, seen: Iterable[Path] = ()) -> None:
        """`seen` are the folders that the job is known to have imported from."""
        self.prefix = prefix
        self._seen = list(seen)
        self._named = python
        self._places: dict[str, Path | None] = {}
        self.problems: list[str] = []  # what could not be read

    @classmethod
    def of_interpreter(cls, python: Path) -> "Environment":
        return cls(python) if os.path.isdir(python) else cls(prefix_of(python), python)

    @cached_property
    def python_version(self) -> str | None:
        """As "3.11"."""
        configured = _CONFIGURED_PYTHON.search(text_of(self.prefix / "pyvenv.cfg") or "")
        real = [os.path.basename(os.path.realpath(self._named))] if self._named else []
        names = [*(folder.parent.name for folder in self._seen), *real]
        stated = next(filter(None, [configured, *map(_PYTHON.fullmatch, names)]), None)
        versions = {_version_of(folder) for folder in package_folders(self.prefix)} - {None}
        return stated[1] if stated else versions.pop() if len(versions) == 1 else None

    @cached_property
    def python(self) -> Path | None:
        # A prefix such as /usr holds several Pythons, so there only the name with the version is sure.
        own = ["bin/python"] if self.is_virtual or os.path.isdir(self.prefix / "conda-meta") else []
        names = [*own, f"bin/python{self.python_version}", "Scripts/python.exe", "python.exe"]
        return self._named or next((self.prefix / name for name in names if os.path.lexists(self.prefix / name)), None)

    @cached_property
    def is_virtual(self) -> bool:
        return os.path.isfile(self.prefix / "pyvenv.cfg")

    @property
    def is_made_by_uv(self) -> bool:
        """Whether uv made it, and left pip out."""
        return "pip" not in self.packages and "\nuv = " in (text_of(self.prefix / "pyvenv.cfg") or "")

    @property
    def lacks_pip(self) -> bool:
        """Whether it is a virtual environment that neither has pip nor sees the system's."""
        settings = text_of(self.prefix / "pyvenv.cfg") or ""
        return "include-system-site-packages = false" in settings and self.place_of("pip") is None

    @cached_property
    def folders(self) -> list[Path]:
        users = Path(os.path.expanduser(f"~/.local/lib/python{self.python_version}/site-packages"))
        own = [each for each in package_folders(self.prefix) if _version_of(each) in (None, self.python_version)]
        usual = [users, *own] if own and not self.is_virtual and os.path.isdir(users) else own
        return list(dict.fromkeys([*(each for each in self._seen if each not in usual), *usual]))

    @cached_property
    def packages(self) -> dict[str, Package]:
        """By name. One with two records in a folder is left out, since either version may be the real one."""
        found: dict[str, Package] = {}
        for folder in reversed(self.folders):
            records = filter(None, map(_RECORD.fullmatch, names_in(folder)))
            here = [Package(canonical(record[1]), record[2], folder / record[0]) for record in records]
            by_name = {package.name: package for package in here}
            found |= by_name
            for package in here:
                if by_name[package.name].version != package.version:
                    found.pop(package.name, None)
        return found

    @cached_property
    def import_folders(self) -> list[Path]:
        """The package folders, and the checkouts that their .pth files add."""
        files = (folder / name for folder in self.folders for name in names_in(folder) if name.endswith(".pth"))
        added = (file.parent / line.strip() for file in files for line in (text_of(file) or "").splitlines() if line)
        return list(dict.fromkeys([*self.folders, *filter(os.path.isdir, added)]))

    def place_of(self, module: str) -> Path | None:
        """Returns the source file, compiled file or folder that a dotted name is imported from."""
        if module not in self._places:
            parent, _, name = module.rpartition(".")
            folders = filter(None, [self.place_of(parent)]) if parent else self.import_folders
            places = (place for folder in folders if name and (place := _place_in(folder, name)))
            self._places[module] = min(places, key=_is_namespace, default=None)
        return self._places[module]

    def owner_of(self, module: str) -> Package | None:
        """Returns the package that installed a module."""
        top = module.partition(".")[0]
        if package := self.packages.get(canonical(top)):
            return package
        place = self.place_of(top)
        owners = [each for each in self.packages.values() if place and _lists(each, place)]
        return owners[0] if len(owners) == 1 else None

    def metadata(self, package: Package, field: str, file: str = "METADATA") -> Iterator[str]:
        """Yields the values of one field of a package's record."""
        if package.record.suffix != ".dist-info":
            return
        if (text := text_of(package.record / file)) is None:
            self.problems.append(f"{package.record / file} could not be read")
        for line in (text or "").partition("\n\n")[0].splitlines():
            if line.startswith(f"{field}:"):
                yield line.partition(":")[2].strip()


def _version_of(folder: Path) -> str | None:
    found = _PYTHON.fullmatch(folder.parent.name)
    return found[1] if found else None


def _place_in(folder: Path, name: str) -> Path | None:
    if os.path.isfile(folder / name / "__init__.py"):
        return folder / name
    if os.path.isfile(folder / f"{name}.py"):
        return folder / f"{name}.py"
    compiled = (each for each in names_in(folder) if each.startswith(f"{name}.") and each.endswith((".so", ".pyd")))
    return next((folder / each for each in compiled), folder / name if os.path.isdir(folder / name) else None)


def _is_namespace(place: Path) -> bool:
    return os.path.isdir(place) and not os.path.isfile(place / "__init__.py")


def _lists(package: Package, place: Path) -> bool:
    if package.record.parent != place.parent:
        return False
    if tops := text_of(package.record / "top_level.txt"):
        return place.name.partition(".")[0] in tops.split()
    files = "\n" + (text_of(package.record / "RECORD") or "")
    return f"\n{place.name}/" in files or f"\n{place.name}," in files
