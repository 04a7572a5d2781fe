"""What the host may know of a snapshot: where it is, and the listing on its first line."""

import os
from pathlib import Path

import msgspec

_LISTING_BYTES = 1024**2


class Variable(msgspec.Struct, frozen=True, array_like=True):
    name: str
    type: str
    extent: str  # its length, its shape, or a short value
    size: int | None  # in bytes as saved; None if it could not be


def snapshot_folder(scratch: Path, name: str) -> Path:
    return scratch / "snapshots" / name


def variables_in(folder: Path, snapshot: str) -> list[Variable]:
    """No variables if the snapshot has been pruned, or a cell has tampered with it."""
    file = folder / f"{snapshot}.state"
    try:
        if file.resolve() != file:
            return []
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as state:
            return msgspec.json.decode(state.readline(_LISTING_BYTES), type=list[Variable])
    except (OSError, ValueError, msgspec.DecodeError):
        return []
