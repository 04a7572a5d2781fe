"""Versions of workspace files, by their hash, for all sessions. The longest unused go first."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from prime.core.files import replace_file

KEPT_BYTES = 4 * 1024**3


class Contents:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder
        self._tally = folder.with_suffix(".added")  # its length counts blocks since the last prune
        self._added = 0

    def put(self, data: bytes) -> str:
        key = hashlib.sha256(data).hexdigest()[:32]
        if not self.touch(key):
            replace_file(self._folder / key, data)
            self._added += len(data) + 4096
        return key

    def touch(self, key: str) -> bool:
        """Mark a version as in use, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._folder / key)
            return True
        return False

    def size(self, key: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / key).stat().st_size
        return 0

    def get(self, key: str) -> bytes | None:
        """None if it was pruned, or a power cut came before it reached the disk."""
        with contextlib.suppress(FileNotFoundError):
            data = (self._folder / key).read_bytes()
            if hashlib.sha256(data).hexdigest().startswith(key):
                return data
            self.remove([key])
        return None

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)

    def prune(self, keep: Iterable[str | None] = ()) -> None:
        """Drop the longest unused, but none to `keep`, once a sixteenth of the limit is added."""
        if not self._added:
            return
        with self._tally.open("ab") as tally:
            tally.write(b"." * (self._added // 4096))
            self._added = 0
            if tally.tell() * 4096 < KEPT_BYTES / 16:
                return
            tally.truncate(0)
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # another session prunes too
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size + 4096, entry.name))
        used, kept = 0, set(keep)
        for _, size, key in sorted(files, reverse=True):
            if (used := used + size) > KEPT_BYTES and key not in kept:
                self.remove([key])
