"""This module describes variables briefly, and never runs a cell's own `__repr__` or `__len__`."""

from __future__ import annotations

import contextlib
import types
from typing import Any

MAX_ROWS = 1000
_SIZED = (str, bytes, list, tuple, dict, set)
_SHAPED = ("numpy", "pandas", "polars", "pyarrow", "scipy", "torch")


def rows(variables: dict[str, Any], sizes: dict[str, int]) -> list[tuple[str, str, str, Any]]:
    """Return each variable's name, type, shape or value, and saved size. Modules are left out."""
    return [
        (
            _short(name),
            _short(type(value).__name__),
            _scalar(value) or shape(value),
            sizes.get(name),
        )
        for name, value in list(variables.items())[-MAX_ROWS:]
        if type(value) is not types.ModuleType
    ]


def shape(value: Any) -> str:
    """Return a length or a shape in brackets, or "" where it is not safe to ask for one."""
    if type(value) in _SIZED:
        return f"[{len(value)}]"
    if str(type(value).__module__).partition(".")[0] in _SHAPED:
        with contextlib.suppress(AttributeError, TypeError):
            return f"[{', '.join(map(str, value.shape))}]" if value.shape else ""
    return ""


def _scalar(value: Any) -> str:
    if type(value) is float:
        return f" = {value:.6g}"
    if type(value) is bool or (type(value) is int and abs(value) < 10**15):
        return f" = {value}"
    return ""


def _short(name: object) -> str:
    return str(name)[:60].encode(errors="replace").decode()
