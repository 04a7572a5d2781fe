"""Take back what a session did to a repository, without losing anything that is there now."""

import contextlib
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from prime.core.events import FileChanges, GitEdits, Record, Saved
from prime.core.home import Home
from prime.core.text import counted
from prime.sessions.files.reverting import Edit, extend_chain
from prime.sessions.files.writing import write_files
from prime.sessions.git.backup import GitBackup
from prime.sessions.git.folder_tracker import FILE, OBJECTS, UNDER_WAY
from prime.sessions.git.repository import INDEX, STASH, GitFolder, State, commits_in
from prime.store.file_contents import FileContents
from prime_kernels import nofollow
from prime_kernels.git import GitError

Chains = dict[str, list[Edit]]  # by the name of a ref, a stash or a staged path

_BRANCHES = "refs/heads/"
# git does without these, and they may be damaged or name objects that have gone.
_DERIVED = [
    "objects/info/commit-graph",
    "objects/info/commit-graphs/commit-graph-chain",
    "objects/pack/multi-pack-index",
]


@dataclass
class RevertOutcome:
    """The outcome says what a rewind does to the repositories, or would do."""

    edits: dict[str, GitEdits] = field(default_factory=dict)  # by folder
    restored: list[str] = field(default_factory=list)  # each in words
    ahead: list[str] = field(default_factory=list)  # what was not moved back, each in words
    left: dict[str, str] = field(default_factory=dict)  # by folder, why it could not be restored


def own_git_edits(records: Iterable[Record], after: int) -> dict[str, Chains]:
    """Return what the session did to each of git's folders since an event."""
    edits: dict[str, Chains] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if isinstance(record.event, Saved) and record.number > after:
            for folder, changed in record.event.git.items():
                for name, edit in changed.items():
                    extend_chain(edits[folder][name], edit)
    return edits


def revert_repositories(
    edits: dict[str, Chains], workspace: Path, home: Home, *, move_head: bool, dry_run: bool
) -> RevertOutcome:
    """Take back the session's edits to each git folder, or with `dry_run` only describe that.

    A branch that has only gained commits, and a HEAD that has moved, go back only with `move_head`.
    """
    outcome = RevertOutcome()
    for name, own in sorted(edits.items()):  # a repository comes before its worktrees
        folder = GitFolder(Path(name), workspace)
        if "HEAD" in own and not own["HEAD"][0][0]:
            if (folder.path / "HEAD").exists():  # it may hold the only copy of someone's commits
                outcome.left[name] = "the session made it, and a rewind removes no repository"
            continue
        reverter = _Reverter(folder, GitBackup(home, folder.path), own, outcome, dry_run=dry_run)
        try:
            reverter.repair()
            reverter.restore_refs(move_head=move_head)
            reverter.restore_index()
            reverter.restore_operations(FileContents(home.file_copies))
        except (GitError, OSError) as error:
            outcome.left[name] = f"its history could not be restored: {error}"
    return outcome


class _Reverter:
    """The reverter takes back the edits to one git folder, and adds its results to the outcome."""

    def __init__(
        self,
        folder: GitFolder,
        backup: GitBackup,
        edits: Chains,
        outcome: RevertOutcome,
        *,
        dry_run: bool,
    ) -> None:
        self._folder = folder
        self._backup = backup
        # A name's later edits are taken back first.
        self._edits = [
            (name, (before, after))
            for name, chain in edits.items()
            for before, after in reversed(chain)
            if before != after
        ]
        self._names = {name for name, (before, _) in self._edits if before}
        self._now: State = {}
        self._outcome = outcome
        self._dry_run = dry_run
        self._is_head_back = True
        is_outermost = folder.path.name == ".git" and folder.workspace.is_relative_to(
            folder.path.parent
        )
        self._location_suffix = "" if is_outermost else f" in {folder.path}"

    def repair(self) -> None:
        """Bring back missing files and objects, so that git can read the repository."""
        folder = self._folder
        backup = self._backup
        if links := folder.links():
            raise GitError(f"{links[0]} is a link. Remove it, and rewind again")
        earlier: State = {name: before for name, (before, _) in self._edits if before}
        names = [name.removeprefix(FILE) for name in earlier if name.startswith(FILE)]
        is_made_anew = {OBJECTS, FILE + "config"} <= self._names
        names = [
            n for n in names if not (folder.path / n).exists() or (is_made_anew and n == "config")
        ]
        if OBJECTS in self._names or not folder.is_whole(commits_in(earlier)):
            if lacking := [name for name in backup.objects() if backup.differs(name)]:
                self._report_restored(counted(len(lacking), "file") + " of objects")
            names = lacking + names
        if self._dry_run or not self._edits:
            return
        for name in filter(backup.has, names):
            backup.restore(name)
        if not folder.is_of_worktree:
            for name in ("refs", "objects"):
                with nofollow.folder(Path("/"), folder.path.relative_to("/") / name, create=True):
                    pass
        if (head := earlier.get("HEAD")) and "HEAD" not in folder.read_refs():
            text = f"ref: {head}\n" if head.startswith("refs/") else f"{head}\n"
            nofollow.write(folder.path, "HEAD", text.encode())
        if OBJECTS in self._names:
            for name in _DERIVED:
                with (
                    contextlib.suppress(FileNotFoundError),
                    nofollow.folder(folder.path, Path(name).parent) as above,
                ):
                    os.unlink(Path(name).name, dir_fd=above)
        self._set_aside_if_unreadable("packed-refs", "for-each-ref")
        self._set_aside_if_unreadable("index", "ls-files")

    def restore_refs(self, *, move_head: bool) -> None:
        """Bring back stashes, HEAD and refs, and report those that stay where they are."""
        now = self._folder.read_refs()
        self._now = now
        for name, (before, after) in self._edits:
            current = now.get(name)
            if name.startswith(STASH) and before and current is None:
                self._restore_stash(name, before)
            elif name == "HEAD" and before and current != before:
                if not (after and current) or (move_head and current == after):
                    self._move(name, current, before)
                else:
                    description = f"HEAD is on {_short(current)}, and was on {_short(before)}"
                    self._report_unmoved(name, description, can_move=current == after)
            elif name.startswith("refs/") and before and current != before:
                self._restore_ref(name, (before, after), move_head=move_head)
            elif name == now.get("HEAD") and current and not before and "HEAD" not in self._names:
                self._is_head_back = False
                self._outcome.left[_short(name) + self._location_suffix] = (
                    "a branch's first commit stays"
                )

    def restore_index(self) -> None:
        """Take back each staged path that is as the session left it."""
        if not self._is_head_back:  # the old index would read as the reverse of the new commits
            return
        edits = [(name, edit) for name, edit in self._edits if name.startswith(INDEX)]
        self._now = self._folder.read_index() if edits else {}
        lines = []
        for name, (before, after) in edits:
            if (self._now.get(name) or None) == after:
                path = name.removeprefix(INDEX)
                digits = len((before or after or "").split()[1])
                lines.append(f"0 {'0' * digits} 0\t{path}\n")  # removes all of its stages
                lines += [f"{entry}\t{path}\n" for entry in (before or "").splitlines()]
                self._record_edit(name, after, before)
        if lines:
            self._run("update-index", "--index-info", stdin="".join(lines))
            self._report_restored("the index")

    def restore_operations(self, contents: FileContents) -> None:
        """End a merge or a rebase that the session began, or take up one that it ended."""
        if not self._is_head_back:
            return
        wanted: FileChanges = {}
        for name, (before, after) in self._edits:
            if not name.startswith(UNDER_WAY):
                continue
            path = name.removeprefix(UNDER_WAY)
            is_there = bool(wanted[path]) if path in wanted else (self._folder.path / path).exists()
            if is_there == bool(after):
                wanted[path] = before
                self._record_edit(name, after, before)
        if wanted:
            self._report_restored("the state of a merge or rebase")
            if not self._dry_run and (failed := write_files(self._folder.path, wanted, contents)):
                raise GitError(", ".join(f"{path}: {why}" for path, why in failed.items()))

    def _restore_ref(self, name: str, edit: tuple[str, str | None], *, move_head: bool) -> None:
        before, after = edit
        now = self._now
        current = self._now.get(name)
        if not current:
            self._move(name, None, before)
        elif name.startswith(_BRANCHES) and self._folder.is_ancestor(before, current):
            if move_head and current == after:
                self._move(name, current, before)
            else:
                count = self._folder.run("rev-list", "--count", f"{before}..{current}")
                new = counted(int(count), "commit")
                description = f"{_short(name)} is at {_short(current)}, {new} past {_short(before)}"
                self._report_unmoved(name, description, can_move=current == after)
        elif name.startswith("refs/remotes/"):
            return  # it says where the remote's branch is now
        elif current == after:
            self._move(name, current, before)
        else:  # the user has gone on from what the session left, so both are kept
            if name == now.get("HEAD"):
                self._is_head_back = False
            if (rescue_ref := f"{name}-{before[:7]}") not in now:
                self._move(rescue_ref, None, before)

    def _move(self, name: str, current: str | None, target: str) -> None:
        if target.startswith("refs/"):
            self._run("symbolic-ref", "-m", "prime: rewind", name, target)
        else:
            if current is None and name != "HEAD" and not self._dry_run:
                with contextlib.suppress(OSError):  # git refuses to replace a broken one
                    (self._folder.path / name).unlink()
            self._run("update-ref", "--no-deref", "-m", "prime: rewind", name, target)
        self._record_edit(name, current, target)
        self._report_restored(f"{_short(name)} at {_short(target)}")

    def _restore_stash(self, name: str, message: str) -> None:
        commit = name.removeprefix(STASH)
        self._run("update-ref", "--create-reflog", "-m", message, "refs/stash", commit)
        self._record_edit(name, None, message)
        self._report_restored(f"the stash “{message}”")

    def _set_aside_if_unreadable(self, name: str, command: str) -> None:
        file = self._folder.path / name
        if file.exists() and not self._folder.works(command):
            file.rename(f"{file}.broken-{secrets.token_hex(3)}")

    def _run(self, *words: str, stdin: str = "") -> None:
        if not self._dry_run:
            self._folder.run("-c", "user.name=Prime", "-c", "user.email=", *words, stdin=stdin)

    def _record_edit(self, name: str, before: str | None, after: str | None) -> None:
        """Add a change to the edits that the rewind will record."""
        done = self._outcome.edits.setdefault(str(self._folder.path), {})
        original = done[name][0] if name in done else before
        done[name] = original, after
        self._now[name] = after or ""

    def _report_restored(self, what: str) -> None:
        self._outcome.restored.append(what + self._location_suffix)

    def _report_unmoved(self, name: str, description: str, *, can_move: bool) -> None:
        """Report a ref that is not moved back."""
        if name in ("HEAD", self._now.get("HEAD")):
            self._is_head_back = False
        if can_move:
            self._outcome.ahead.append(description + self._location_suffix)
        else:
            reason = f"{description}, as someone else has moved it since"
            self._outcome.left[_short(name) + self._location_suffix] = reason


def _short(name: str) -> str:
    """Return a ref or a commit as git shows it."""
    return name.split("/", 2)[-1] if name.startswith("refs/") else name[:7]
