"""This module queues the sessions that have work, using Procrastinate."""

import re

import procrastinate
import sqlalchemy as sa
from procrastinate.schema import SchemaManager

from prime.store.store import Store

TASK = "attend"  # stored with each queued job
_INSTALL_LOCK = 774_601  # the id of a PostgreSQL advisory lock


class SessionQueue:
    """The queue holds jobs for the workers. Only one job of a session runs at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.url = re.sub(r"^postgresql\+\w+:", "postgresql:", store.url)
        self._app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())
        with store.transaction() as connection:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_INSTALL_LOCK)))
            if not sa.inspect(connection).has_table("procrastinate_jobs"):
                connection.connection.cursor().execute(SchemaManager.get_schema())

    def add(self, session: str) -> None:
        """Queue a job for the session, as part of any transaction that is open."""
        with self._store.transaction() as connection:
            own = connection.connection.driver_connection
            self._app.configure_task(TASK, lock=session, connection=own).defer(session=session)

    def waiting(self) -> int:
        """Count the jobs that no worker has taken yet."""
        return self._count("procrastinate_jobs WHERE status = 'todo'")

    def workers(self, silence: float) -> int:
        """Count the workers that have sent a heartbeat in the last `silence` seconds."""
        return self._count(
            f"procrastinate_workers WHERE last_heartbeat > now() - interval '{silence} s'"
        )

    def _count(self, source: str) -> int:
        return int(self._store.database.value(sa.text(f"SELECT count(*) FROM {source}")))
