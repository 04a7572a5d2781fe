"""Recover a session that was killed during a cell, by running the scans that follow a cell."""

import os
from pathlib import Path

from prime.agent.persistent_kernel import ScanDepth
from prime.core.events import Event, Notice, Replied, UserCell
from prime.core.home import Home
from prime.core.masking import Secrets
from prime.sessions.checkpoints import GIT_STATE, Review, WorkspaceTrackers
from prime.sessions.files.entries import files_after
from prime.sessions.rewind_requests import steps_in
from prime.store.log import SessionLog
from prime.store.store import SessionInfo
from prime_kernels.folders import CLOCK_NANOSECONDS
from prime_kernels.git import GitFolders
from prime_kernels.launcher import WRITE_LOG
from prime_kernels.sandbox.hook_guard import HookGuard
from prime_kernels.writes import Writes, read_paths


def was_cut_off(home: Home, session: str) -> bool:
    """Say whether a session that is not open has left writes that no scan has recorded."""
    return any((home.session_folder(session) / name).exists() for name in (GIT_STATE, WRITE_LOG))


def recover(
    log: SessionLog, info: SessionInfo, home: Home, secrets: Secrets, review: Review
) -> list[Event]:
    """Record the session's last writes, set aside any hooks among them, and return the events.

    `info` must have been read before the session was claimed.
    """
    folder = home.session_folder(info.id)
    workspace = Path(info.workspace)
    records = log.read()
    write_log = folder / WRITE_LOG
    began = max((r.time for r in records if isinstance(r.event, Replied | UserCell)), default=0)
    if write_log.exists():  # the supervisor touched it as the sandbox ended
        with write_log.open("rb") as file:
            writes = Writes(read_paths(file), until=write_log.stat().st_mtime_ns)
        writes.until += CLOCK_NANOSECONDS
    else:
        writes = Writes(unlogged=info.status == "interrupted", until=int(info.updated * 1e9))
    changed = {path for path in writes.paths if _changed_at(path.rstrip("/")) >= began - 1}
    hooks = HookGuard(workspace).sweep(Writes(changed), GitFolders([workspace]).find(changed))
    events: list[Event] = [*map(Notice, hooks)]
    if (folder / GIT_STATE).exists():
        files = files_after(records, workspace, home)
        trackers = WorkspaceTrackers(info.id, workspace, home, files, secrets)
        unread = [writes]
        events += trackers.scan(
            lambda: unread.pop() if unread else Writes(),
            depth=ScanDepth.OBJECTS,
            step=steps_in(records),
        )
    events += review(writes, ())
    if events:
        log.append(*events)
    for name in (GIT_STATE, WRITE_LOG):
        (folder / name).unlink(missing_ok=True)
    return events


def _changed_at(path: str) -> float:
    return os.lstat(path).st_ctime if os.path.lexists(path) else 0
