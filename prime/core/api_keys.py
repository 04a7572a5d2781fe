"""Read API keys from the environment."""

import os

from prime.core.errors import UsageError


def key_in(variable: str) -> str:
    """Return the key in an environment variable, or "" if it is not set."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds characters that no key has. Set it again.")
    return key
