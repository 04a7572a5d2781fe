"""Versions of workspace files, by their hash, for all sessions. The longest unused go first."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

KEPT_BYTES = 4 * 1024**3


class FileContents:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder
        self._tally = folder.with_suffix(".added")  # its length counts blocks since the last prune
        self._added = 0

    def put(self, data: bytes) -> str:
        key = hashlib.sha256(data).hexdigest()[:32]
        if not self.touch(key):
            self._write(key, data)
            self._added += len(data) + 4096
        return key

    def touch(self, key: str) -> bool:
        """Mark a version as in use, if it is there."""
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

    def _write(self, key: str, data: bytes) -> None:
        """Do as `replace_file` does, without the paths that take most of a small file's time."""
        draft = f"{self._folder}/.draft-{secrets.token_hex(8)}"
        try:
            with open(draft, "wb") as file:  # noqa: PTH123
                file.write(data)
            os.replace(draft, f"{self._folder}/{key}")  # noqa: PTH105
        except OSError as error:
            Path(draft).unlink(missing_ok=True)
            raise OSError(error.errno, error.strerror, str(self._folder)) from error
