"""This module stores byte streams as chunks named by hash, so what is unchanged costs no write."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Union

Chunk = Union[str, bytes]  # a hash, or the bytes themselves if they are few

CHUNK_BYTES = 1024**2
STREAM_BYTES = 1024**3
FILE_OVERHEAD_BYTES = 4096  # about what a file takes on disk beyond its content
_INLINE_BYTES = 256


class TooLarge(Exception):
    """A value's pickle is over the size limit."""


class Folder:
    """A folder holds the chunks and snapshot files of one kernel."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.written = 0  # bytes of disk, since the owner last set it

    def has(self, chunks: Iterable[Chunk]) -> bool:
        return all(isinstance(chunk, bytes) or (self.path / chunk).exists() for chunk in chunks)

    def put(self, name: str, data: Any) -> None:
        """Write a file atomically, unless one of that name exists."""
        if (self.path / name).exists():
            return
        draft = self.path / "draft"
        draft.unlink(missing_ok=True)  # a save that was cut short may have left one
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)
        self.written += len(data) + FILE_OVERHEAD_BYTES

    def stream(self, chunks: list[Chunk]) -> io.BufferedReader:
        """Return the chunks as one stream, which reads each only when it is reached."""
        parts = (
            chunk if isinstance(chunk, bytes) else (self.path / chunk).read_bytes()
            for chunk in chunks
        )
        return io.BufferedReader(_Joined(parts))


class Writer:
    """A writer is a file that cuts a pickle into chunks. With no folder it only hashes them."""

    def __init__(self, folder: Folder | None, limit: int | None = None) -> None:
        self._folder = folder
        self._limit = limit or STREAM_BYTES
        self._chunks: list[Chunk] = []
        self._pending = bytearray()
        self.size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.size += len(view)
        if self.size > self._limit:
            raise TooLarge(f"it is over {self._limit / 1024**3:g} GiB")
        if len(view) < CHUNK_BYTES:
            self._pending += view
        if len(view) >= CHUNK_BYTES or len(self._pending) >= CHUNK_BYTES:
            self._flush()
        if len(view) >= CHUNK_BYTES:  # chunked from its own start, so that it can move unchanged
            for start in range(0, len(view), CHUNK_BYTES):
                self._add(view[start : start + CHUNK_BYTES])

    def take(self) -> list[Chunk]:
        """Return the chunks that were written since the last call."""
        self._flush()
        chunks = self._chunks
        self._chunks = []
        self.size = 0
        return chunks

    def _flush(self) -> None:
        if self._pending:
            self._add(self._pending)
            self._pending = bytearray()

    def _add(self, data: Any) -> None:
        if len(data) <= _INLINE_BYTES:
            self._chunks.append(bytes(data))
            return
        name = hashlib.sha256(data).hexdigest()
        self._chunks.append(name)
        if self._folder:
            self._folder.put(name, data)


class _Joined(io.RawIOBase):
    """This stream reads a sequence of byte strings, one after another."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        self._parts = iter(parts)
        self._part = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._part.readinto(buffer):
            return count
        self._part = io.BytesIO(next(self._parts, b""))
        return self._part.readinto(buffer)
