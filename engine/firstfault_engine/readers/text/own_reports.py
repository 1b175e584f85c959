"""Passes over the report that `firstfault run` prints after a job's output, whose quotations would read as events."""

from firstfault_engine.model.markers import CLOSING, OPENING
from firstfault_engine.readers.text.block import Block, template_of

MAX_LINES = 200  # of a report that has lost its end

_OPENING, _CLOSING = OPENING.encode(), CLOSING.encode()


class OwnReports:
    """Those of one source. A report with no output before it, as in a paste, is all there is to go by, and is read."""

    def __init__(self) -> None:
        self._has_seen_output = False
        self._lines_left = 0  # of the report that is open

    def block_without(self, text: bytes, end: int, number: int) -> Block:
        """Returns the block of the whole lines in `text[:end]`, with a report's lines left empty."""
        block = Block(text, end, number)
        if not self._lines_left and template_of(_OPENING) not in b"\n".join(block.templates()):
            self._has_seen_output = self._has_seen_output or bool(text[:end].strip())
            return block
        lines = []
        for line in text[:end].splitlines(keepends=True):
            if _OPENING in line and self._has_seen_output:
                self._lines_left = MAX_LINES
            if self._lines_left:
                self._lines_left = 0 if _CLOSING in line else self._lines_left - line.endswith(b"\n")
                line = line[len(line.rstrip(b"\r\n")) :]
            self._has_seen_output = self._has_seen_output or bool(line.strip())
            lines.append(line)
        text = b"".join(lines)
        return Block(text, len(text), number)
