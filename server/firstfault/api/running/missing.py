"""What to ask for when a job's standard error has been read, and shows no cause."""

_NO_MESSAGE = (
    "Neither output stream holds the reason. Look for an `exit` with that status in the code, or for a log file "
    "that the job writes itself."
)


def without_asking_for_errors(missing: list[str]) -> list[str]:
    return list(dict.fromkeys(_NO_MESSAGE if "2>&1" in item else item for item in missing))
