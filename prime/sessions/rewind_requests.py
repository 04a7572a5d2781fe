"""Find the point in a session's log that the user wants to go back to."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import msgspec

from prime.agent.history import effective
from prime.core.errors import UsageError
from prime.core.events import Record, Replied, Rewound, TurnEnded
from prime.sessions.files.reverting import own_edits

Part = Literal["conversation", "files"]
Conflicts = Literal["keep", "overwrite"]


class PastRewind(msgspec.Struct, frozen=True):
    """This describes a rewind that a session has had. Rewinds are numbered from 1."""

    number: int
    time: float
    from_step: int
    to_step: int
    undoes: int | None
    undone: bool


def end_of_step(records: list[Record], step: int) -> int:
    """Return the number of a step's last event. Step 0 has the first task, and no reply."""
    steps = 0
    last = 0
    for record in effective(records):
        follows_rewind = steps == step and last and record.number != last + 1
        if isinstance(record.event, Replied):
            steps += 1
        if steps > step or follows_rewind:
            break
        last = record.number
        if steps == step and isinstance(record.event, TurnEnded):
            break
    if not 0 <= step <= steps:
        raise UsageError(f"There is no step {step}. `prime sessions show` numbers them.")
    return last


def steps_in(records: list[Record]) -> int:
    """Count the steps that no rewind has taken back."""
    return sum(isinstance(record.event, Replied) for record in effective(records))


def past_rewinds(records: list[Record]) -> list[PastRewind]:
    """Return the session's rewinds, the oldest first."""
    found = [(record, record.event) for record in records if isinstance(record.event, Rewound)]
    undone = {event.undoes for _, event in found}
    return [
        PastRewind(
            number=number,
            time=record.time,
            from_step=steps_in(records[: record.number - 1]),
            to_step=event.step,
            undoes=event.undoes,
            undone=number in undone,
        )
        for number, (record, event) in enumerate(found, 1)
    ]


def _undo_event(records: list[Record], number: int | None) -> Rewound:
    """Return the event that undoes a rewind: by default, the last one still in effect."""
    rewinds = past_rewinds(records)
    in_effect = [each.number for each in rewinds if not (each.undoes or each.undone)]
    if not rewinds:
        raise UsageError("This session has not been rewound, so there is nothing to undo.")
    if number is None and not in_effect:
        raise UsageError("Each rewind is undone. --list shows them, and --before N undoes any.")
    if number is None:
        number = in_effect[-1]
    if not 1 <= number <= len(rewinds):
        raise UsageError(f"There is no rewind {number}. --list numbers them.")
    events = [(r.number, r.event) for r in records if isinstance(r.event, Rewound)]
    since = events[number - 1 :]
    position, _ = since[0]
    moves_head = any(event.moves_head for _, event in since)
    return Rewound(
        position - 1, rewinds[number - 1].from_step, undoes=number, moves_head=moves_head
    )


def rewind_request(
    records: list[Record],
    workspace: Path,
    step: int | None,
    *,
    only: Part | None,
    paths: Sequence[str | os.PathLike[str]],
    before: int | None,
) -> Rewound:
    """Return the event for a rewind to a step, or with no step for an undo."""
    if step is None:
        if only or paths:
            raise UsageError("An undo takes back a whole rewind. Leave out --only and --file.")
        return _undo_event(records, before)
    if only not in (None, *get_args(Part)) or (paths and only == "conversation"):
        raise UsageError("Rewind only the conversation, only the files, or some files.")
    to = end_of_step(records, step)
    if only == "conversation":
        return Rewound(to, step, files_to=len(records))
    if not (only or paths):
        return Rewound(to, step)
    edited = [workspace / path for path in own_edits(records, workspace, to)]
    targets = [Path(os.path.normpath(workspace / path)) for path in paths]
    for target in targets:
        is_edited = any(path.is_relative_to(target) for path in edited)
        if not (target.is_relative_to(workspace) and is_edited):
            raise UsageError(f"No cell has changed {target} since step {step}. See --dry-run.")
    chosen = [str(target.relative_to(workspace)) for target in targets]
    return Rewound(len(records), step, files_to=to, paths=chosen)
