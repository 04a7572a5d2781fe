"""Follow the repositories that cells can write, and note what the session did to each."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from prime.core.events import GitEdits
from prime.core.files import replace_file
from prime.core.home import Home
from prime.sessions.files.listing import Listing, Stamp, stamp_of
from prime.sessions.git.backup import Backup, expire_backups, is_object, is_small_file
from prime.sessions.git.repository import INDEX, STASH, GitFolder, State, commits_in
from prime_kernels.git import GitFolders
from prime_kernels.writes import Writes

COPIED_BYTES = 256 * 1024**2  # of objects, in one scan. The rest are hard links
FILE, OBJECTS = "file ", "objects"  # in a state: a small file that is kept, and whole objects
_WALKED = ("refs/", "reftable/", "logs/", "hooks/", "info/", "objects/", "lfs/objects/")
_OF_REFS = ("HEAD", "packed-refs", "refs/", "reftable/", "logs/refs/stash", "config", "commondir")
_NAMED = 5


class GitTracker:
    """Its state is also on disk, so that a cell which Prime did not outlive can be undone."""

    def __init__(self, workspace: Path, home: Home, state_file: Path) -> None:
        self._workspace = workspace
        self._home = home
        self._state_file = state_file
        self._roots: list[Path] = []
        self._search = GitFolders([])
        self._followed: dict[Path, _Follower] = {}
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            states = msgspec.json.decode(state_file.read_bytes(), type=dict[str, State])
            for path, state in states.items():
                self._follow(Path(path)).state = state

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

    def _follow(self, path: Path) -> "_Follower":
        if path not in self._followed:
            folder = GitFolder(path, self._workspace)
            self._followed[path] = _Follower(folder, Backup(self._home, path))
        return self._followed[path]


class _Follower:
    """Follows one of git's folders. It runs git only when a file there has changed."""

    def __init__(self, folder: GitFolder, backup: Backup) -> None:
        self.path = folder.path
        self.state: State = {}
        self.last: State = {}  # the state before it
        self._folder = folder
        self._backup = backup
        self._listings: dict[str, Listing] = {}
        self._by_cells: dict[str, Stamp] = {}  # small files whose version is not the user's

    def scan(self, writes: Writes, room: int, *, thorough: bool) -> int:
        """Bring `state` up to date. Returns the size of the new objects."""
        folder, is_first = self._folder, not self._listings
        wrote_more = self._wrote_more_than_index(writes)
        changes = self._changes(thorough=thorough or (wrote_more and not writes.unlogged))
        if not changes and not is_first:
            return 0
        size, lost_objects = self._keep_objects(changes, room)
        small = self._keep_small_files(changes, is_own=wrote_more)
        state = {name: value for name, value in (self.state | small).items() if value}
        if is_first:
            self._backup.expire(changes)
            state = {n: v for n, v in state.items() if not n.startswith(FILE) or n in small}
        reads_all = is_first or lost_objects or "HEAD" in changes
        if reads_all or any(name.startswith(_OF_REFS) for name in changes):
            state = {n: v for n, v in state.items() if n.startswith((INDEX, FILE, OBJECTS))}
            state |= folder.read_refs()
        if reads_all or "index" in changes:
            state = {n: v for n, v in state.items() if not n.startswith(INDEX)}
            state |= folder.read_index()
        if not self.state:
            state[OBJECTS] = "whole"
        elif (lost_objects or is_first) and not folder.is_of_worktree:
            is_whole = "overwritten" not in lost_objects and folder.is_whole(commits_in(self.state))
            state[OBJECTS] = "whole" if is_whole else "damaged"
        self.last, self.state = self.state, state
        return size

    def own(self, edits: GitEdits, writes: Writes) -> GitEdits:
        wrote_more = self._wrote_more_than_index(writes)
        is_damaged = OBJECTS in edits or "HEAD" in edits  # then the index cannot be read either
        wrote_index = writes.include(self._folder.path / "index") or (wrote_more and is_damaged)
        return {
            name: edit
            for name, edit in edits.items()
            if (wrote_index if name.startswith(INDEX) else wrote_more)
        }

    def _wrote_more_than_index(self, writes: Writes) -> bool:
        """Even `git status` writes the index, while the user may be committing."""
        folder = self._folder
        common = folder.path.parents[1] if folder.is_of_worktree else folder.path
        inside = (path for path in writes.paths if path.startswith(f"{common}/"))
        return writes.include(common) or any(
            not path.endswith(("/index", "/index.lock")) for path in inside
        )

    def losses(self, edits: GitEdits) -> Iterator[str]:
        """Name what these edits have put out of the user's reach."""
        if edits.get("HEAD", ("", ""))[1] is None:
            if commits_in(self.last) and not self._folder.is_of_worktree:
                yield "all of it"
            return
        for name, (before, after) in edits.items():
            if name.startswith(STASH) and not after:
                yield f"the stash “{before}”"
            elif name.startswith("refs/tags/") and before:
                yield f"the tag {name.removeprefix('refs/tags/')}"
            elif name.startswith("refs/heads/") and before:
                branch = name.removeprefix("refs/heads/")
                if not self._folder.is_reachable(before):
                    yield f"commits of {branch}" if after else f"the branch {branch}"
        if edits.get(OBJECTS, ("", ""))[1] == "damaged":
            yield "objects"
        if not self._has_index() and any(name.startswith(INDEX) for name in edits):
            yield "the index"

    def _has_index(self) -> bool:
        return os.path.exists(self._folder.path / "index") and self._folder.works("ls-files")

    def _changes(self, *, thorough: bool) -> dict[str, os.stat_result | None]:
        changes: dict[str, os.stat_result | None] = {}
        queue, walked = [""], set()
        for name in queue:
            if name not in self._listings:
                self._listings[name] = Listing(f"{self._folder.path}/{name}".rstrip("/"))
            listing = self._listings[name]
            try:
                # There can be thousands of loose objects, and git never rewrites one.
                is_loose = "objects/" in name and not name.endswith(("pack/", "info/"))
                listing.read_names()
                if listing.has_new_names or thorough or not is_loose:
                    changes |= {name + file: each for file, each in listing.read_changes().items()}
            except OSError:
                continue
            walked.add(name)
            below = (f"{name}{each}/" for each in listing.folders)
            queue += [each for each in below if each.startswith(_WALKED) or each == "lfs/"]
        for name in self._listings.keys() - walked:
            changes |= {name + file: None for file in self._listings[name].stamps}
            self._listings[name].stamps = {}
        return changes

    def _keep_objects(
        self, changes: dict[str, os.stat_result | None], room: int
    ) -> tuple[int, set[str]]:
        """Back up new objects. Returns their size, and the ways in which others were lost."""
        size, lost = 0, set()
        for name in filter(is_object, changes):
            if not (status := changes[name]):
                lost.add("removed")
            elif not self._backup.has(name):
                size += status.st_size
                self._backup.keep(name, may_link=size > room)
            elif self.state and self._backup.differs(name):
                lost.add("overwritten")
        return size, lost

    def _keep_small_files(
        self, changes: dict[str, os.stat_result | None], *, is_own: bool
    ) -> State:
        """Back them up, but keep the user's version of one that a cell has changed."""
        state = {}
        for name in filter(is_small_file, changes):
            status = changes[name]
            if not (status and stat.S_ISREG(status.st_mode)):
                state[FILE + name] = ""
                continue
            if is_own and not name.startswith("logs/") and self._backup.has(name):
                self._by_cells[name] = stamp_of(status)
            if self._by_cells.get(name) != stamp_of(status):
                self._backup.keep(name)
            is_replaced = name == "config" and self._backup.differs(name)
            state[FILE + name] = "replaced" if is_replaced else "kept"
        return state


def _listed(things: Iterable[str]) -> str:
    found = list(things)
    more = f" and {len(found) - _NAMED:,} more" if len(found) > _NAMED else ""
    return ", ".join(found[:_NAMED]) + more
