"""Tells that lint has broken down somewhere, since no warnings would then read as none being due."""

import asyncio
import logging
from pathlib import Path

from firstfault.lsp.client import Client

logger = logging.getLogger(__name__)


class LintFailures:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._logged: set[tuple[Path, str]] = set()
        self._loop = asyncio.get_running_loop()

    def report(self, path: Path, reason: str, error: BaseException) -> None:
        """Logs each failure once, and shows a message for the first. Any thread may call it."""
        if not self._logged:
            message = f"Warnings may be missing, since firstfault could not check all of {path.name}. Its log says why."
            self._loop.call_soon_threadsafe(self._client.warn_with_log, message)
        if (path, reason) not in self._logged:
            self._logged.add((path, reason))
            logger.error("%s: %s", path, reason, exc_info=None if isinstance(error, RecursionError) else error)
