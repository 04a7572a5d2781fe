"""Find which snapshots of variables a session still needs, and which are still on disk."""

import contextlib
from collections.abc import Sequence

from prime.agent.history import kept_spans
from prime.core.events import Record, Rewound, Saved
from prime.core.home import Home
from prime.core.locks import locked
from prime_kernels.launcher import SNAPSHOTS

EXPIRED = "The variables of that step are no longer kept, so the session goes on without them."


def latest_snapshots(records: Sequence[Record]) -> set[str]:
    """Return the snapshot that a resume loads, and those to which undoing a rewind returns."""
    ends = [record.number - 1 for record in records if isinstance(record.event, Rewound)]
    ends += [record.number for record in records[-1:]]
    saves = (_last_save(records, end) for end in ends)
    return {save.variables for save in saves if save and save.variables}


def have_variables_expired(home: Home, past: Sequence[Record]) -> bool:
    """Say whether the snapshot that belongs to the end of these events has gone."""
    if not past or not (save := _last_save(past, past[-1].number)):
        return False
    session = past[0].session
    folder = home.session_folder(session) / "scratch" / SNAPSHOTS / session
    # A remote kernel keeps its snapshots on its own machine, and its files are not tracked.
    is_local = bool(save.workspace) or folder.exists()
    return is_local and not (folder / f"{save.variables}.state").exists()


def paused_expiry(home: Home) -> contextlib.AbstractContextManager[None]:
    """Wait for a removal that is under way, and let none begin until the block ends."""
    return locked(home.expiry_lock, shared=True)


def _last_save(records: Sequence[Record], end: int) -> Saved | None:
    spans = kept_spans(records, end)
    for record in reversed(records):
        is_kept = any(after < record.number <= until for after, until in spans)
        if is_kept and isinstance(record.event, Saved) and record.event.variables:
            return record.event
    return None
