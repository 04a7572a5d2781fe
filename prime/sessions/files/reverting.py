"""Work out what each file would be without the session's own edits, and with everyone else's."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from prime.core.events import FileChanges, Record, Rewound, Saved
from prime.sessions.files.entries import (
    UNKNOWN,
    content_key,
    file_entry,
    mode_of,
    plain,
    why_no_copy,
)
from prime.sessions.files.scanner import CACHES
from prime.sessions.files.writing import NO_LONGER_KEPT
from prime.store.file_contents import FileContents
from prime_kernels.git import GitError, git

Edit = tuple[str | None, str | None]  # a path's entry, before and after


class Conflict(Exception):
    """The session and someone else have changed a file, and the two cannot be merged."""


class NotKept(Exception):
    """A version of the file was never copied, or its copy has gone. The message says which."""


def own_edits(records: Iterable[Record], workspace: Path, after: int) -> dict[str, list[Edit]]:
    """Return what the session's cells and rewinds did to each path since an event, in order."""
    files: FileChanges = {}
    edits: dict[str, list[Edit]] = defaultdict(list)
    follows_rewind = False
    for record in records:
        event = record.event
        if isinstance(event, Saved) and event.workspace == str(workspace):
            own = {p: files.get(p) for p in event.files} if follows_rewind else event.replaced
            if record.number > after:
                for path, before in own.items():
                    extend_chain(edits[path], (plain(before), plain(event.files[path])))
            files |= event.files
        follows_rewind = isinstance(event, Rewound)
    return dict(edits)


def extend_chain(chain: list[Edit], edit: Edit) -> None:
    """Add an edit, and join it to the last if nobody else made a change between the two."""
    before, after = edit
    if chain and chain[-1][1] == before:
        before, _ = chain.pop()
    chain.append((before, after))


def revert(
    entry: str | None, edits: list[Edit], contents: FileContents, workspace: Path
) -> str | None:
    """Return a file's entry with the edits taken back, the last first.

    Raise `Conflict` if someone else's edits do not merge, and `NotKept` if a copy is missing.
    """
    entry = plain(entry)
    for before, after in reversed(edits):
        if after == UNKNOWN:
            raise Conflict
        if reason := why_no_copy(before) or why_no_copy(after):
            raise NotKept(reason)
        if entry == after:
            entry = before
        elif before not in (entry, after):
            entry = _merge(entry, after, before, contents, workspace)
    if (key := content_key(entry)) and not contents.touch(key):
        raise NotKept(NO_LONGER_KEPT)
    return entry


def _merge(
    ours: str | None, base: str | None, theirs: str | None, contents: FileContents, workspace: Path
) -> str:
    """Merge two versions of a file with their common base, and return the result's entry."""
    keys = [key for entry in (ours, base, theirs) if (key := content_key(entry))]
    if not (ours and base and theirs and len(keys) == 3):
        raise Conflict
    mode = mode_of(theirs if mode_of(ours) == mode_of(base) else ours)
    our_key, base_key, their_key = keys
    if base_key in (our_key, their_key):  # one side changed only the mode
        return file_entry(mode, their_key if base_key == our_key else our_key)
    with tempfile.TemporaryDirectory() as folder:
        for key in keys:
            if (content := contents.get(key)) is None:
                raise Conflict
            Path(folder, key).write_bytes(content)
        try:
            merged = git(workspace, "merge-file", "--stdout", *(f"{folder}/{key}" for key in keys))
        except GitError:  # the changes overlap, or the file is not text
            raise Conflict from None
    return file_entry(mode, contents.put(merged))


def has_changed_within(folder: Path, start: float, end: float) -> bool:
    """Say whether a folder that is not tracked was changed between two times."""

    def is_within(path: str) -> bool:
        with contextlib.suppress(OSError):
            return start <= os.lstat(path).st_ctime <= end
        return False

    if folder.is_symlink():
        return False
    for above, folders, files in os.walk(folder):
        has_new_cache = any(is_within(f"{above}/{name}") for name in CACHES.intersection(folders))
        folders[:] = set(folders) - CACHES
        if any(is_within(f"{above}/{name}") for name in files):
            return True
        if is_within(above) and not has_new_cache:  # something in it was removed
            return True
    return False
