"""One folder's files with their time stamps, read again as cheaply as can be done."""

import functools
import operator
import os
import time

from prime_kernels.folders import CLOCK_NANOSECONDS

Stamp = tuple[int, int, int]
stamp_of = operator.attrgetter("st_ctime_ns", "st_mtime_ns", "st_size")


def is_settled(status: os.stat_result, now: int) -> bool:
    """Say whether another change to the file would give it another stamp."""
    return abs(now - status.st_ctime_ns) > CLOCK_NANOSECONDS


def read_in(folder: int, name: str, most: int) -> bytes:
    """Read a file in an open folder. It follows no link, and does not wait on a pipe."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        content = b""
        while len(content) < most and (more := os.read(descriptor, most - len(content))):
            content += more
        return content
    finally:
        os.close(descriptor)


class FolderListing:
    """Remembers a folder, and says which of its files have changed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.files: list[str] = []  # links and all else that is no folder count too
        self.folders: list[str] = []
        self.stamps: dict[str, Stamp | None] = {}  # None for a file that was too fresh to trust
        self.has_new_names = True  # whether names may have changed since the files were looked at
        self._listed: Stamp | None = None

    def read_names(self) -> None:
        """Bring `files` and `folders` up to date."""
        now, status = time.time_ns(), os.lstat(self.path)
        if stamp_of(status) == self._listed:
            return
        entries = [*os.scandir(self.path)]
        self.folders = [each.name for each in entries if each.is_dir(follow_symlinks=False)]
        self.files = [each.name for each in entries if not each.is_dir(follow_symlinks=False)]
        self._listed = stamp_of(status) if is_settled(status, now) else None
        self.has_new_names = True

    def read_changes(self) -> dict[str, os.stat_result | None]:
        """Return the status of each file that may have changed, or None for one that has gone."""
        now = time.time_ns()
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        look = functools.partial(os.lstat, dir_fd=descriptor)
        try:
            # This line is most of a step's time in a large workspace.
            found = dict(zip(self.files, map(look, self.files), strict=True))
        except FileNotFoundError:
            self.read_names()
            found = {name: status for name in self.files if (status := _look(name, descriptor))}
        finally:
            os.close(descriptor)
        self.has_new_names = False
        if [*map(stamp_of, found.values())] == [*self.stamps.values()] and (
            found.keys() == self.stamps.keys()
        ):
            return {}
        changes: dict[str, os.stat_result | None] = dict.fromkeys(self.stamps.keys() - found.keys())
        changes |= {n: each for n, each in found.items() if stamp_of(each) != self.stamps.get(n)}
        self.stamps = {
            name: stamp_of(each) if is_settled(each, now) else None for name, each in found.items()
        }
        return changes


def _look(name: str, folder: int) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
