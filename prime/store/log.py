"""This module writes a session's events, for as long as no other process takes it over."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from prime.core.errors import StoreError
from prime.core.events import Event, Record, Spent, TurnEnded, UserCell
from prime.store import inbox, records, schema
from prime.store.database import Database
from prime.store.schema import events, sessions
from prime.store.spending import SpendingTable

# Built once, as it runs at every step.
_RENEW = sessions.update().where(
    sessions.c.id == sa.bindparam("session"), sessions.c.lease == sa.bindparam("held")
)


class SessionLog:
    """A session log writes one session under a lease. Writes fail once that lease is lost."""

    def __init__(self, database: Database, session: str, lease: int) -> None:
        self._database = database
        self.session = session
        self._lease = lease
        self.mask: Callable[[Event], Event] = lambda event: event  # applied to all that is written
        last = sa.select(sa.func.max(events.c.number)).where(events.c.session == session)
        with database.transaction() as connection:
            self._last: int = connection.scalar(last) or 0

    def read(self) -> list[Record]:
        with self._database.transaction() as connection:
            return records.read(connection, self.session)

    def last_event(self) -> Event | None:
        with self._database.transaction() as connection:
            last = records.read(connection, self.session, after=self._last - 1)
        return last[-1].event if last else None

    def append(self, *new: Event, copied: bool = False) -> list[Record]:
        """Commit the events, all or none. Spending in `copied` events is not counted again."""
        ended = {"status": new[-1].status} if new and isinstance(new[-1], TurnEnded) else {}
        with self._writing(**ended) as connection:
            added = self._write(connection, new, copied=copied)
        self._last += len(added)
        return added

    def take_mail(self, *kinds: inbox.Kind) -> tuple[list[Record], UserCell | None]:
        """Move mail from the inbox to the log in one commit, up to the first cell.

        That cell is returned too, as it was typed and with no secret masked.
        """
        if not (rows := self._waiting(*kinds)):
            return [], None
        last = next((at for at, row in enumerate(rows) if row["kind"] == "cell"), len(rows))
        with self._writing() as connection:
            mail = [inbox.mail_of(row) for row in inbox.remove(connection, rows[: last + 1])]
            added = self._write(connection, mail)
        self._last += len(added)
        return added, next((each for each in mail if isinstance(each, UserCell)), None)

    def take_signals(self) -> list[inbox.Signal]:
        """Remove the waiting signals from the inbox and return them."""
        if not (rows := self._waiting("signal")):
            return []
        with self._writing() as connection:
            return [inbox.signal_of(row) for row in inbox.remove(connection, rows)]

    def has_stop(self) -> bool:
        """Return whether a stop signal for this agent is waiting, without taking it."""
        stop = inbox.Stop(self.session)
        return any(inbox.signal_of(row) == stop for row in self._waiting("signal"))

    def has(self, *kinds: inbox.Kind) -> bool:
        """Return whether the inbox holds anything of these kinds."""
        return bool(self._waiting(*kinds))

    def has_task(self) -> bool:
        """Return whether a message awaits a new turn, promoting the first queued one if needed."""
        rows = self._waiting("message", "queued")
        if rows and all(row["kind"] == "queued" for row in rows):
            first = schema.inbox.update().where(schema.inbox.c.id == rows[0]["id"])
            with self._writing() as connection:
                return bool(connection.execute(first.values(kind="message")).rowcount)
        return bool(rows)

    def update(self, **columns: Any) -> None:
        """Change the session's row. With no columns, this is a heartbeat."""
        with self._writing(**columns):
            pass

    def release(self) -> None:
        # If this fails, the lease is another's already, or lapses when this process ends.
        with contextlib.suppress(StoreError):
            self.update(holder=None)

    def _waiting(self, *kinds: inbox.Kind) -> list[sa.RowMapping]:
        return inbox.waiting(self._database, self.session, *kinds)

    def _write(
        self, connection: sa.Connection, new: Sequence[Event], *, copied: bool = False
    ) -> list[Record]:
        added = [
            Record(self.session, number, time.time(), self.mask(event))
            for number, event in enumerate(new, self._last + 1)
        ]
        for record in added:
            records.write(connection, record)
            if isinstance(record.event, Spent) and not copied:
                SpendingTable(self._database).add(self.session, record.event)
        return added

    @contextlib.contextmanager
    def _writing(self, **columns: Any) -> Iterator[sa.Connection]:
        with self._database.transaction() as connection:
            values = {"session": self.session, "held": self._lease, "updated": time.time()}
            if not connection.execute(_RENEW, values | columns).rowcount:
                raise StoreError(
                    f"Another process has taken over session {self.session}, so this one stopped."
                )
            yield connection
