"""Quick looks at a command's output, which decide whether it is worth a diagnosis."""

import re

from firstfault_engine.readers.files.reading import clean_text

_INTERRUPTION = re.compile(r"(?<!except )(?<!\()KeyboardInterrupt|got signal: 2\b")
_ERROR_LINE = re.compile(
    r"(?<![\w.])[\w.]{0,200}(?:Error|Exception):\s\S|Traceback \(most recent call last\)"
    r"|firstfault-probe.{0,20}\| (?:fault|mistake|warning):|Watchdog caught collective operation timeout"
    r"|(?i:\bloss['\"]?[=: ]{1,4}['\"]?-?(?:nan|inf)\b)"
)
_FINDING = re.compile(r"firstfault-probe.{0,20}\| +(?:mistake|warning|withdrawn|fix):")
_SUBMITTED = re.compile(r"^Submitted batch job (\d{1,12})\b.*\n", re.M)
_PARSABLE = re.compile(r"^(\d{1,12})(?:;\S+)?\n", re.M)


def error_start(line: str) -> int | None:
    """Returns where an error's text starts in a line, or None if it shows none."""
    found = _ERROR_LINE.search(line)
    return found.start() if found else None


def shows_error(output: str) -> bool:
    return error_start(clean_text(output)) is not None


def shows_finding(output: str) -> bool:
    """Whether `firstfault run` tells of something that its training checks found."""
    return bool(_FINDING.search(output))


def shows_interruption(output: str) -> bool:
    """Whether the user pressed Ctrl-C."""
    return bool(_INTERRUPTION.search(output))


def shows_ctrl_c(terminal_output: str) -> bool:
    """Whether the terminal echoed Ctrl-C. A job may catch it, save and exit with 0."""
    return "^C" in terminal_output


def is_blank(output: str) -> bool:
    return not clean_text(output).strip()


def submitted_jobs(output: str, is_from_sbatch: bool) -> list[str]:
    """Returns the ids of the Slurm jobs that the output says were submitted."""
    if not (is_from_sbatch or "Submitted batch job" in output):
        return []
    output = clean_text(output)
    return _SUBMITTED.findall(output) + (_PARSABLE.findall(output) if is_from_sbatch else [])
