"""This module defines the errors that the kernel library raises."""


class KernelError(Exception):
    """A kernel could not be started or reached. The message names the cause and the remedy."""


class CallFailed(Exception):
    """A call into a kernel failed, such as one to save, restore or set its variables."""
