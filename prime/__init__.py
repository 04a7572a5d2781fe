"""Prime is an agent that works in a persistent IPython kernel. Only these names are public."""

from typing import TYPE_CHECKING, Any

from prime.core.errors import PrimeError
from prime.core.events import Result

if TYPE_CHECKING:
    from prime.app.client import Client, run

__all__ = ["Client", "PrimeError", "Result", "run"]


def __getattr__(name: str) -> Any:
    """Import the app only when it is used, so that `prime --help` and completion are quick."""
    if name not in __all__:
        raise AttributeError(f"module 'prime' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("prime.app.client"), name)
