"""An inventory lists all of a workspace's files. It is kept in the home and not in the log."""

import zlib
from collections.abc import Iterable
from typing import Any

import msgspec

from prime.core.home import Home
from prime.store.file_contents import FileContents

FORMAT = 1
_PIECE_FILES = 128  # on average


class _Index(msgspec.Struct, frozen=True):
    format: int
    pieces: Any = None  # the keys; a later format may have something else


class Inventories:
    """This class stores inventories in hashed pieces, so similar ones share most of their space."""

    def __init__(self, home: Home) -> None:
        self.contents = FileContents(home.inventories)

    def keep(self, files: dict[str, str]) -> str:
        """Store a list, and return its key."""
        pieces: list[dict[str, str]] = [{}]
        for path in sorted(files):
            # A cut depends on the path alone, so a new file moves none of the others.
            if zlib.crc32(path.encode()) % _PIECE_FILES == 0:
                pieces.append({})
            pieces[-1][path] = files[path]
        keys = [self.contents.put(msgspec.json.encode(piece)) for piece in pieces]
        key = self.contents.put(msgspec.json.encode(_Index(FORMAT, keys)))
        self.contents.prune()
        return key

    def read(self, key: str) -> dict[str, str]:
        """Return a list. If any of it has gone, the whole folder is given as having no copy."""
        pieces = [self._piece(piece) for piece in self._pieces_of(key)]
        if not pieces or None in pieces:
            return {".": "untracked the list of its files is no longer kept"}
        return {path: entry for piece in filter(None, pieces) for path, entry in piece.items()}

    def needs(self, keys: Iterable[str]) -> tuple[set[str], set[str]]:
        """Return the keys under which these lists are stored, and all the entries in them."""
        indexes = set(keys)
        pieces = {piece for key in indexes for piece in self._pieces_of(key)}
        entries = {entry for piece in pieces for entry in (self._piece(piece) or {}).values()}
        return indexes | pieces, entries

    def _pieces_of(self, key: str) -> list[str]:
        stored = self.contents.get(key)
        index = msgspec.json.decode(stored, type=_Index) if stored else None
        return list(index.pieces) if index and index.format == FORMAT else []

    def _piece(self, key: str) -> dict[str, str] | None:
        stored = self.contents.get(key)
        return msgspec.json.decode(stored, type=dict[str, str]) if stored else None
