"""These are the statuses with which the `prime` command exits."""

FAILED = 1
WRONG_USAGE = 2
LIMIT_REACHED = 3
ERROR = 4

BY_STATUS = {"done": 0, "failed": FAILED, "limit": LIMIT_REACHED, "error": ERROR}


def for_signal(number: int) -> int:
    """Return the status that a shell reports for a process that this signal ended."""
    return 128 + number
