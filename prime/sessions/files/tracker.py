"""Keep a copy of each version of the workspace's files, and note who made each change."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

import msgspec

from prime.core.events import FileChanges, Saved
from prime.core.files import replace_file
from prime.core.home import Home
from prime.core.text import well_formed
from prime.sessions.files.entries import (
    IGNORED,
    UNKNOWN,
    Files,
    content_key,
    file_entry,
    is_ignored,
    plain,
)
from prime.sessions.files.listing import Stamp, is_settled, stamp_of
from prime.sessions.files.scanner import Changes, Scanner
from prime.store.contents import Contents
from prime_kernels import nofollow
from prime_kernels.writes import Writes

MAX_FILE_BYTES = 64 * 1024**2
MAX_BYTES = 1024**3  # that one scan copies, the smallest files first
MAX_IGNORED_BYTES = 256 * 1024**2  # of those
_WORTH_REMEMBERING = 200  # files, from which the next session is spared reading them again

_Hashes = dict[str, tuple[Stamp, str]]  # by path: the content's key, while the file has that stamp


class FileTracker:
    """Compares the workspace with `files`, which is how the session's log last saw it."""

    def __init__(self, workspace: Path, home: Home, files: Files) -> None:
        self.workspace = workspace
        self.files = files
        self.contents = Contents(home.file_copies)
        self._scanner = Scanner(workspace, [home.data, home.cache])
        self._hashes_file = home.cache / "scans" / hashlib.sha256(bytes(workspace)).hexdigest()[:24]
        self._hashes: _Hashes = {}
        self._uncopied: dict[str, Stamp] = {}
        self._left_alone: Files | None = None  # None before the first scan

    def changes(self, written: Collection[str] | None = None) -> Changes:
        return self._scanner.scan(written)

    def save(self, found: Changes, writes: Writes) -> list[Saved]:
        """Copy what has changed, and return the events that say so."""
        is_first = self._left_alone is None
        gone = self.files if self._left_alone is None else self._left_alone
        self._hashes = self._read_hashes() if is_first else {}
        entries: FileChanges = dict.fromkeys([*gone, *found.files])
        entries |= found.left_alone
        uncopied = dict(self._uncopied)
        entries |= self._copy(found)
        self._left_alone = found.left_alone
        if is_first and len(self._hashes) >= _WORTH_REMEMBERING:
            self._hashes_file.parent.mkdir(exist_ok=True)
            replace_file(self._hashes_file, msgspec.msgpack.encode(self._hashes))
        changed: FileChanges = {}
        own: FileChanges = {}
        mixed: FileChanges = {}
        for path, entry in entries.items():
            before, status = self.files.get(path), found.files.get(path)
            is_rewritten = status and uncopied.get(path, stamp_of(status)) != stamp_of(status)
            if entry == before and not is_rewritten:
                continue
            changed[path] = entry
            is_out_of_sight = not entry and any(
                str(above) in found.left_alone for above in PurePosixPath(path).parents
            )
            if plain(entry) == plain(before) and not is_rewritten:
                continue
            if writes.include(full := f"{self.workspace}/{path}") and not is_out_of_sight:
                if not (status and writes.precede(full, status.st_ctime_ns)):
                    own[path] = before
                elif writes.names(full):
                    mixed[path] = before
        self._accept(changed)
        folder = str(self.workspace)
        events = [
            Saved(files=_as_text(files), workspace=folder, replaced=_as_text(replaced))
            for files, replaced in ((dict.fromkeys(mixed, UNKNOWN), mixed), (changed, own))
        ]
        return [event for event in events if event.files]

    def save_again(self, paths: list[str], writes: Writes) -> list[Saved]:
        """Save files that Prime itself has changed since the last scan."""
        found = Changes({path: (self.workspace / path).lstat() for path in paths})
        found.ignored = {path for path in paths if is_ignored(self.files.get(path))}
        found.left_alone = self._left_alone or {}
        return self.save(found, writes)

    def look(self, path: str) -> str | None:
        """Return the entry of one path as it is now, with a copy kept. A folder has none."""
        try:
            with nofollow.folder(self.workspace, PurePosixPath(path).parent) as folder:
                status = os.lstat(PurePosixPath(path).name, dir_fd=folder)
        except OSError:
            return None
        return None if stat.S_ISDIR(status.st_mode) else self._entry(path, status, MAX_BYTES)

    def _accept(self, changed: FileChanges) -> None:
        for path, entry in changed.items():
            if key := content_key(self.files.pop(path, None)):
                self.contents.touch(key)  # from now on, only this copy has it
            if entry:
                self.files[path] = entry
        self.contents.prune(keep=map(content_key, self.files.values()))

    def _copy(self, found: Changes) -> Files:
        entries: Files = {}
        room = {"project": MAX_BYTES, "ignored": MAX_IGNORED_BYTES}
        present = [(status.st_size, path) for path, status in found.files.items() if status]
        for size, path in sorted(present):
            status, ignored = found.files[path], path in found.ignored
            assert status
            kind = "ignored" if ignored else "project"
            entries[path] = self._entry(path, status, room[kind], ignored=ignored)
            if content_key(entries[path]):
                room[kind] -= size
                self._uncopied.pop(path, None)
            elif stat.S_ISREG(status.st_mode):
                self._uncopied[path] = stamp_of(status)
        return entries

    def _entry(self, path: str, status: os.stat_result, room: int, *, ignored: bool = False) -> str:
        if path != well_formed(path):  # the log cannot hold it
            return "untracked its name is not UTF-8"
        try:
            if stat.S_ISLNK(status.st_mode):
                return f"link {well_formed(str((self.workspace / path).readlink()))}"
            if not stat.S_ISREG(status.st_mode):
                return IGNORED
            if status.st_size <= min(room, MAX_FILE_BYTES):
                return file_entry(status.st_mode, self._key(path, status), ignored=ignored)
        except OSError as error:
            return f"untracked {error.strerror}"
        if ignored:
            return IGNORED
        if status.st_size > MAX_FILE_BYTES:
            return f"untracked it is over {MAX_FILE_BYTES // 1024**2} MiB"
        return f"untracked smaller files took the {MAX_BYTES // 1024**2:,} MiB that are copied"

    def _key(self, path: str, status: os.stat_result) -> str:
        stamp, key = self._hashes.get(path, (None, ""))
        if stamp != stamp_of(status) or not self.contents.touch(key):
            now = time.time_ns()
            with nofollow.reader(self.workspace, path) as file:
                key = self.contents.put(file.read(status.st_size + 1) or b"")
            if is_settled(status, now):
                self._hashes[path] = stamp_of(status), key
        return key

    def _read_hashes(self) -> _Hashes:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # it is only a cache
            return msgspec.msgpack.decode(self._hashes_file.read_bytes(), type=_Hashes)
        return {}


def _as_text(entries: Mapping[str, str | None]) -> FileChanges:
    return {well_formed(path): entry for path, entry in entries.items()}
