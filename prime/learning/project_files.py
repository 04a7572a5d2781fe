"""A project's instructions, skills, notes and roles count as the user's, unless a cell wrote them.

What a cell writes there stays on disk, and becomes a proposed change. Until the user approves it,
Prime reads the version from before. A version is known by its content, so it does not pass for
the user's in a clone, a worktree or a fork either.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prime.agent.instructions import MAX_BYTES
from prime.core.events import Event, Learned
from prime.learning.wording import headline
from prime.store.changes import Change, Changes
from prime_kernels import nofollow
from prime_kernels.folders import FolderIndex
from prime_kernels.writes import Writes
from prime_skills.shelf import FOLDERS

PROJECT_FILE = "file"  # the kind of such a change
_SHELVES = {
    ".prime": FOLDERS.values(),
    ".agents": ["skills"],
    ".claude": ["skills", "agents"],
}
_COPY_SECONDS = 3600  # within which one cell may have written the same in several places
_SOUGHT = r"AGENTS\.md|CLAUDE\.md|\.prime|\.agents|\.claude"


def approved_content(
    changes: Changes, file: Path, content: bytes, tell: Callable[[str], None]
) -> bytes | None:
    """Return what a file counts as holding: its content, an earlier version, or nothing."""
    if not (change := _unapproved(changes, content)):
        return content
    if str(file) != change.place and file.lstat().st_ctime < change.time - _COPY_SECONDS:
        return content  # it is older, so the cell's is the copy
    if change.status == "proposed":
        tell(f"A cell's version of {file} does not count until: prime changes approve {change.id}")
    return next(iter(changes.files(change.id)[0].values()))


def _unapproved(changes: Changes, content: bytes) -> Change | None:
    found = changes.latest(kind=PROJECT_FILE, origin=_digest(content))
    own = [change for change in found if change.action != "undo"]
    # An undo of an undo leaves the first one undone, and the content approved again.
    is_approved = any(each.status == "applied" for each in own) or (
        len(found) > len(own) and (len(found) - len(own)) % 2 == 0
    )
    return None if is_approved or not own else own[0]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


class ProjectFileWatcher:
    """Proposes a change for each such file that a session's cells have written."""

    def __init__(self, changes: Changes, workspace: Path, session: str) -> None:
        self._changes = changes
        self._workspace = workspace
        self._session = session
        self._indexes: dict[Path, FolderIndex] = {}
        self._seen: dict[Path, tuple[tuple[int, int], bytes]] = {}
        self._theirs: set[bytes] = set()  # contents that the user, or nobody here, has written

    def review(self, writes: Writes, granted: Sequence[Path]) -> list[Event]:
        made = []
        for file in [file for root in (self._workspace, *granted) for file in self._files(root)]:
            try:
                status, target = file.stat(), file.resolve()
                stamp, before = self._seen.get(file, (None, None))
                if stamp == (stamp := (status.st_ino, status.st_ctime_ns)):
                    continue
                with nofollow.reader(target.parent, target.name) as opened:
                    content = opened.read(MAX_BYTES + 1) or b""
            except (OSError, RuntimeError):  # then Prime cannot read it as instructions either
                continue
            self._seen[file] = stamp, content
            if not (writes.include(file) or writes.include(target)):
                self._theirs.add(content)
            elif content not in self._theirs and content != before:
                made += self._propose(file, before, content)
        return [Learned(change.id, headline(change), change.place) for change in made]

    def _files(self, root: Path) -> Iterator[Path]:
        for found in self._indexes.setdefault(root, FolderIndex(root, _SOUGHT)).find():
            if found.name not in _SHELVES:
                yield found
            for shelf in _SHELVES.get(found.name, ()):
                for pattern in ("*.[mM][dD]", "*/[sS][kK][iI][lL][lL].[mM][dD]"):
                    yield from (found / shelf).glob(pattern)

    def _propose(self, file: Path, before: bytes | None, content: bytes) -> list[Change]:
        changes = self._changes
        known = changes.latest(kind=PROJECT_FILE, origin=_digest(content))
        is_settled = known and not _unapproved(changes, content)
        if not content.strip() or is_settled or any(each.status == "proposed" for each in known):
            return []
        approved = before and approved_content(changes, file, before, lambda _: None)
        for earlier in changes.latest(place=str(file), status="proposed"):
            changes.update(earlier.id, status="declined")  # this one has taken its place
        change = changes.begin(
            "A cell wrote it. It is in your folder, and Prime heeds it once you approve.",
            "It would give standing instructions.",
            waits=True,
            action="update" if approved else "create",
            kind=PROJECT_FILE,
            name=os.fsencode(os.path.relpath(file, self._workspace)).decode(errors="replace"),
            scope="project",
            place=os.fsencode(file).decode(errors="replace"),
            origin=_digest(content),
            by="agent",
            session=self._session,
        )
        changes.add(change, {change.name: approved or None}, {change.name: content})
        return [change]
