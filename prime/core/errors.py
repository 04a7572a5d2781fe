class PrimeError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


class UsageError(PrimeError):
    """Wrong arguments or settings."""


class InUse(UsageError):
    """Another process has the session."""


class StoreError(PrimeError):
    """The log could not be read or written."""
