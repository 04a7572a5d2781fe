"""An entry is the string with which the log describes what is at a path.

An entry is "file MODE HASH", with "ignored" before the hash if git ignores the file, or "link
TARGET". Where no copy is kept, it is "ignored" or "untracked WHY". For a folder, those two stand
for all below it.
"""

from collections.abc import Iterable
from pathlib import Path

from prime.core.events import Record, Saved
from prime.core.home import Home
from prime.sessions.files.inventory import Inventories
from prime.store.file_contents import FileContents

IGNORED = "ignored"
UNKNOWN = "untracked someone else changed it before it could be saved"

Files = dict[str, str]  # entries by path


def file_entry(mode: int, key: str, *, ignored: bool = False) -> str:
    """Return the entry of a regular file whose content is stored under `key`."""
    return f"file {mode & 0o777:o} {IGNORED} {key}" if ignored else f"file {mode & 0o777:o} {key}"


def content_key(entry: str | None) -> str | None:
    """Return the key of the entry's stored content, or None if no content is stored."""
    return entry.rpartition(" ")[2] if entry and entry.startswith("file ") else None


def mode_of(entry: str) -> int:
    return int(entry.split()[1], 8)


def is_ignored(entry: str | None) -> bool:
    return entry == IGNORED or bool(entry and content_key(entry) and f" {IGNORED} " in entry)


def plain(entry: str | None) -> str | None:
    """Return the entry as it would be if git did not ignore the file, for comparing two."""
    return entry.replace(f" {IGNORED} ", " ") if entry and content_key(entry) else entry


def is_shown(before: str | None, after: str | None) -> bool:
    """Say whether a change belongs in a diff, which leaves out the files that git ignores."""
    return any(entry and not is_ignored(entry) for entry in (before, after))


def why_no_copy(entry: str | None) -> str | None:
    """Return why no copy of the entry was kept, or None if nothing is missing."""
    if entry == IGNORED:
        return "it is ignored or installed, and no copy was kept"
    return entry.removeprefix("untracked ") if entry and entry.startswith("untracked ") else None


def files_after(records: Iterable[Record], workspace: Path, home: Home) -> Files:
    """Return the files as they were on disk, so all records count, also those that were rewound."""
    files: dict[str, str | None] = {}
    for record in records:
        if isinstance(saved := record.event, Saved) and saved.workspace == str(workspace):
            if saved.inventory:
                files = {**Inventories(home).read(saved.inventory)}
            files |= saved.files
    return {path: entry for path, entry in files.items() if entry}


def project_files(records: Iterable[Record], workspace: Path, home: Home) -> Files:
    """Return the files as `files_after` does, less those that git ignores."""
    files = files_after(records, workspace, home)
    return {path: entry for path, entry in files.items() if not is_ignored(entry)}


def remove_copies(removed: Iterable[Record], others: Iterable[Record], home: Home) -> None:
    """Delete the copies and inventories that only the `removed` events need."""
    inventories = Inventories(home)
    lists, copies = _keys_in_use(removed, inventories)
    if lists or copies:
        other_lists, other_copies = _keys_in_use(others, inventories)
        inventories.contents.remove(lists - other_lists)
        FileContents(home.file_copies).remove(copies - other_copies)


def _keys_in_use(records: Iterable[Record], inventories: Inventories) -> tuple[set[str], set[str]]:
    """Return the keys of the inventories and of the file copies that the records refer to."""
    logged: set[str | None] = set()
    keys: set[str | None] = set()
    for saved in (record.event for record in records if isinstance(record.event, Saved)):
        logged.update(saved.files.values())
        keys.add(saved.inventory)
    lists, listed = inventories.needs(filter(None, keys))
    return lists, {key for entry in logged | listed if (key := content_key(entry))}
