"""Back up a repository's objects and small files in Prime's home, for all sessions to share."""

import contextlib
import filecmp
import hashlib
import itertools
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Collection, Container, Iterable
from pathlib import Path

import msgspec

from prime.core.files import replace_file
from prime.core.home import Home
from prime.sessions.files.listing import read_in
from prime_kernels import nofollow
from prime_kernels.sandbox.repository import COPIED_PACK_BYTES

KEPT_SECONDS = 90 * 86400  # after an object has left the repository, or the last session there
is_object = re.compile(
    r"(objects/(\w\w|pack)|lfs/objects/\w\w/\w\w)/(?!tmp|multi)\w[^/]*"
).fullmatch
# Refs and the index are not among them. An old copy of those could undo the user's later work.
is_small_file = re.compile(
    r"config(\.worktree)?|description|shallow|gitdir|commondir|locked|objects/info/alternates"
    r"|(hooks|info|logs)/(?!refs/stash$).*(?<!\.lock)"
).fullmatch
_ROOT = Path("/")
_SMALL_BYTES = 1024**2  # up to which finding a file again takes longer than copying it


class GitBackup:
    """The backup holds each file under the path that it has in git's folder."""

    def __init__(self, home: Home, git_folder: Path) -> None:
        self._source = git_folder.relative_to(_ROOT)
        self._folder = home.git_backups / hashlib.sha256(bytes(git_folder)).hexdigest()[:24]

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self._folder}/{name}")

    def keep(self, names: Iterable[str], *, may_link: Container[str] = ()) -> None:
        """Back up the files. Hard-link those in `may_link`, which costs no time and no space."""
        for above, group in itertools.groupby(names, os.path.dirname):
            (self._folder / above).mkdir(parents=True, exist_ok=True)
            with (
                contextlib.suppress(FileNotFoundError),
                nofollow.folder(_ROOT, self._source / above) as folder,
            ):
                for name in group:
                    # If it has gone, git has just packed it, and the pack is kept instead.
                    with contextlib.suppress(FileNotFoundError):
                        self._keep(name, folder, may_link=name in may_link)

    def _keep(self, name: str, folder: int, *, may_link: bool) -> None:
        source = name.rpartition("/")[2]
        copy = f"{self._folder}/{name}"
        status = os.lstat(source, dir_fd=folder)
        if not stat.S_ISREG(status.st_mode):
            return
        if may_link or (status.st_size > COPIED_PACK_BYTES and is_object(name)):
            with contextlib.suppress(OSError):  # as on another file system
                os.link(source, copy, src_dir_fd=folder, follow_symlinks=False)
                if stat.S_ISLNK(os.lstat(copy).st_mode):  # a cell has just swapped it
                    Path(copy).unlink()
                return
        draft = Path(f"{self._folder}/.draft-{secrets.token_hex(4)}")
        try:
            if status.st_size > _SMALL_BYTES:
                nofollow.copy(_ROOT, self._source / name, draft)
            else:
                draft.write_bytes(read_in(folder, source, _SMALL_BYTES))
                draft.chmod(status.st_mode & 0o777)
            os.replace(draft, copy)  # noqa: PTH105
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def differs(self, name: str) -> bool:
        """Say whether the repository lacks a file that is kept here, or has other bytes."""
        copy = self._folder / name
        source = _ROOT / self._source / name
        if not source.is_file():
            return True
        return not (copy.samefile(source) or filecmp.cmp(copy, source, shallow=False))

    def restore(self, name: str) -> None:
        """Copy a file back into the repository, replacing any that is there."""
        path = self._source / name
        with nofollow.folder(_ROOT, path.parent, create=True) as folder:
            draft = f"tmp_prime_{secrets.token_hex(4)}"
            with (
                (self._folder / name).open("rb") as copy,
                open(draft, "xb", opener=lambda n, f: os.open(n, f, dir_fd=folder)) as file,
            ):
                os.fchmod(file.fileno(), os.fstat(copy.fileno()).st_mode & 0o777)
                shutil.copyfileobj(copy, file)
            os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)

    def objects(self) -> list[str]:
        """Return the names of the backed-up object files, with the packs' indexes last."""
        start = len(str(self._folder)) + 1
        names = (
            f"{above}/{file}"[start:] for above, _, files in os.walk(self._folder) for file in files
        )
        return sorted(filter(is_object, names), key=lambda name: name.endswith(".idx"))

    def expire(self, present: Collection[str]) -> None:
        """Drop the objects that have been missing from the repository for `KEPT_SECONDS`."""
        record = self._folder / "gone.json"
        now = time.time()
        known: dict[str, float] = {}
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            known = msgspec.json.decode(record.read_bytes(), type=dict[str, float])
        gone = {name: known.get(name, now) for name in self.objects() if name not in present}
        for name, since in gone.items():
            if now - since > KEPT_SECONDS:
                (self._folder / name).unlink(missing_ok=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        replace_file(record, msgspec.json.encode(gone))


def expire_backups(home: Home) -> None:
    """Drop the backups of repositories in which no session has worked for long."""
    for record in home.git_backups.glob("*/gone.json"):
        with contextlib.suppress(FileNotFoundError):  # another session does this too
            if time.time() - record.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(record.parent, ignore_errors=True)
