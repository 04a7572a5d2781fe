"""This module finds files by name in a tree. A repeated search costs one `stat` for each folder."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

MAX_FOLDERS = 10_000  # the shallowest are searched
CLOCK_NANOSECONDS = 20_000_000  # a file this new can change again and keep its time stamp
_DEPENDENCY_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_SEARCHED_IN_GIT_FOLDER = {"modules", "worktrees"}


def holds_dependencies(name: str, names_in_it: Iterable[str]) -> bool:
    """Return whether a folder holds installed packages or a cache, and not anyone's own work."""
    return name in ("node_modules", "__pycache__") or not _DEPENDENCY_MARKS.isdisjoint(names_in_it)


class FolderIndex:
    """The index finds the paths whose names match a pattern.

    It follows no link, and skips folders of dependencies.
    """

    def __init__(self, root: Path, pattern: str) -> None:
        self._root = str(root)
        self._matches = re.compile(pattern, re.I).fullmatch
        self._cache: dict[str, tuple[int, list[str], list[Path]]] = {}

    def find(self) -> list[Path]:
        found: list[Path] = []
        folders = [self._root]
        for folder in folders:
            try:
                below, matching = self._read(folder)
            except OSError:  # it has just gone, or it is closed to the user
                continue
            found += matching
            folders += below[: MAX_FOLDERS - len(folders)]
        return found

    def _read(self, folder: str) -> tuple[list[str], list[Path]]:
        """Return a folder's subfolders to search, and its entries that match."""
        changed = os.lstat(folder).st_ctime_ns
        if (cached := self._cache.get(folder)) and cached[0] == changed:
            return cached[1:]
        is_cacheable = time.time_ns() - changed > CLOCK_NANOSECONDS
        entries = {entry.name: entry for entry in os.scandir(folder)}
        if folder != self._root and holds_dependencies(folder.rpartition("/")[2], entries):
            entries = {}
        matching = [Path(folder, name) for name in entries if self._matches(name)]
        if {"HEAD", "objects"} <= entries.keys():
            entries = {name: entries[name] for name in _SEARCHED_IN_GIT_FOLDER & entries.keys()}
        below = [each.path for each in entries.values() if each.is_dir(follow_symlinks=False)]
        if is_cacheable:
            self._cache[folder] = changed, below, matching
        return below, matching
