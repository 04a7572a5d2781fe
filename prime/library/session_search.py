"""This module searches earlier sessions by what was asked and answered."""

from pathlib import Path

from prime.core.events import TurnEnded, UserMessage
from prime.core.text import clip
from prime.library.library import Library
from prime.store.store import SessionInfo, Store
from prime_skills.index import IndexSource

_MESSAGE_CHARACTERS = 1000
_MESSAGES = 100


def search_sessions(
    library: Library, query: str, limit: int, within: Path | None
) -> list[SessionInfo]:
    """Return the sessions that match the query, of those `within` a folder if one is given.

    In a team, the library's audiences decide instead of the folder.
    """
    store = library.store
    within = None if library.visible_audiences else within
    latest = store.latest(audiences=library.visible_audiences)
    found = {s.id: s for s in latest if not within or Path(s.workspace).is_relative_to(within)}
    stamps = {key: str(info.updated) for key, info in found.items()}
    source = IndexSource(
        f"sessions {library.settings.audience or within}",
        lambda: stamps,
        lambda key: conversation(store, key),
    )
    return [found[key] for _, key in library.index.search(query, [source], limit) if key in found]


def conversation(store: Store, session: str) -> str:
    """Return a session's first messages and answers as text."""
    lines = []
    for record in store.read(session, "user_message", "turn_ended", limit=_MESSAGES):
        match record.event:
            case UserMessage(text):
                lines.append(f"> {clip(text, _MESSAGE_CHARACTERS)}")
            case TurnEnded(answer=str(answer)):
                lines.append(clip(answer, _MESSAGE_CHARACTERS))
    return "\n".join(lines)
