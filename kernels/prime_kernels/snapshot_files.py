"""These functions read snapshots for the host, which never unpickles them."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from prime_kernels import nofollow
from prime_kernels.launcher import SNAPSHOTS

_LISTING_BYTES = 1024**2
_STATE_BYTES = 256 * 1024**2
_BLOCK_BYTES = 512  # the unit of `st_blocks`
_CHUNK = re.compile(rb"[0-9a-f]{64}")


class Variable(msgspec.Struct, frozen=True, array_like=True):
    """This row of a snapshot's listing describes one variable."""

    name: str
    type: str
    extent: str  # its length, its shape, or a short value
    size: int | None  # in bytes as saved; None if it could not be


def variables_in(scratch: Path, kernel: str, snapshot: str) -> list[Variable]:
    """Return a snapshot's variables, or none if it was pruned or a cell has tampered with it."""
    try:
        with nofollow.reader(scratch, f"{SNAPSHOTS}/{kernel}/{snapshot}.state") as state:
            return msgspec.json.decode(state.readline(_LISTING_BYTES), type=list[Variable])
    except (OSError, ValueError, msgspec.DecodeError):
        return []


def snapshot_files(scratch: Path, kernel: str) -> dict[str, float]:
    """Return the names of a kernel's snapshots, each with the time when it was last saved."""
    return {
        name.removesuffix(".state"): status.st_mtime
        for name, status in _files(scratch, kernel).items()
        if name.endswith(".state")
    }


def unneeded_files(scratch: Path, kernel: str, kept: Collection[str]) -> dict[str, int]:
    """Return the other snapshots and the chunks that none of the `kept` needs, with their bytes."""
    needed = {f"{snapshot}.state" for snapshot in kept}
    for name in list(needed):
        with nofollow.reader(scratch, f"{SNAPSHOTS}/{kernel}/{name}") as state:
            if (size := os.fstat(state.fileno()).st_size) > _STATE_BYTES:
                return {}  # a cell can make it any size, and what is not read is not safe to prune
            # The host never unpickles, and a pickle holds each chunk's name as plain text.
            needed.update(chunk.decode() for chunk in _CHUNK.findall(state.read(size) or b""))
    return {
        name: status.st_blocks * _BLOCK_BYTES
        for name, status in _files(scratch, kernel).items()
        if name not in needed and (name.endswith(".state") or _CHUNK.fullmatch(os.fsencode(name)))
    }


def _files(scratch: Path, kernel: str) -> dict[str, os.stat_result]:
    with nofollow.folder(scratch, f"{SNAPSHOTS}/{kernel}") as folder, os.scandir(folder) as found:
        return {each.name: each.stat() for each in found if each.is_file(follow_symlinks=False)}
