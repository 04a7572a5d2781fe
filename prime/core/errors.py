"""These errors are for the user to read, so they are shown without a traceback."""


class PrimeError(Exception):
    """The user can fix this error. Its message names the cause and the remedy."""


class UsageError(PrimeError):
    """An argument or a setting is wrong."""


class Missing(UsageError):
    """There is no such thing, or none that the caller may see."""


class Forbidden(UsageError):
    """The caller may see the thing, but may not do that to it."""


class InUse(UsageError):
    """Another process has the session."""


class StoreError(PrimeError):
    """The log could not be read or written."""


def install(extra: str) -> str:
    """Return the remedy for a missing extra, as part of a sentence."""
    return f"run `pip install '.[{extra}]'` in Prime's source folder"
