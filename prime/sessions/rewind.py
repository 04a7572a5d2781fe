"""Take a session back to a step: its conversation with its variables, its files, or both."""

import time
from pathlib import Path, PurePosixPath

import msgspec

from prime.agent.history import effective
from prime.agent.state import AgentState
from prime.core.errors import UsageError
from prime.core.events import FileChanges, Record, Rewound, Saved
from prime.core.home import Home
from prime.sessions.files.entries import UNKNOWN, files_after, plain, why_no_copy
from prime.sessions.files.reverting import Conflict, NotKept, has_changed_within, own_edits, revert
from prime.sessions.files.tracker import FileTracker
from prime.sessions.files.writing import write_files
from prime.sessions.git.reverting import RevertOutcome, own_git_edits, revert_repositories
from prime.sessions.snapshots import have_variables_expired, paused_expiry
from prime.store.log import SessionLog


class RewindPlan(msgspec.Struct, frozen=True):
    """The plan says what a rewind or a fork does, or would do."""

    session: str
    step: int
    restored: list[str]
    removed: list[str]
    left: dict[str, str]  # files that cannot be taken back, each with the reason
    exact: bool  # whether all that the session did since that step is taken back
    merged: list[str] = []  # those restored files that keep someone else's later edits
    conflicts: list[str] = []  # files that someone else has changed too, and that do not merge
    git_restored: list[str] = []  # history that is brought back, in words
    git_ahead: list[str] = []  # where HEAD and branches stay, unless they are to be moved
    variables_expired: bool = False  # whether the snapshot of that step is no longer kept


def is_saved_exactly(past: list[Record]) -> bool:
    """Say whether the variables were saved just as the last cell left them."""
    state = AgentState()
    exact = False
    for record in effective(past):
        state.apply(event := record.event)
        if isinstance(event, Saved) and not (event.files or event.git or event.inventory):
            exact = event.exact
    return exact and not (state.unsaved or state.pending)


class Rewinder:
    """The rewinder takes back a session's own edits, and keeps those of everyone else."""

    def __init__(self, session: str, workspace: Path, home: Home, records: list[Record]) -> None:
        self._session = session
        self._workspace = workspace
        self._home = home
        self._records = records
        self._tracker = FileTracker(workspace, home, {})

    def preview(self, rewound: Rewound) -> RewindPlan:
        """Return what the rewind would do, without changing the workspace or the log."""
        plan, _ = self._plan_files(rewound, self._current_entries(rewound))
        return _with_git(plan, self._revert_git(rewound, dry_run=True))

    def rewind(self, log: SessionLog, rewound: Rewound) -> RewindPlan:
        """Record the rewind and restore the files. Raise on conflicts, unless told how to act."""
        present = self._current_entries(rewound)
        plan, wanted = self._plan_files(rewound, present)
        if plan.conflicts and not rewound.conflicts:
            raise UsageError(
                f"Nothing was rewound, as both the session and someone else have changed "
                f"{', '.join(plan.conflicts)}. Give --conflicts keep to leave that as it is, "
                "or --conflicts overwrite to restore it. An undo brings back what is overwritten."
            )
        # First the log, so that an undo has the present files and a crash can be recovered from.
        log.append(Saved(files=present, workspace=str(self._workspace)), rewound)
        if rewound.to < len(self._records):
            log.update(status="rewound")
        return self._apply(log, rewound, plan, present, wanted)

    def finish(self, log: SessionLog) -> None:
        """Complete a rewind that is the last event in the log, as after a crash."""
        if self._records and isinstance(rewound := self._records[-1].event, Rewound):
            logged = files_after(self._records, self._workspace, self._home)
            present = {path: logged.get(path) for path in self._current_entries(rewound)}
            plan, wanted = self._plan_files(rewound, present)
            self._apply(log, rewound, plan, present, wanted)

    def _current_entries(self, rewound: Rewound) -> FileChanges:
        """Return the current entry of each path that the rewind covers."""
        edits = own_edits(self._records, self._workspace, _files_target(rewound))
        return {path: self._tracker.look(path) for path in edits if _is_chosen(path, rewound)}

    def _plan_files(self, rewound: Rewound, present: FileChanges) -> tuple[RewindPlan, FileChanges]:
        """Return the plan, and the entry that each file which must change is to have."""
        edits = own_edits(self._records, self._workspace, _files_target(rewound))
        wanted: FileChanges = {}
        left = self._untracked_changes(rewound)
        logged = files_after(self._records, self._workspace, self._home)
        merged = []
        conflicts = []
        for path, now in sorted(present.items()):
            original = edits[path][0][0]
            try:
                entry = revert(now, edits[path], self._tracker.contents, self._workspace)
            except NotKept as error:
                if original or now or path in logged:
                    left[path] = str(error)
                continue
            except Conflict:
                if plain(now) == original:
                    continue
                conflicts.append(path)
                if rewound.conflicts != "overwrite" or why_no_copy(now) or why_no_copy(original):
                    left[path] = "someone else has changed it too"
                    continue
                entry = original
            if entry != plain(now) and UNKNOWN not in (entry, now):
                wanted[path] = entry
                if entry != original:
                    merged.append(path)
        restored = [path for path, entry in wanted.items() if entry]
        removed = [path for path, entry in wanted.items() if not entry]
        keeps_variables = rewound.to >= len(self._records)
        exact = not left and (keeps_variables or is_saved_exactly(self._records[: rewound.to]))
        with paused_expiry(self._home):
            past = self._records[: rewound.to]
            expired = not keeps_variables and have_variables_expired(self._home, past)
        plan = RewindPlan(
            self._session,
            rewound.step,
            restored=restored,
            removed=removed,
            left=left,
            exact=exact and not expired,
            merged=merged,
            conflicts=conflicts,
            variables_expired=expired,
        )
        return plan, wanted

    def _untracked_changes(self, rewound: Rewound) -> dict[str, str]:
        """Return the uncopied folders that changed while the session ran, each with the reason."""
        since = self._records[_files_target(rewound) :]
        saves = [(r.time, r.event) for r in since if isinstance(r.event, Saved)]
        if any(each.variables and each.workspace != str(self._workspace) for _, each in saves):
            return {".": "its files were not tracked at every step since"}
        cell_times = [moment for moment, each in saves if each.variables]
        start = self._records[_files_target(rewound) - 1].time if since else time.time()
        return {
            path: reason
            for path, entry in files_after(self._records, self._workspace, self._home).items()
            if cell_times and (reason := why_no_copy(entry)) and _is_chosen(path, rewound)
            if has_changed_within(self._workspace / path, start, cell_times[-1])
        }

    def _revert_git(self, rewound: Rewound, *, dry_run: bool) -> RevertOutcome:
        edits = {} if rewound.paths else own_git_edits(self._records, _files_target(rewound))
        return revert_repositories(
            edits, self._workspace, self._home, move_head=rewound.moves_head, dry_run=dry_run
        )

    def _apply(
        self,
        log: SessionLog,
        rewound: Rewound,
        plan: RewindPlan,
        present: FileChanges,
        wanted: FileChanges,
    ) -> RewindPlan:
        now = {path: plain(self._tracker.look(path)) for path in wanted}
        due = {path: entry for path, entry in wanted.items() if now[path] == plain(present[path])}
        failed = {p: "it changed meanwhile" for p in wanted if p not in due and now[p] != wanted[p]}
        failed |= write_files(self._workspace, due, self._tracker.contents)
        git = self._revert_git(rewound, dry_run=False)
        done = {path: entry for path, entry in wanted.items() if path not in failed}
        log.append(Saved(files=done, workspace=str(self._workspace), git=git.edits))
        plan = msgspec.structs.replace(
            plan,
            restored=[path for path in plan.restored if path in done],
            removed=[path for path in plan.removed if path in done],
            left=plan.left | failed,
            exact=plan.exact and not failed,
        )
        return _with_git(plan, git)


def _with_git(plan: RewindPlan, git: RevertOutcome) -> RewindPlan:
    return msgspec.structs.replace(
        plan,
        left=plan.left | git.left,
        exact=plan.exact and not git.left,
        git_restored=git.restored,
        git_ahead=git.ahead,
    )


def _files_target(rewound: Rewound) -> int:
    """Return the number of the event to which the files go back."""
    return rewound.to if rewound.files_to is None else rewound.files_to


def _is_chosen(path: str, rewound: Rewound) -> bool:
    return not rewound.paths or any(map(PurePosixPath(path).is_relative_to, rewound.paths))
