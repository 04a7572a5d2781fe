"""These functions open files in folders that cells can write, and raise OSError at any link.

A check before the open would not do: a cell can swap a folder for a link at any moment.
"""

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import BinaryIO

_FICLONE = 0x40049409  # Linux's ioctl that makes two files share their blocks


@contextlib.contextmanager
def folder(root: Path, below: str | PurePath, *, create: bool = False) -> Iterator[int]:
    """Open a folder below `root`, and yield its descriptor for the `dir_fd` of other calls.

    `root` must be a folder that no cell can replace.
    """
    names = PurePath(below).parts
    # A folder on the way, such as /home, may be one that the user can enter and not list.
    traverse_only = getattr(os, "O_PATH", os.O_RDONLY)
    descriptor = os.open(root, os.O_DIRECTORY | (traverse_only if names else os.O_RDONLY))
    try:
        for depth, name in enumerate(names, 1):
            flags = os.O_DIRECTORY | (traverse_only if depth < len(names) else os.O_RDONLY)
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
    """Open a file below `root` for reading, without blocking if it is a pipe."""
    path = PurePath(below)
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with folder(root, path.parent) as parent:
        return open(path.name, "rb", opener=lambda name, _: os.open(name, flags, dir_fd=parent))


def write(root: Path, below: str | PurePath, content: bytes, mode: int = 0o666) -> None:
    """Write a file below `root`, replacing any file, link or folder of that name."""
    path = PurePath(below)
    with folder(root, path.parent, create=True) as parent:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(path.name, dir_fd=parent).st_mode):
                shutil.rmtree(path.name, dir_fd=parent)
            else:
                os.unlink(path.name, dir_fd=parent)

        def opener(name: str, flags: int) -> int:
            return os.open(name, flags, mode, dir_fd=parent)

        with open(path.name, "xb", opener=opener) as file:
            file.write(content)


def copy(root: Path, below: str | PurePath, target: Path) -> None:
    """Copy a plain file with its mode. Where the file system can, the two share their blocks."""
    with reader(root, below) as source, target.open("xb") as file:
        os.fchmod(file.fileno(), os.fstat(source.fileno()).st_mode & 0o777)
        try:
            fcntl.ioctl(file, _FICLONE, source.fileno())
        except OSError:
            shutil.copyfileobj(source, file)


def copy_tree(root: Path, target: Path, start: str = "") -> None:
    """Copy the folder `start` below `root`, with links as links, and no pipe or device."""
    for above, folders, files, parent_fd in os.fwalk(root / start):
        below = Path(above).relative_to(root / start)
        (target / below).mkdir(exist_ok=True)
        for name in (*folders, *files):
            with contextlib.suppress(FileNotFoundError):  # a job has just removed it
                mode = os.lstat(name, dir_fd=parent_fd).st_mode
                if stat.S_ISLNK(mode):
                    (target / below / name).symlink_to(os.readlink(name, dir_fd=parent_fd))
                elif stat.S_ISREG(mode):
                    copy(root, start / below / name, target / below / name)
