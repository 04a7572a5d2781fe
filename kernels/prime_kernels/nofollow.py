"""Reach files in folders that cells can write. A link anywhere on the way is an OSError.

A check before the open would not do: a cell can swap a folder for a link at any moment.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import BinaryIO


@contextlib.contextmanager
def folder(root: Path, below: str | PurePath, *, create: bool = False) -> Iterator[int]:
    """A descriptor, for the `dir_fd` of other calls. `root` is one that no cell can replace."""
    flags = os.O_RDONLY | os.O_DIRECTORY
    descriptor = os.open(root, flags)
    try:
        for name in PurePath(below).parts:
            if name in ("..", "/"):
                raise PermissionError(f"{below} leads out of {root}")
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            above = descriptor
            descriptor = os.open(name, flags | os.O_NOFOLLOW, dir_fd=above)
            os.close(above)
        yield descriptor
    finally:
        os.close(descriptor)


def reader(root: Path, below: str | PurePath) -> BinaryIO:
    """Nor does it wait on a pipe."""
    path, flags = PurePath(below), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with folder(root, path.parent) as parent:
        return open(path.name, "rb", opener=lambda name, _: os.open(name, flags, dir_fd=parent))
