"""The oldest torch that a file has to run on."""

import re
from importlib.metadata import distributions
from pathlib import Path

from firstfault_engine.source.versions.releases import Release


class TorchVersions:
    def __init__(self, project: Path) -> None:
        self._project = project

    def oldest_for(self, path: Path) -> Release | None:
        pins = self._project / "requirements.txt"
        stated = re.findall(r"(?m)^torch\s*[=>~]=\s*(\S+)", pins.read_text(errors="replace")) if pins.is_file() else []
        versions = [*stated, *(found.version for found in distributions(name="torch"))]
        matches = (re.match(r"(\d+)\.(\d+)", version) for version in versions)
        return min(((int(match[1]), int(match[2])) for match in matches if match), default=None)
