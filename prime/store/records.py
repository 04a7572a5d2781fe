"""This module stores events as rows. A large field is stored once, under its hash."""

import hashlib
import typing
from collections import defaultdict
from collections.abc import Collection

import msgspec
import sqlalchemy as sa

from prime.core.events import Event, Json, Record
from prime.store.database import insert
from prime.store.schema import blobs, events, large_fields

_LARGE_BYTES = 1024
# Converting to the union takes five times as long.
_CLASSES = {kind.__struct_config__.tag: kind for kind in typing.get_args(Event)}
_INSERT_EVENT = events.insert()


def write(connection: sa.Connection, record: Record) -> None:
    event_key = {"session": record.session, "number": record.number}
    fields = msgspec.to_builtins(record.event)
    kind = fields.pop("kind")
    small = {}
    for name, value in fields.items():
        content = msgspec.json.encode(value)
        if len(content) < _LARGE_BYTES:
            small[name] = value
            continue
        key = hashlib.sha256(content).hexdigest()
        if not connection.scalar(sa.select(blobs.c.hash).where(blobs.c.hash == key)):
            statement = insert(connection, blobs).on_conflict_do_nothing()
            connection.execute(statement, {"hash": key, "content": content})
        connection.execute(large_fields.insert(), {**event_key, "field": name, "hash": key})
    data = msgspec.json.encode(small).decode()
    connection.execute(
        _INSERT_EVENT, {**event_key, "time": record.time, "kind": kind, "data": data}
    )


def read(
    connection: sa.Connection,
    session: str,
    *,
    after: int = 0,
    until: int | None = None,
    kinds: Collection[str] = (),
    limit: int | None = None,
) -> list[Record]:
    """Return a session's events in order. A negative limit counts from the end."""
    # Events first: the large fields of each were committed with it, even if more come meanwhile.
    query = events.select().where(events.c.session == session, events.c.number > after)
    if until is not None:
        query = query.where(events.c.number <= until)
    if kinds:
        query = query.where(events.c.kind.in_(kinds))
    order = events.c.number.desc() if limit and limit < 0 else events.c.number
    # An order that no limit needs would keep SQLite from using the index of kinds.
    chosen = query if limit is None else query.order_by(order).limit(abs(limit))
    if not (rows := sorted(connection.execute(chosen), key=lambda row: row.number)):
        return []
    query = query.where(events.c.number.between(rows[0].number, rows[-1].number))
    large: dict[int, Json] = defaultdict(dict)
    numbers = query.with_only_columns(events.c.number)
    for number, field, content in connection.execute(
        sa.select(large_fields.c.number, large_fields.c.field, blobs.c.content)
        .join(blobs)
        .where(large_fields.c.session == session, large_fields.c.number.in_(numbers))
    ):
        large[number][field] = msgspec.json.decode(content)
    return [
        Record(session, row.number, row.time, _event(row.kind, row.data, large[row.number]))
        for row in rows
    ]


def _event(kind: str, data: str, large: Json) -> Event:
    fields = msgspec.json.decode(data) | large
    event: Event = msgspec.convert(fields, _CLASSES[kind], str_keys=True)
    return event
