"""Hands the report of `firstfault run` to the editor in whose terminal it ran, which sees only the output."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from firstfault.api.running.leftovers import delete_old
from firstfault_engine.model.base import Model
from firstfault_engine.model.report import Report

FOLDER_VARIABLE = "FIRSTFAULT_EDITOR_REPORTS"
KEPT_SECONDS = 3600  # if the editor never saw the command, as under tmux


class Handover(Model):
    folder: Path
    command: str
    report: Report


def hand_over(folder: Path, command: str, report: Report) -> None:
    """Does nothing outside the editor's terminals. The report is masked already."""
    if inbox := os.environ.get(FOLDER_VARIABLE):
        from firstfault_engine.privacy.secrets import Secrets

        handover = Handover(folder=folder, command=Secrets.of_environment().mask(command), report=report)
        with suppress(OSError, ValueError):
            Path(inbox).mkdir(mode=0o700, exist_ok=True)
            file = Path(inbox, f"{uuid.uuid4().hex}.json")
            file.touch(mode=0o600)
            file.write_text(handover.model_dump_json(by_alias=True), encoding="utf-8")
            delete_old(Path(inbox), f"{'[0-9a-f]' * 32}.json", KEPT_SECONDS)


def take_over(inbox: Path, since: float, fits: Callable[[Handover], bool]) -> Report | None:
    """Returns, and deletes, the one report that fits and was written since then. Of two, either may be another's."""
    found = {}
    for file in inbox.glob("*.json"):
        with suppress(OSError, ValueError):  # half written, or by another version
            if file.stat().st_mtime >= since and fits(handover := Handover.model_validate_json(file.read_bytes())):
                found[file] = handover.report
    for file in found:
        with suppress(OSError):
            file.unlink()
    return next(iter(found.values())) if len(found) == 1 else None
