"""This module turns what a process printed into plain text that is short enough for a model."""

import re
import secrets
from pathlib import Path
from typing import BinaryIO

END_BYTES = 256 * 1024  # of each end of an output, kept in memory
PEEK_BYTES = 4096
FILE_BYTES = 256 * 1024**2  # of one output, kept on disk
FOLDER_BYTES = 1024**3  # of all outputs in a folder; the oldest go first
_NEAR_CHARACTERS = 200  # how far a cut may move to reach the end of a line

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Drop colours and overwritten progress bars, and spell out other control characters."""
    lines = _ESCAPE.sub("", text).split("\n")
    shown = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", shown)


class OutputCapture:
    """A capture keeps both ends of one output in memory, and saves a long one to a file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0
        self._file: BinaryIO | None = None
        self._save_error: OSError | None = None

    def write(self, data: bytes) -> None:
        if self._size + len(data) > 2 * END_BYTES:
            self._save(data)
        self._size += len(data)
        free = END_BYTES - len(self._head)
        self._head += data[:free]
        self._tail += data[free:]
        del self._tail[:-END_BYTES]

    def end(self) -> str:
        """Return the last few kilobytes of the output so far."""
        return _text((self._head[-PEEK_BYTES:] + self._tail[-PEEK_BYTES:])[-PEEK_BYTES:])

    def finish(self, limit: int) -> str:
        """Return the output clipped to about `limit` characters, and where the rest is."""
        if self._size > 2 * END_BYTES:
            head = _text(self._head)
            tail = _text(self._tail)
        else:
            head = tail = _text(self._head + self._tail)
            if len(head) <= limit:
                return head
            self._save(b"")
        if self._file:
            self._file.close()
        head = head[: limit // 2]
        tail = tail[-(limit // 2) :]
        # Cut at a line's end where one is near: half a line reads as a wrong value.
        if "\n" in head[-_NEAR_CHARACTERS:]:
            head = head.rpartition("\n")[0]
        if "\n" in tail[:_NEAR_CHARACTERS].rstrip():
            tail = tail.partition("\n")[2]
        location = self._describe_location()
        return f"{head}\n[... clipped from {self._size:,} bytes; {location} ...]\n{tail}"

    def _describe_location(self) -> str:
        if self._save_error or not self._file:
            return f"the rest could not be saved: {self._save_error}"
        part = "all of it is" if self._size <= FILE_BYTES else f"the first {FILE_BYTES:,} are"
        return f"{part} in {self._file.name}"

    def _save(self, data: bytes) -> None:
        if self._save_error or self._size >= FILE_BYTES:
            return
        try:
            if not self._file:
                _delete_oldest(self._folder)
                self._file = (self._folder / f"{secrets.token_hex(4)}.txt").open("xb", buffering=0)
                self._file.write(self._head + self._tail)
            self._file.write(data[: FILE_BYTES - self._size])
        except OSError as error:
            self._save_error = error


def _text(data: bytearray) -> str:
    return plain(data.decode(errors="backslashreplace"))


def _delete_oldest(folder: Path) -> None:
    """Delete the oldest outputs until the folder has space for one more of the largest size."""
    files = {path: path.stat() for path in folder.iterdir()}
    used = FILE_BYTES
    for path in sorted(files, key=lambda path: -files[path].st_mtime):
        used += files[path].st_size
        if used > FOLDER_BYTES:
            path.unlink()
