"""This module opens the database and runs transactions on it."""

import contextlib
import importlib
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from prime.core.errors import StoreError, UsageError, install
from prime.core.locks import locked
from prime.store import migrations

_UPGRADE_LOCK = 774_600  # the id of a PostgreSQL advisory lock
# A pooler such as PgBouncer takes no options at the start, and may lose prepared statements.
POOLER_SAFE = {"prepare_threshold": None}
_FOR_POSTGRES = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 10, **POOLER_SAFE}}


def is_postgres(url: str | None) -> bool:
    return (url or "").startswith("postgres")


def require_postgres(url: str) -> None:
    if not is_postgres(url):
        raise UsageError("A team needs PostgreSQL. Set PRIME_DATABASE_URL to postgresql://…")


def insert(connection: sa.Connection, table: sa.Table) -> Any:
    """Return an INSERT that offers `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return importlib.import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)


class Database:
    """A database is a pool of SQLite or PostgreSQL connections, which threads may share."""

    def __init__(self, folder: Path, url: str | None = None) -> None:
        """Open `url`, or else the SQLite file in `folder`, and bring it up to date."""
        url = url and re.sub("^postgres:", "postgresql:", url)
        try:
            self._engine = sa.create_engine(
                url or sa.URL.create("sqlite", database=str(folder / "log.db")),
                **_FOR_POSTGRES if is_postgres(url) else {},
            )
        except (sa.exc.ArgumentError, ImportError, ValueError) as error:
            raise UsageError(
                f"The database URL cannot be used: {error}. Write it as sqlite:////path/to/log.db, "
                f"or as postgresql://user:password@host/name. For that, {install('team')}."
            ) from error
        self._thread = threading.local()
        self.name = self._engine.url.render_as_string()
        self.url = url or ""
        sqlite = self._engine.name == "sqlite"
        if sqlite:
            self.name = self._engine.url.database or self.name
            absolute = self._engine.url.set(database=str(Path(self.name).absolute()))
            self.url = (url and absolute.render_as_string()) or ""
            sa.event.listen(self._engine, "connect", _tune_sqlite)
        else:
            sa.event.listen(self._engine, "begin", _limit_idle_transaction)
        # SQLite does not wait its turn to switch to WAL.
        with self._as_store_error(), locked(folder / "log.lock"):
            if sqlite and not Path(self.name).exists():
                Path(self.name).touch(0o600)
            with self.transaction() as connection:
                if sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")  # its driver would not, for DDL
                else:
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_UPGRADE_LOCK)))
                migrations.upgrade(connection)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Run the block in a transaction.

        A nested transaction joins the thread's outer one, so nothing may be awaited inside.
        """
        if outer := getattr(self._thread, "connection", None):
            yield outer
            return
        with self._as_store_error(), self._engine.begin() as connection:
            self._thread.connection = connection
            try:
                yield connection
            finally:
                self._thread.connection = None

    def rows(self, query: sa.Executable, **values: Any) -> list[sa.RowMapping]:
        with self.transaction() as connection:
            return list(connection.execute(query, values).mappings())

    def value(self, query: sa.Executable, **values: Any) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        with self.transaction() as connection:
            return connection.scalar(query, values)

    def put(self, table: sa.Table, rows: list[dict[str, Any]]) -> None:
        """Insert the rows, replacing any that have the same primary key."""
        with self.transaction() as connection:
            statement = insert(connection, table)
            key = list(table.primary_key)
            new = {column.name: statement.excluded[column.name] for column in table.columns}
            for row in rows:
                connection.execute(
                    statement.on_conflict_do_update(index_elements=key, set_=new), row
                )

    def execute(self, statement: sa.Executable) -> int:
        """Run the statement and return how many rows it affected."""
        with self.transaction() as connection:
            return connection.execute(statement).rowcount

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, OSError) as error:
            raise StoreError(
                f"The log at {self.name} cannot be used: {getattr(error, 'orig', error)}. "
                "Check that it can be reached, that its disk has room, and that you may write it."
            ) from error


def _tune_sqlite(connection: Any, _record: object) -> None:
    for pragma in ("busy_timeout=30000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=1"):
        connection.execute(f"PRAGMA {pragma}")


def _limit_idle_transaction(connection: sa.Connection) -> None:
    """Keep a process that freezes within a transaction from holding a session for ever."""
    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '30s'")
