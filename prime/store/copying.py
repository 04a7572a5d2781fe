"""This module copies one database into another."""

import sqlalchemy as sa

from prime.core.errors import InUse, UsageError
from prime.store import schema
from prime.store.database import Database
from prime.store.store import Store

_BATCH = 200  # rows, of which some are large


def move(source: Database, target: Database) -> dict[str, int]:
    """Copy every table into an empty PostgreSQL database, and return the row count of each.

    The copy is all or nothing, and the source stays as it is.
    """
    store = Store(source)
    counts = {}
    if busy := [each.id for each in store.latest(among="all") if store.is_open(each.id)]:
        raise InUse(f"Session {busy[0]} is open. End every Prime on this home first.")
    tables = [each for each in schema.metadata.sorted_tables if each is not schema.version]
    with source.transaction() as old, target.transaction() as new:
        old.exec_driver_sql("BEGIN")  # so that all tables are read as of one moment
        if used := [each.name for each in tables if new.execute(each.select().limit(1)).first()]:
            raise UsageError(f"{target.name} has {used[0]} already. Name an empty database.")
        for table in tables:
            counts[table.name] = 0
            for rows in old.execute(table.select()).mappings().partitions(_BATCH):
                new.execute(table.insert(), list(map(dict, rows)))
                counts[table.name] += len(rows)
            if (serial := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
                new.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
    return counts
