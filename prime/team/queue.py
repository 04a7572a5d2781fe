"""Sessions that have work, in Procrastinate's queue. One job of a session runs at a time."""

import re

import procrastinate
import sqlalchemy as sa
from procrastinate.schema import SchemaManager

from prime.store.store import Store

TASK = "attend"
_INSTALLING = 774_601  # a lock of PostgreSQL's


class SessionQueue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.url = re.sub(r"^postgresql\+\w+:", "postgresql:", store.url)
        self._app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        with store.together() as connection:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_INSTALLING)))
            if not sa.inspect(connection).has_table("procrastinate_jobs"):
                connection.connection.cursor().execute(SchemaManager.get_schema())

    def add(self, session: str) -> None:
        """As part of any transaction that is open."""
        with self._store.together() as connection:
            own = connection.connection.driver_connection
            self._app.configure_task(TASK, lock=session, connection=own).defer(session=session)

    def waiting(self) -> int:
        return self._count("procrastinate_jobs WHERE status = 'todo'")

    def workers(self, silence: float) -> int:
        return self._count(
            f"procrastinate_workers WHERE last_heartbeat > now() - interval '{silence} s'"
        )

    def _count(self, source: str) -> int:
        return int(self._store.database.value(sa.text(f"SELECT count(*) FROM {source}")))
