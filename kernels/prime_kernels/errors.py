class KernelError(Exception):
    """A kernel could not be had. The message names the cause and the remedy."""
