"""The one way that messages and stops reach a session, whichever process sends them."""

from typing import Literal

import sqlalchemy as sa

from prime.core.errors import UsageError
from prime.core.text import well_formed
from prime.store.database import Database
from prime.store.schema import inbox, sessions

Kind = Literal["message", "stop"]
MAX_MESSAGE_CHARACTERS = 10_000_000

_WAITING = (
    inbox.select()
    .where(inbox.c.session == sa.bindparam("session"), inbox.c.kind == sa.bindparam("kind"))
    .order_by(inbox.c.id)
)


def check_message(text: str) -> None:
    if not text.strip():
        raise UsageError("The task is empty. Say what Prime should do.")
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise UsageError(
            f"The task is over {MAX_MESSAGE_CHARACTERS:,} characters. "
            "Put the data in a file, and name that in the task."
        )


def post(database: Database, session: str, kind: Kind, text: str = "") -> None:
    if kind == "message":
        check_message(text)
    text = well_formed(text).replace("\0", "\ufffd")
    untitled = sessions.update().where(sessions.c.id == session, sessions.c.title == "")
    with database.transaction() as connection:
        connection.execute(inbox.insert().values(session=session, kind=kind, text=text))
        connection.execute(untitled.values(title=" ".join(text.lstrip()[:400].split())[:100]))


def waiting(database: Database, session: str, kind: Kind) -> list[sa.RowMapping]:
    return database.rows(_WAITING, session=session, kind=kind)
