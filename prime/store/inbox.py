"""The one way that anything reaches a session, whichever process sends it.

Mail moves to the log before a step. A signal is acted on at once, and leaves no event of its own.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from prime.core.errors import UsageError
from prime.core.events import (
    MAX_MESSAGE_CHARACTERS,
    CompactionAsked,
    Decided,
    Mode,
    Nudged,
    Rated,
    UserCell,
    UserMessage,
)
from prime.core.text import well_formed
from prime.store.database import Database
from prime.store.schema import inbox, sessions


class Stop(Struct, frozen=True, tag=True):
    agent: str


class Wake(Struct, frozen=True, tag=True):
    """The user has left mail for an agent that may be idle."""

    agent: str


class Resume(Struct, frozen=True, tag=True):
    """Go on with a turn that was cut short."""


class Switch(Struct, frozen=True, tag=True):
    model: str
    base_url: str | None


class SetMode(Struct, frozen=True, tag=True):
    mode: Mode


Signal = Stop | Wake | Resume | Switch | SetMode
Mail = UserMessage | UserCell | Nudged | Rated | CompactionAsked | Decided
# A message starts or steers a turn, a queued one waits for its end, and a note waits to be read.
Kind = Literal["message", "queued", "cell", "note", "decision", "signal"]

_WAITING = inbox.select().where(inbox.c.session == sa.bindparam("session")).order_by(inbox.c.id)


def check_message(text: str) -> None:
    if not text.strip():
        raise UsageError("The task is empty. Say what Prime should do.")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise UsageError(
            f"The task is over {MAX_MESSAGE_CHARACTERS:,} characters. "
            "Save the data in a file and name that, or give it with --input."
        )


def post(database: Database, session: str, item: Mail | Signal, *, queued: bool = False) -> None:
    kind: Kind = "signal" if isinstance(item, Signal) else "note"
    text = ""
    if isinstance(item, UserMessage):
        kind, text = "queued" if queued else "message", well_formed(item.text)
        item = msgspec.structs.replace(item, text=text)
    elif isinstance(item, UserCell):
        kind, text = "cell", well_formed(item.code)
        item = UserCell(text)
    elif isinstance(item, Decided):
        kind = "decision"
    if isinstance(item, UserMessage | UserCell):
        check_message(text)
    row = {"session": session, "kind": kind, "event": msgspec.json.encode(item).decode()}
    untitled = sessions.update().where(sessions.c.id == session, sessions.c.title == "")
    with database.transaction() as connection:
        connection.execute(inbox.insert(), row)
        if isinstance(item, UserMessage):
            connection.execute(untitled.values(title=title_of(text)))


def title_of(message: str) -> str:
    return " ".join(message.lstrip()[:400].replace("\0", "").split())[:100]


def waiting(database: Database, session: str, *kinds: Kind) -> list[sa.RowMapping]:
    return [row for row in database.rows(_WAITING, session=session) if row["kind"] in kinds]


def remove(connection: sa.Connection, rows: Sequence[sa.RowMapping]) -> list[sa.RowMapping]:
    """Returns those that were still there: the sender may take back what the session takes."""
    return [
        row
        for row in rows
        if connection.execute(
            inbox.delete().where(inbox.c.id == row["id"], inbox.c.event == row["event"])
        ).rowcount
    ]


def mail_of(row: sa.RowMapping) -> Mail:
    mail: Mail = msgspec.json.decode(row["event"], type=Mail)
    return mail


def signal_of(row: sa.RowMapping) -> Signal:
    signal: Signal = msgspec.json.decode(row["event"], type=Signal)
    return signal
