"""Tells of each finding of the training checks while the job still runs."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from firstfault_probe.channel import Channel
from firstfault_probe.record import FINDING_LEVELS, printed_form

POLL_SECONDS = 0.5

_SHOWN = ("origin", "origin code", "at", "fix")


class LiveFindings:
    """Follows the file of records. The ranks of a job find the same mistake, and only the first is passed on."""

    def __init__(self, channel: Channel, source: Path, say: Callable[[str], None]) -> None:
        self._channel, self._source, self._say = channel, source, say
        self._told: set[str] = set()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Tells what came last too, so that the job's log holds every finding."""
        self._has_ended.set()
        self._thread.join()

    def _follow(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._has_ended.wait(POLL_SECONDS)
            for record in self._channel.read_new():
                if record.get("level") in FINDING_LEVELS:
                    with contextlib.suppress(Exception):  # The report at the end has it all the same.
                        self._tell(record)

    def _tell(self, record: dict[str, Any]) -> None:
        places = [each["text"] for each in record["fields"] if each["name"] in ("origin", "at")]
        key = repr((record["kind"], places[:1]))
        is_withdrawn = record["level"] == "withdrawn"
        if (key in self._told) == is_withdrawn:
            self._told ^= {key}
            self._say(self._text(record | {"rank": None}))

    def _text(self, record: dict[str, Any]) -> str:
        from firstfault.api.diagnosing import diagnose_text
        from firstfault_engine.privacy.secrets import Secrets

        for field in record["fields"]:
            field["text"] = field["text"].removeprefix(f"{self._source}{os.sep}")
            field.pop("value", None)  # the same place, by its whole path
        for cause in diagnose_text(printed_form(record)).causes[:1]:
            record["fields"] += [{"name": "fix", "text": fix} for fix in cause.fix[:1]]
        text, secrets = printed_form(record, _SHOWN), Secrets.of_environment()
        secrets.learn(text)
        return secrets.mask(text)
