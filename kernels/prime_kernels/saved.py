"""What the host may do with snapshots: read the listing on the first line."""

from pathlib import Path

import msgspec

from prime_kernels import nofollow
from prime_kernels.launcher import SNAPSHOTS

_LISTING_BYTES = 1024**2


class Variable(msgspec.Struct, frozen=True, array_like=True):
    name: str
    type: str
    extent: str  # its length, its shape, or a short value
    size: int | None  # in bytes as saved; None if it could not be


def variables_in(scratch: Path, kernel: str, snapshot: str) -> list[Variable]:
    """No variables if the snapshot has been pruned, or a cell has tampered with it."""
    try:
        with nofollow.reader(scratch, f"{SNAPSHOTS}/{kernel}/{snapshot}.state") as state:
            return msgspec.json.decode(state.readline(_LISTING_BYTES), type=list[Variable])
    except (OSError, ValueError, msgspec.DecodeError):
        return []
