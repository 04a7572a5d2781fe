"""Follow the repositories that cells can write, and note what the session did to each."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from prime.core.events import GitEdits
from prime.core.files import replace_file
from prime.core.home import Home
from prime.sessions.git.backup import GitBackup, expire_backups
from prime.sessions.git.folder_tracker import GitFolderTracker
from prime.sessions.git.repository import GitFolder, State, commits_in
from prime.store.file_contents import FileContents
from prime_kernels.git import GitFolders
from prime_kernels.writes import Writes

COPIED_BYTES = 256 * 1024**2  # of objects, in one scan. The rest are hard links
_NAMED = 5


class GitTracker:
    """Its state is also on disk, so that a cell which Prime did not outlive can be undone."""

    def __init__(self, workspace: Path, home: Home, state_file: Path) -> None:
        self._workspace = workspace
        self._home = home
        self._contents = FileContents(home.file_copies)
        self._state_file = state_file
        self._roots: list[Path] = []
        self._search = GitFolders([])
        self._followed: dict[Path, GitFolderTracker] = {}
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            states = msgspec.json.decode(state_file.read_bytes(), type=dict[str, State])
            for path, state in states.items():
                follower = self._follow(Path(path))
                follower.state, follower.theirs = state, dict(state)

    def scan(self, roots: list[Path], writes: Writes, *, thorough: bool) -> dict[str, GitEdits]:
        """Back up what is new below these folders, and return all changes by git's folder.

        Only a `thorough` scan is sure to notice an object that was overwritten in place.
        """
        is_first = not self._roots
        if roots != self._roots:
            expire_backups(self._home)
            self._roots, self._search = roots, GitFolders(roots)
        for path in self._search.find():
            if any(map(path.is_relative_to, roots)):
                self._follow(path)
        room, edits, is_changed = COPIED_BYTES, {}, is_first
        for path, each in sorted(self._followed.items()):
            before = each.state
            room -= each.scan(writes, room, thorough=thorough)
            is_changed |= each.state is not before
            if each.state is not before:
                pairs = {n: (before.get(n), each.state.get(n)) for n in before | each.state}
                edits[str(path)] = {n: pair for n, pair in pairs.items() if pair[0] != pair[1]}
        if is_changed:
            states = {str(path): each.state for path, each in self._followed.items()}
            self._state_file.parent.mkdir(exist_ok=True)
            replace_file(self._state_file, msgspec.json.encode(states))
        return edits

    def own(self, edits: dict[str, GitEdits], writes: Writes) -> dict[str, GitEdits]:
        """Return those of the edits that the session made."""
        found = {path: self._followed[Path(path)].own(each, writes) for path, each in edits.items()}
        return {path: own for path, own in found.items() if own}

    def losses(self, edits: dict[str, GitEdits]) -> Iterator[str]:
        """Name each repository that these edits have harmed, with what it has lost."""
        for path, own in edits.items():
            follower = self._followed[Path(path)]
            commits = {*commits_in(follower.last)}
            new = (
                each
                for each in self._followed.values()
                if not each.last and edits.get(str(each.path))
            )
            has_moved = any(commits <= {*commits_in(each.state)} for each in new)
            if not (has_moved and "HEAD" in own) and (lost := _listed(follower.losses(own))):
                yield f"History was lost in {path}: {lost}."

    def close(self) -> None:
        self._state_file.unlink(missing_ok=True)

    def _follow(self, path: Path) -> GitFolderTracker:
        if path not in self._followed:
            folder = GitFolder(path, self._workspace)
            self._followed[path] = GitFolderTracker(
                folder, GitBackup(self._home, path), self._contents
            )
        return self._followed[path]


def _listed(things: Iterable[str]) -> str:
    found = list(things)
    more = f" and {len(found) - _NAMED:,} more" if len(found) > _NAMED else ""
    return ", ".join(found[:_NAMED]) + more
