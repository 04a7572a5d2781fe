"""This module sets aside what cells wrote where git or Prime would later run it unsandboxed.

A mount holds most such files read-only. This covers the rest: files that do not exist yet, files
whose mount Linux dropped when the user saved them anew, and repositories that cells make.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from prime_kernels import nofollow
from prime_kernels.git import GitError, Setting, format_settings, git, parse_setting
from prime_kernels.writes import Writes

_MAX_BYTES = 1024**2  # of a file's content, which is kept to be put back
_CONFIGS = ("config", "config.worktree")
# What `git init`, `clone`, `remote` and `branch` write. None of it names a program.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|worktree"
    r"|precomposeunicode|autocrlf|eol|safecrlf|quotepath|sparsecheckout(cone)?)|index\.sparse"
    r"|extensions\.\w+|user\.(name|email)|init\.defaultbranch|(commit|tag)\.gpgsign|gc\.auto"
    r"|remote\..+\.(url|pushurl|fetch|push|tagopt|mirror|promisor|partialclonefilter)"
    r"|branch\..+\.(remote|pushremote|merge|rebase|description)|submodule\.(.+\.)?(url|active)"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|fetch\.prune|(advice|color)\..+"
    r"|lfs\.(repositoryformatversion|.+\.access)"
)

_Stamp = tuple[int, int] | None
_Key = tuple[int | Path, str]  # a repository's files go by its inode, so that it can be moved


class _Version(NamedTuple):
    """A version is the state of a guarded file at one moment."""

    stamp: _Stamp = None
    mode: int = 0o666
    content: bytes | None = None  # None if there is no plain file


class HookGuard:
    """The guard remembers each guarded file as the user left it, and undoes what cells do to it."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._files: set[Path] = set()
        self._mounted: dict[Path, _Stamp] = {}  # as they were when the sandbox started
        self._exposed: set[Path] = set()  # no mount protects them from some sandbox that runs
        self._accepted: dict[_Key, _Version] = {}
        self._template_hooks: set[bytes | None] = set()

    @property
    def has_lost_mount(self) -> bool:
        """Return whether the newest sandbox has lost a mount, or lacks one for a new file."""
        return any(_stamp(path) != stamp for path, stamp in self._mounted.items())

    def watch(self, files: Iterable[Path], template_hooks: Iterable[Path]) -> None:
        """Guard these files for a new sandbox, which has mounted those that exist.

        `template_hooks` are the user's own, which `git init` copies into each new repository.
        """
        self._template_hooks = {_read(hook).content for hook in template_hooks} - {None}
        self._mounted = {path: _stamp(path) for path in files}
        self._files |= self._mounted.keys()
        self._exposed |= {path for path, stamp in self._mounted.items() if not stamp}
        for path in self._mounted:
            self._accepted.setdefault((path, ""), _read(path))

    def forget_old_sandboxes(self) -> None:
        """Count as exposed only the files that the newest sandbox does not protect."""
        self._exposed = {
            path for path, stamp in self._mounted.items() if not stamp or stamp != _stamp(path)
        }

    def sweep(self, writes: Writes, git_folders: Iterable[Path]) -> Iterator[str]:
        """Undo the cells' changes and accept everyone else's. Yield a notice for each undone."""
        for key, path in self._guarded(git_folders):
            accepted = self._accepted.get(key, _Version())
            if _stamp(path) == accepted.stamp:
                continue
            is_exposed = path in self._exposed or path not in self._files
            # A hard link gets a write past the log, so the time alone is enough here.
            if writes.names(path) or (writes.ran and is_exposed):
                yield from self._undo(path, accepted)
            self._exposed.add(path)
            self._accepted[key] = _read(path)

    def _guarded(self, git_folders: Iterable[Path]) -> Iterator[tuple[_Key, Path]]:
        yield from (((path, ""), path) for path in self._files)
        for folder in git_folders:
            with contextlib.suppress(OSError):  # it has just gone, or has no hooks
                inode = folder.stat().st_ino
                for name in _CONFIGS:
                    if folder / name not in self._files:
                        yield (inode, name), folder / name
                if (folder / "hooks").is_symlink():
                    yield (inode, "hooks"), folder / "hooks"
                for hook in (folder / "hooks").iterdir():
                    if "." not in hook.name:  # git runs neither a sample nor what is set aside
                        yield (inode, f"hooks/{hook.name}"), hook

    def _undo(self, path: Path, accepted: _Version) -> Iterator[str]:
        """Rename a changed file aside and restore the accepted one, unless it is harmless."""
        found = _read(path)
        content = accepted.content
        if not found.stamp and path not in self._files:
            return
        if path.name in _CONFIGS and found.content is not None:
            now = self._settings(found.content)
            before = self._settings(content or b"")
            kept = [each for each in now if each in before or _is_harmless(each)]
            if kept == now:
                return
            content = format_settings(kept)
        elif found.content in self._template_hooks or (
            content and (found.mode, found.content) == (accepted.mode, accepted.content)
        ):
            return
        aside = f"{path.name}.refused-{os.urandom(3).hex()}"
        try:
            with (
                contextlib.suppress(FileNotFoundError),
                nofollow.folder(Path("/"), path.parent.relative_to("/")) as folder,
            ):
                os.fchmod(folder, os.fstat(folder).st_mode | 0o700)  # a cell may have closed it
                os.rename(path.name, aside, src_dir_fd=folder, dst_dir_fd=folder)
            if content is not None:
                nofollow.write(Path("/"), path.relative_to("/"), content, accepted.mode)
        except OSError as error:
            yield f"{path} changed while a cell ran, and stays so: {error.strerror}. Check it."
        else:
            yield (
                f"{path} changed while a cell ran, and takes effect outside the sandbox. "
                f"The new version was set aside as {aside}. If it is yours, rename it back."
            )

    def _settings(self, content: bytes) -> list[Setting]:
        try:
            listing = git(self._workspace, "config", "--file=-", "--null", "--list", stdin=content)
        except GitError:  # git would run nothing from it either
            return []
        return [parse_setting(entry) for entry in os.fsdecode(listing).split("\0")[:-1]]


def _is_harmless(setting: Setting) -> bool:
    name, value = setting
    return bool(_HARMLESS.fullmatch(name)) and "::" not in (value or "")  # as in ext::command


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _read(path: Path) -> _Version:
    stamp = _stamp(path)
    with contextlib.suppress(OSError), nofollow.reader(path.parent, path.name) as file:
        content = file.read(_MAX_BYTES + 1) or b""
        if len(content) <= _MAX_BYTES:
            return _Version(stamp, os.fstat(file.fileno()).st_mode & 0o777, content)
    return _Version(stamp)
