"""A file is held read-only by a mount, which Linux drops when the host saves it by a rename."""

import os
from collections.abc import Iterable
from pathlib import Path

from prime_kernels import nofollow


class Guard:
    def __init__(self, frozen: Iterable[Path]) -> None:
        self._marks = {path: _mark(path) for path in frozen if os.path.isfile(path)}
        self._held: dict[Path, bytes | None] = {}

    @property
    def lapsed(self) -> list[Path]:
        return [path for path, mark in self._marks.items() if _mark(path) != mark]

    def hold(self) -> None:
        """Take the files as the host has just left them, while cells may be able to write them."""
        self._held = {path: _content(path) for path in self.lapsed}

    def restore(self) -> list[Path]:
        """Put back those that have changed since, and return them."""
        changed = [path for path, content in self._held.items() if _content(path) != content]
        for path in changed:
            if os.path.lexists(path):
                set_aside(path)
            if (content := self._held[path]) is not None:
                with path.open("xb") as file:
                    file.write(content)
        return changed


def set_aside(path: Path) -> None:
    path.rename(f"{path}.refused-{os.urandom(3).hex()}")


def _mark(path: Path) -> tuple[int, int] | None:
    return (path.lstat().st_ino, path.lstat().st_ctime_ns) if os.path.lexists(path) else None


def _content(path: Path) -> bytes | None:
    try:
        with nofollow.reader(path.parent, path.name) as file:
            return file.read()
    except OSError:  # gone, or no plain file
        return None
