"""This module stores versions of workspace files by their hash, for all sessions."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

KEPT_BYTES = 4 * 1024**3
_BLOCK_BYTES = 4096  # allowed for each file on top of its size


class FileContents:
    """The store keeps each version once, and drops the least recently used past a size limit."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder
        self._tally = folder.with_suffix(".added")  # its length counts blocks since the last prune
        self._added = 0

    def put(self, data: bytes) -> str:
        """Store the data unless it is there already, and return its key."""
        key = hashlib.sha256(data).hexdigest()[:32]
        if not self.touch(key):
            self._write(key, data)
            self._added += len(data) + _BLOCK_BYTES
        return key

    def touch(self, key: str) -> bool:
        """Mark a version as recently used, and return whether it exists."""
        try:
            os.utime(f"{self._folder}/{key}")
        except FileNotFoundError:
            return False
        return True

    def size(self, key: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / key).stat().st_size
        return 0

    def get(self, key: str) -> bytes | None:
        """Return a version, or None if it was pruned or a crash kept it from reaching the disk."""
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
        """Drop the least recently used versions that exceed the limit, except those in `keep`.

        The folder is scanned only once a sixteenth of the limit has been added since the last scan.
        """
        if not self._added:
            return
        with self._tally.open("ab") as tally:
            tally.write(b"." * (self._added // _BLOCK_BYTES))
            self._added = 0
            if tally.tell() * _BLOCK_BYTES < KEPT_BYTES / 16:
                return
            tally.truncate(0)
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # another session prunes too
                stat = entry.stat()
                files.append((stat.st_mtime_ns, stat.st_size + _BLOCK_BYTES, entry.name))
        used = 0
        kept = set(keep)
        for _, size, key in sorted(files, reverse=True):
            if (used := used + size) > KEPT_BYTES and key not in kept:
                self.remove([key])

    def _write(self, key: str, data: bytes) -> None:
        """Write atomically like `replace_file`, avoiding pathlib, which is slow for small files."""
        draft = f"{self._folder}/.draft-{secrets.token_hex(8)}"
        try:
            with open(draft, "wb") as file:  # noqa: PTH123
                file.write(data)
            os.replace(draft, f"{self._folder}/{key}")  # noqa: PTH105
        except OSError as error:
            Path(draft).unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, str(self._folder)) from error
