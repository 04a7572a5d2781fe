"""Write earlier versions of files to a folder that cells can write, following no link."""

import contextlib
import errno
import functools
import os
import secrets
import stat
from pathlib import Path, PurePosixPath

from prime.core.events import FileChanges
from prime.sessions.files.entries import content_key, mode_of, why_no_copy
from prime.store.file_contents import FileContents
from prime_kernels import nofollow

NO_LONGER_KEPT = "that version is no longer kept"


def write_files(folder: Path, entries: FileChanges, contents: FileContents) -> dict[str, str]:
    """Write or remove each file. Return the paths that failed, each with the reason."""
    failed = {}
    for path, entry in sorted(entries.items(), key=lambda item: bool(item[1])):
        key = content_key(entry)
        content = contents.get(key) if key else b""
        try:
            if not entry:
                _remove(folder, PurePosixPath(path))
            elif content is None or why_no_copy(entry):
                failed[path] = why_no_copy(entry) or NO_LONGER_KEPT
            else:
                _write(folder, PurePosixPath(path), entry, content)
        except OSError as error:
            in_the_way = error.errno in (errno.ENOTDIR, errno.ELOOP, errno.ENOTEMPTY)
            failed[path] = "something else is in its way" if in_the_way else error.strerror or ""
    return failed


def _remove(root: Path, path: PurePosixPath) -> None:
    with contextlib.suppress(FileNotFoundError), nofollow.folder(root, path.parent) as parent_fd:
        os.unlink(path.name, dir_fd=parent_fd)
    with contextlib.suppress(OSError):  # up to the first folder that holds something
        for folder in path.parents[:-1]:
            with nofollow.folder(root, folder.parent) as parent_fd:
                os.rmdir(folder.name, dir_fd=parent_fd)


def _write(root: Path, path: PurePosixPath, entry: str, content: bytes) -> None:
    with nofollow.folder(root, path.parent, create=True) as parent_fd:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(path.name, dir_fd=parent_fd).st_mode):
                for _, folders, _, above in os.fwalk(path.name, topdown=False, dir_fd=parent_fd):
                    for name in folders:
                        os.rmdir(name, dir_fd=above)
                # This fails, as it should, if a file is left in the folder.
                os.rmdir(path.name, dir_fd=parent_fd)
        draft = f".prime-{secrets.token_hex(4)}"
        if content_key(entry):
            with open(draft, "xb", opener=functools.partial(os.open, dir_fd=parent_fd)) as file:
                os.fchmod(file.fileno(), mode_of(entry))
                file.write(content)
        else:
            os.symlink(entry.removeprefix("link "), draft, dir_fd=parent_fd)
        os.replace(draft, path.name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
