"""The log's way to say what is at a path.

An entry is "file MODE HASH", with "ignored" before the hash if git ignores the file, or "link
TARGET". Where no copy is kept, it is "ignored" or "untracked WHY". For a folder, those two stand
for all below it.
"""

from collections.abc import Iterable
from pathlib import Path

from prime.core.events import Record, Saved

IGNORED = "ignored"
UNKNOWN = "untracked someone else changed it before it could be saved"

Files = dict[str, str]


def file_entry(mode: int, key: str, *, ignored: bool = False) -> str:
    return f"file {mode & 0o777:o} {IGNORED} {key}" if ignored else f"file {mode & 0o777:o} {key}"


def content_key(entry: str | None) -> str | None:
    return entry.rpartition(" ")[2] if entry and entry.startswith("file ") else None


def mode_of(entry: str) -> int:
    return int(entry.split()[1], 8)


def is_ignored(entry: str | None) -> bool:
    return entry == IGNORED or bool(entry and content_key(entry) and f" {IGNORED} " in entry)


def plain(entry: str | None) -> str | None:
    """Return the entry as it would be if git did not ignore the file, for comparing two."""
    return entry.replace(f" {IGNORED} ", " ") if entry and content_key(entry) else entry


def why_no_copy(entry: str | None) -> str | None:
    if entry == IGNORED:
        return "it is ignored or installed, and no copy was kept"
    return entry.removeprefix("untracked ") if entry and entry.startswith("untracked ") else None


def files_after(records: Iterable[Record], workspace: Path) -> Files:
    """Return the files as they were on disk, so all records count, also those that were rewound."""
    files: dict[str, str | None] = {}
    for record in records:
        if isinstance(record.event, Saved) and record.event.workspace == str(workspace):
            files |= record.event.files
    return {path: entry for path, entry in files.items() if entry}


def project_files(records: Iterable[Record], workspace: Path) -> Files:
    """Return the files as `files_after` does, less those that git ignores."""
    files = files_after(records, workspace)
    return {path: entry for path, entry in files.items() if not is_ignored(entry)}


def content_keys(records: Iterable[Record]) -> set[str]:
    saves = [record.event for record in records if isinstance(record.event, Saved)]
    return {key for save in saves for entry in save.files.values() if (key := content_key(entry))}
