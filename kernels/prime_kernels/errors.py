class KernelError(Exception):
    """A kernel could not be had. The message names the cause and the remedy."""


class CallFailed(Exception):
    """A kernel could not save, restore or set its variables."""
