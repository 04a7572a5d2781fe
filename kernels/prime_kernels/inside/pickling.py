"""This module pickles values. Only kernels make or read the bytes, which are opaque to the host."""

from __future__ import annotations

import base64
import functools
import io
import os
import pickle
import sys
import types
import uuid
from pathlib import Path
from typing import Any

import cloudpickle

from prime_kernels.inside.host import HelperError, wait_for

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")
_ARGUMENTS = ("__defaults__", "__kwdefaults__", "__dict__")
_CACHED = type(functools.lru_cache(len))


def namespace() -> dict[str, Any]:
    """Return the globals of cells."""
    return vars(sys.modules["__main__"])


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler writes for another kernel, so a function takes along the globals it uses."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.IOBase) and not isinstance(value, (io.StringIO, io.BytesIO)):
            raise pickle.PicklingError("it holds a file object")  # to reopen one could empty it
        if type(value) is _CACHED and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class SnapshotPickler(ValuePickler):
    """This pickler writes for the kernel's successor, so a function still reads live globals."""

    def reducer_override(self, value: Any) -> Any:
        if is_ours(value):
            state = {name: getattr(value, name) for name in (*_ATTRIBUTES, *_ARGUMENTS)}
            return _function, (value.__code__, value.__closure__), state, None, None, _fill
        if type(value) is types.CellType and value != types.CellType():
            # Filled once it exists, as a closure may hold its own function.
            return _cell, (), {"cell_contents": value.cell_contents}, None, None, _fill
        return super().reducer_override(value)


def is_ours(value: object) -> bool:
    """Return whether the value is a function that a cell has defined."""
    return type(value) is types.FunctionType and value.__globals__ is namespace()


def export(value: object) -> str:
    """Write a value where the session's other kernels can read it, and return the path."""
    path = Path(os.environ["PRIME_SCRATCH"], "values", f"{uuid.uuid4().hex}.pickle")
    path.parent.mkdir(exist_ok=True)
    try:
        with path.open("wb") as file:
            ValuePickler(file).dump(value)
    except Exception as error:
        path.unlink(missing_ok=True)
        raise HelperError(f"This value cannot pass to another agent: {error}.") from error
    return str(path)


def load(path: str) -> Any:
    """Load an exported value, or a user's input as text if it is UTF-8 and else as bytes."""
    file = Path(path) if os.path.exists(path) else _fetched(path)
    if path.endswith(".pickle"):
        with file.open("rb") as stream:
            return pickle.load(stream)
    try:
        return file.read_text("utf-8-sig")
    except UnicodeError:
        return file.read_bytes()


def _fetched(path: str) -> Path:
    """Copy a file from another machine through the host, and return the copy's path."""
    copy = Path(os.environ["PRIME_SCRATCH"], "values", f"{uuid.uuid4().hex}.copy")
    copy.parent.mkdir(exist_ok=True)
    with copy.open("wb") as file:
        while piece := wait_for("piece", path, file.tell()):
            file.write(base64.b64decode(piece))
    return copy


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _function(code: types.CodeType, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, namespace(), closure=closure)


def _cell() -> types.CellType:
    return types.CellType()


def _fill(target: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(target, name, value)
