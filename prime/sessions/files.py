"""The workspace's files at each step. It neither runs git nor enters .git, and follows no link.

A file's entry is "file MODE HASH" or "link TARGET". What is left alone, with all below it, has
"ignored" or "untracked WHY".
"""

import itertools
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from prime.core.events import FileChanges, Record, Saved
from prime.core.home import Home
from prime.core.text import well_formed
from prime.store.contents import Contents
from prime_kernels import nofollow

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILE_BYTES = 16 * 1024**2
MAX_BYTES = 512 * 1024**2
MAX_FILES = 50_000
IGNORED = "ignored"
DERIVED = {".git", "node_modules", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_CLOCK_NANOSECONDS = 50_000_000  # a file this fresh can change again under the same time stamp

Files = dict[str, str]
_Rules = tuple[tuple[str, bytes], ...]  # each .gitignore on the way, after its folder


def files_after(records: Iterable[Record], workspace: Path) -> Files:
    """The files as they were on disk, so all records count, also those that were rewound."""
    files: dict[str, str | None] = {}
    for record in records:
        if isinstance(record.event, Saved) and record.event.workspace == str(workspace):
            files |= record.event.files
    return {path: entry for path, entry in files.items() if entry}


def content_key(entry: str | None) -> str | None:
    return entry.rpartition(" ")[2] if entry and entry.startswith("file ") else None


def content_keys(records: Iterable[Record]) -> set[str]:
    saves = [record.event for record in records if isinstance(record.event, Saved)]
    return {key for save in saves for entry in save.files.values() if (key := content_key(entry))}


class FileTracker:
    def __init__(self, workspace: Path, home: Home, past: Iterable[Record]) -> None:
        self.workspace, self.contents = workspace, Contents(home.data / "files")
        self.files = files_after(past, workspace)
        self._own = {str(path) for path in (home.data, home.cache)}
        self._read: dict[str, tuple[tuple[int, ...], str]] = {}  # entries, by the file's status
        self._specs: dict[bytes, GitIgnoreSpec] = {}
        self._verdicts: dict[tuple[_Rules, str], bool] = {}
        self._given_up = "it is a home folder" if Path.home().is_relative_to(workspace) else ""

    def scan(self) -> FileChanges:
        """What has changed since the last scan."""
        started, found = time.time_ns(), self._survey()
        now = {
            path: status if isinstance(status, str) else self._entry(path, status, started)
            for path, status in found.items()
        }
        changes: FileChanges = dict.fromkeys(self.files.keys() - now.keys())
        changes |= {path: entry for path, entry in now.items() if self.files.get(path) != entry}
        for path in changes:
            if key := content_key(self.files.get(path)):
                self.contents.touch(key)  # from now on, only this copy has it
        self.contents.prune()
        self.files = now
        return changes

    def saved(self) -> Saved:
        before, changes = self.files, self.scan()
        replaced = {path: before.get(path) for path in changes}
        return Saved(files=changes, workspace=str(self.workspace), replaced=replaced)

    def paths(self) -> list[str]:
        """Of the files that are not ignored, and of the first ones only if there are many."""
        found = itertools.islice(self._walk("", ()), MAX_FILES)
        return [path for path, status in found if status != IGNORED]

    def _survey(self) -> dict[str, os.stat_result | str]:
        found: dict[str, os.stat_result | str] = {}
        size = 0
        for path, status in () if self._given_up else self._walk("", ()):
            found[path] = status
            size += 0 if isinstance(status, str) else status.st_size
            if len(found) > MAX_FILES or size > MAX_BYTES:
                self._given_up = f"it has over {MAX_FILES:,} files or {MAX_BYTES // 1024**2} MiB"
                break
        return {".": f"untracked {self._given_up}"} if self._given_up else found

    def _walk(self, folder: str, rules: _Rules) -> Iterator[tuple[str, os.stat_result | str]]:
        try:
            entries = {entry.name: entry for entry in os.scandir(self.workspace / folder)}
            if ".gitignore" in entries and entries[".gitignore"].is_file(follow_symlinks=False):
                rules = (*rules, (folder, self._read_bytes(f"{folder}.gitignore")))
        except OSError as error:
            yield folder[:-1] or ".", f"untracked {error.strerror}"
            return
        if folder and ("pyvenv.cfg" in entries or folder.count("/") > 100):
            yield folder[:-1], IGNORED
            return
        for name, entry in entries.items():
            path, is_folder = folder + name, entry.is_dir(follow_symlinks=False)
            if not name.isascii() and name != well_formed(name):
                continue  # the log cannot name it, so a rewind never touches it
            derived = name in DERIVED or entry.path in self._own
            if derived or (rules and self._ignores(rules, path + "/" * is_folder)):
                yield path, IGNORED
            elif is_folder:
                yield from self._walk(f"{path}/", rules)
            else:
                try:
                    status = entry.stat(follow_symlinks=False)
                except OSError:  # it has just gone
                    continue
                large = status.st_size > MAX_FILE_BYTES
                yield (
                    path,
                    f"untracked it is over {MAX_FILE_BYTES // 1024**2} MiB" if large else status,
                )

    def _ignores(self, rules: _Rules, path: str) -> bool:
        if (rules, path) not in self._verdicts:
            from pathspec import GitIgnoreSpec

            verdict = False
            for folder, text in rules:
                if text not in self._specs:
                    lines = text.decode("utf-8-sig", "replace").splitlines()
                    self._specs[text] = GitIgnoreSpec.from_lines(filter(_is_pattern, lines))
                found = self._specs[text].check_file(path.removeprefix(folder)).include
                verdict = verdict if found is None else found
            self._verdicts[rules, path] = verdict
        return self._verdicts[rules, path]

    def _entry(self, path: str, status: os.stat_result, now: int) -> str:
        mark = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
        if (known := self._read.get(path)) and known[0] == mark:
            return known[1]
        if not (stat.S_ISLNK(status.st_mode) or stat.S_ISREG(status.st_mode)):
            return IGNORED
        try:
            if stat.S_ISLNK(status.st_mode):
                return f"link {well_formed(str((self.workspace / path).readlink()))}"
            key = self.contents.put(self._read_bytes(path))
        except OSError as error:
            return f"untracked {error.strerror}"
        entry = f"file {status.st_mode & 0o777:o} {key}"
        if now - status.st_ctime_ns > _CLOCK_NANOSECONDS:
            self._read[path] = mark, entry
        return entry

    def _read_bytes(self, path: str) -> bytes:
        with nofollow.reader(self.workspace, path) as file:
            return file.read(MAX_FILE_BYTES + 1) or b""


def _is_pattern(line: str) -> bool:
    """git passes over a line that is not a pattern, where pathspec raises."""
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
