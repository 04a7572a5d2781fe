"""The right to write one session, for as long as no other process takes it."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from prime.core.errors import StoreError
from prime.core.events import Event, Record, TurnEnded
from prime.store import inbox, records, schema
from prime.store.database import Database
from prime.store.schema import events, sessions

# Built once, as it runs at every step.
_RENEW = sessions.update().where(
    sessions.c.id == sa.bindparam("session"), sessions.c.lease == sa.bindparam("held")
)


class Log:
    def __init__(self, database: Database, session: str, lease: int) -> None:
        self._database, self.session, self._lease = database, session, lease
        last = sa.select(sa.func.max(events.c.number)).where(events.c.session == session)
        with database.transaction() as connection:
            self._last: int = connection.scalar(last) or 0

    def read(self) -> list[Record]:
        with self._database.transaction() as connection:
            return records.read(connection, self.session, 0)

    def last_event(self) -> Event | None:
        with self._database.transaction() as connection:
            last = records.read(connection, self.session, self._last - 1)
        return last[-1].event if last else None

    def append(self, *new: Event, copied: bool = False) -> list[Record]:
        """Commit the events, all or none. What `copied` ones spent has been counted before."""
        return self._commit(new, taken=[], copied=copied)

    def take_messages(self) -> list[Record]:
        """Move messages and notes from the inbox to the log, in one commit."""
        rows = self._waiting("message", "note")
        return self._commit([inbox.event_of(row) for row in rows], rows) if rows else []

    def has_messages(self) -> bool:
        return bool(self._waiting("message"))

    def take_stop(self) -> bool:
        if rows := self._waiting("stop"):
            self._commit([], rows)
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

    def _commit(
        self, new: Sequence[Event], taken: list[sa.RowMapping], copied: bool = False
    ) -> list[Record]:
        added = [
            Record(self.session, number, time.time(), event)
            for number, event in enumerate(new, self._last + 1)
        ]
        ended = {"status": new[-1].status} if new and isinstance(new[-1], TurnEnded) else {}
        with self._writing(**ended) as connection:
            for row in taken:
                connection.execute(schema.inbox.delete().where(schema.inbox.c.id == row["id"]))
            for record in added:
                records.write(connection, record)
                if not copied:
                    records.count_spending(connection, record)
        self._last += len(added)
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
