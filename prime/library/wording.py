"""Changes and recalls in words, for every front end."""

import difflib
from pathlib import PurePath
from typing import TYPE_CHECKING

from prime.core.events import Recalled
from prime.core.text import shortened

if TYPE_CHECKING:  # help and the TUI's first frame do not wait for SQLAlchemy
    from prime.library.library import Library
    from prime.store.changes import Change

_DONE = {"create": "Learned", "update": "Updated", "replace": "Replaced", "delete": "Deleted"}
_DONE |= {"prove": "Proved", "retire": "Retired", "undo": "Took back a change to"}
_DONE |= {"promote": "Promoted", "rollback": "Rolled back"}
_HEADLINE = 160  # characters
_DIFF_BYTES = 256 * 1024


def headline(change: "Change") -> str:
    what = f"{change.kind} {change.name}"
    if change.status == "proposed":
        return f"Proposed to {change.action} {what}: {shortened(change.summary, _HEADLINE)}"
    if change.status == "declined":
        return f"Declined to {change.action} {what}"
    if change.action == "undo":
        return f"{_DONE['undo']} {what}"
    detail = change.why if change.action in ("prove", "retire") else change.summary
    verb = "Added" if (change.action, change.by) == ("create", "user") else _DONE[change.action]
    return f"{verb} {what}: {shortened(detail, _HEADLINE)}"


def usage(recalled: Recalled) -> str:
    withheld = [place for place, shown in recalled.drawn.items() if not shown]
    parts = {"Using": recalled.used, "Withheld, to measure its worth:": withheld}
    return " ".join(
        f"{verb} {', '.join(PurePath(place).name.removesuffix('.md') for place in places)}."
        for verb, places in parts.items()
        if places
    )


def story(library: "Library", change: "Change") -> list[str]:
    """What it is, where it came from, and how it has done."""
    source = f" in session {change.session}" if change.session else ""
    lines = [headline(change), f"Change {change.id}, {change.status}, by {change.by}{source}."]
    if change.kind == "variant":
        return [*lines, change.why, f"prime archive show {change.origin}"]
    if change.kind == "file":
        return [*lines, change.why, change.place]
    project = PurePath(change.place).parents[1].name.rpartition("-")[0]
    scope = f"the project {project}" if change.scope == "project" else change.scope
    lines += [change.why, f"Scope: {scope}. Record: {library.record(change.place)}."]
    return [*filter(None, lines), change.place]


def diff(library: "Library", change: "Change") -> list[str]:
    before, after = library.store.changes.files(change.id)
    lines = []
    for path in after:
        old, new = before[path] or b"", after[path] or b""
        lines.append(f"± {path}")
        if max(len(old), len(new)) <= _DIFF_BYTES and b"\0" not in old + new:
            texts = (each.decode(errors="replace").splitlines() for each in (old, new))
            lines += list(difflib.unified_diff(next(texts), next(texts), lineterm=""))[2:]
    return lines
