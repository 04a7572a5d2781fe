"""The one way that messages and stops reach a session, whichever process sends them."""

from typing import Literal

import msgspec
import sqlalchemy as sa

from prime.core.errors import UsageError
from prime.core.events import Event, Nudged, UserMessage
from prime.core.text import well_formed
from prime.store.database import Database
from prime.store.schema import inbox, sessions

Kind = Literal["message", "note", "stop"]
MAX_MESSAGE_CHARACTERS = 10_000_000

_WAITING = inbox.select().where(inbox.c.session == sa.bindparam("session")).order_by(inbox.c.id)


def check_message(text: str) -> None:
    if not text.strip():
        raise UsageError("The task is empty. Say what Prime should do.")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise UsageError(
            f"The task is over {MAX_MESSAGE_CHARACTERS:,} characters. Give the data with --input."
        )


def post(database: Database, session: str, event: UserMessage | Nudged | None) -> None:
    """A message starts or steers a turn, a note only waits to be read, and None is a stop."""
    kind: Kind = "note" if event else "stop"
    title = ""
    if isinstance(event, UserMessage):
        check_message(event.text)
        event = msgspec.structs.replace(event, text=well_formed(event.text))
        kind, title = "message", " ".join(event.text.lstrip()[:400].replace("\0", "").split())[:100]
    row = {"session": session, "kind": kind, "event": event and msgspec.json.encode(event).decode()}
    untitled = sessions.update().where(sessions.c.id == session, sessions.c.title == "")
    with database.transaction() as connection:
        connection.execute(inbox.insert(), row)
        connection.execute(untitled.values(title=title))


def waiting(database: Database, session: str, *kinds: Kind) -> list[sa.RowMapping]:
    return [row for row in database.rows(_WAITING, session=session) if row["kind"] in kinds]


def event_of(row: sa.RowMapping) -> Event:
    event: Event = msgspec.json.decode(row["event"], type=UserMessage | Nudged)
    return event
