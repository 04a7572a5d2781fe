"""How a database of any earlier version is brought up to today's tables."""

from collections.abc import Callable

import sqlalchemy as sa

from prime.core.errors import StoreError
from prime.store import schema


def _name_subagents_and_index(connection: sa.Connection) -> None:
    connection.exec_driver_sql("ALTER TABLE sessions ADD COLUMN name TEXT")
    connection.exec_driver_sql("CREATE INDEX events_by_kind ON events (session, kind, number)")
    connection.exec_driver_sql("CREATE INDEX ix_spending_session ON spending (session)")
    connection.exec_driver_sql("DELETE FROM inbox WHERE kind = 'stop'")


def _add_learning(connection: sa.Connection) -> None:
    connection.exec_driver_sql("ALTER TABLE sessions ADD COLUMN purpose TEXT")
    schema.metadata.create_all(
        connection, [schema.backlog, schema.episodes, schema.hints, schema.uses, schema.changes]
    )


def _add_archive(connection: sa.Connection) -> None:
    schema.metadata.create_all(
        connection, [schema.variants, schema.outcomes, schema.seen_tasks, schema.searches]
    )


def _add_training(connection: sa.Connection) -> None:
    if "tries" not in {column["name"] for column in sa.inspect(connection).get_columns("hints")}:
        connection.exec_driver_sql("ALTER TABLE hints ADD COLUMN tries INTEGER NOT NULL DEFAULT 0")
    connection.exec_driver_sql("ALTER TABLE sessions ADD COLUMN secret_since DOUBLE PRECISION")
    schema.trainings.create(connection)


def _add_teams(connection: sa.Connection) -> None:
    for column in ("audience TEXT", "payer TEXT", "private_since DOUBLE PRECISION"):
        connection.exec_driver_sql(f"ALTER TABLE sessions ADD COLUMN {column}")
    connection.exec_driver_sql("CREATE INDEX ix_sessions_audience ON sessions (audience)")
    connection.exec_driver_sql("ALTER TABLE spending ADD COLUMN person TEXT")
    tables = [schema.schedules, schema.apps, schema.people, schema.groups, schema.members]
    tables += [schema.tokens, schema.secrets, schema.audit, schema.slack_messages]
    schema.metadata.create_all(connection, tables)


MIGRATIONS: list[Callable[[sa.Connection], None]] = [
    _name_subagents_and_index,
    schema.grants.create,
    _add_learning,
    _add_archive,
    _add_training,
    lambda _: None,  # events gained pictures, which an older Prime cannot read
    schema.exchanges.create,
    _add_teams,
    schema.reservations.create,  # and events gained a rewind's options and git's edits
]
"""The first takes version 1 to version 2, and so on. A change of an event's shape needs one too."""


def upgrade(connection: sa.Connection) -> None:
    current = len(MIGRATIONS) + 1
    if not sa.inspect(connection).has_table(schema.version.name):
        schema.metadata.create_all(connection)
        connection.execute(schema.version.insert().values(number=current))
    found: int = connection.execute(schema.version.select()).scalar_one()
    if found > current:
        raise StoreError(
            f"The log has format {found}, and this Prime reads up to {current}. Upgrade Prime."
        )
    for number, migrate in enumerate(MIGRATIONS[found - 1 :], found + 1):
        migrate(connection)
        connection.execute(schema.version.update().values(number=number))
