"""Keep each skill's record, and act on it."""

import time
from dataclasses import replace

from prime.learning.episode import Episode
from prime.library.editor import LibraryEditor
from prime.library.library import Library
from prime_skills.folder import StoredEntry

_IDLE_SECONDS, _IDLE_EPISODES = 30 * 86400, 100  # both must pass, as a holiday retires nothing
UNUSED = "It has not been used for 30 days."  # the one retirement that may be learned again


def on_trial(library: Library, episode: Episode, places: list[str]) -> list[StoredEntry]:
    """A task that taught a skill is no evidence for it."""
    found = [s for s in map(library.at, places) if s and s.shelf.kind == "skill"]
    return [
        stored
        for stored in found
        if stored.entry.status == "probation"
        and stored.shelf.own
        and not library.store.lessons.hints(skill=str(stored.place), task=episode.digest)
    ]


def note_uses(library: Library, episode: Episode) -> None:
    """Only the first lot of a turn counts, and the first check after it."""
    drawn = episode.recalls[0].drawn if episode.recalls and episode.checks else {}
    tried = [str(stored.place) for stored in on_trial(library, episode, list(drawn))]
    for place in {*episode.used, *tried}:
        shown, passed = (drawn[place], episode.checks[0]) if place in tried else (True, None)
        library.store.lessons.note_use(place, episode.key, shown, passed)


def review(editor: LibraryEditor, episode: Episode) -> None:
    library = editor.library
    places = [*episode.used, *(place for recall in episode.recalls for place in recall.drawn)]
    for stored in on_trial(library, episode, list(dict.fromkeys(places))):
        record = library.record(stored.place)
        if _waits(library, stored):
            continue
        if record.verdict == "harms":
            editor.delete(stored, "retire", f"It harms: {record}.")
        elif record.verdict == "helps":
            proven = replace(stored.entry, status="proven")
            editor.save(stored.shelf, proven, "prove", f"It helps: {record}.", stored)


def retire_unused(editor: LibraryEditor) -> None:
    library, lessons = editor.library, editor.library.store.lessons
    since, last_used = time.time() - _IDLE_SECONDS, lessons.last_used()
    for shelf in [shelf for shelf in library.folders("skill") if shelf.own]:
        folder = str(library.project) if shelf.scope == "project" else ""
        if lessons.episodes_since(since, folder) < _IDLE_EPISODES:
            continue
        for stored in library.finder.all([shelf]):
            latest = max(last_used.get(str(stored.place), 0), stored.file.stat().st_mtime)
            if stored.entry.status != "pinned" and latest < since and not _waits(library, stored):
                editor.delete(stored, "retire", UNUSED)


def _waits(library: Library, stored: StoredEntry) -> bool:
    """For the user, who is asked once."""
    latest = library.store.changes.latest(1, place=str(stored.place))
    return any(
        c.status in ("proposed", "declined") and c.action in ("retire", "prove") for c in latest
    )
