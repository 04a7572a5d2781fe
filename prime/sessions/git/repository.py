"""Read and change one of git's own folders through git itself.

Its state is a flat mapping. "HEAD" and each ref map to their targets, "stash ID" to its message,
and "index PATH" to the index's lines for that path.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from prime_kernels.git import GitError, git

State = dict[str, str]
STASH = "stash "
INDEX = "index "


@dataclass(frozen=True)
class GitFolder:
    """A git folder is a repository's `.git`, or the folder in it of a worktree or a submodule."""

    path: Path
    workspace: Path  # no program from this folder is run, as cells can write there

    @property
    def is_of_worktree(self) -> bool:
        """Say whether it has only a HEAD and an index, and shares the rest."""
        return self.path.parent.name == "worktrees"

    def run(self, *words: str, stdin: str = "") -> str:
        """Run a git command on this folder, and return its output."""
        options = [f"--git-dir={self.path}", "--work-tree=/", "-c", "core.quotePath=true"]
        return git(self.workspace, *options, *words, stdin=stdin.encode()).decode(errors="replace")

    def works(self, *words: str, stdin: str = "") -> bool:
        """Say whether a git command succeeds."""
        try:
            self.run(*words, stdin=stdin)
        except GitError:
            return False
        return True

    def read_refs(self) -> State:
        """Return HEAD, the refs and the stashes. What git cannot read is left out."""
        state = {}
        for words in (["symbolic-ref", "HEAD"], ["rev-parse", "--verify", "HEAD"]):
            with contextlib.suppress(GitError):
                state["HEAD"] = self.run(*words).strip()
                break
        if self.is_of_worktree:
            return state
        with contextlib.suppress(GitError):
            listing = self.run("for-each-ref", "--format=%(refname) %(objectname) %(symref)")
            rows = (line.split(" ") for line in listing.split("\n")[:-1])
            state |= {name: target for name, target, symbolic in rows if not symbolic}
        if state.pop("refs/stash", None):
            with contextlib.suppress(GitError):
                words = ["log", "-g", "--no-show-signature", "--format=%H %gs", "refs/stash", "--"]
                stashes = (line.partition(" ") for line in self.run(*words).split("\n")[-2::-1])
                state |= {STASH + commit: message for commit, _, message in stashes}
        return state

    def read_index(self) -> State:
        state: State = {}
        with contextlib.suppress(GitError):
            for line in self.run("ls-files", "--stage", "--full-name").split("\n")[:-1]:
                entry, _, path = line.partition("\t")
                state[INDEX + path] = f"{state.get(INDEX + path, '')}\n{entry}".lstrip()
        return state

    def is_whole(self, commits: list[str]) -> bool:
        """Say whether every object is there that these commits, the refs and the index need."""
        tips = "".join(f"{commit}\n" for commit in commits)
        words = ["rev-list", "--quiet", "--objects", "--missing=allow-promisor", "--stdin", "--all"]
        return self.works(*words, "--indexed-objects", stdin=tips)

    def is_ancestor(self, commit: str, descendant: str) -> bool:
        return self.works("merge-base", "--is-ancestor", commit, descendant)

    def merge_base(self, first: str, second: str) -> str:
        """Return the last commit that the two have in common, or nothing."""
        with contextlib.suppress(GitError):
            return self.run("merge-base", first, second).strip()
        return ""

    def is_reachable(self, commit: str) -> bool:
        """Say whether any ref leads to the commit."""
        with contextlib.suppress(GitError):
            return not self.run("rev-list", "-1", commit, "--not", "--all", "--")
        return False

    def links(self) -> list[Path]:
        """Return the links by which git could be led to write outside of the repository."""
        found = [self.path] if self.path.resolve() != self.path else []
        for above, folders, files in os.walk(self.path):
            found += [Path(above, n) for n in (*folders, *files) if Path(above, n).is_symlink()]
            if above == str(self.path):
                folders[:] = {"refs", "logs", "reftable"}.intersection(folders)
        return [path for path in found if path.name != "hooks"]


def commits_in(state: State) -> list[str]:
    """Return the commits at which HEAD, the refs and the stashes point."""
    targets = [target for name, target in state.items() if name.startswith(("refs/", "HEAD"))]
    stashes = [name.removeprefix(STASH) for name in state if name.startswith(STASH)]
    return [target for target in targets if not target.startswith("refs/")] + stashes
