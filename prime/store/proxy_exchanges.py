"""This module stores digests of proxied conversations, and the notes that Prime added."""

import time
from collections.abc import Collection

import msgspec
import sqlalchemy as sa

from prime.store.database import Database
from prime.store.schema import exchanges

_COLUMN = exchanges.c
_IS_FREE = _COLUMN.is_last & _COLUMN.digest.in_(sa.bindparam("open", expanding=True))
_IS_FREE &= _COLUMN.session.not_in(sa.bindparam("busy", expanding=True))
_NEAREST = (
    sa.select(_COLUMN.session, _COLUMN.digest, _IS_FREE.label("is_free"))
    .where(_COLUMN.digest.in_(sa.bindparam("digests", expanding=True)))
    .order_by(
        _COLUMN.depth.desc(),
        (_COLUMN.opening == sa.bindparam("opening")).desc(),
        sa.desc("is_free"),
        _COLUMN.time.desc(),
    )
    .limit(1)
)
_NOTES = sa.select(_COLUMN.digest, _COLUMN.note).where(
    _COLUMN.session == sa.bindparam("session"), _COLUMN.note.is_not(None)
)


class ExchangeNote(msgspec.Struct, frozen=True):
    """A note is recalled text that Prime appended to one of the client's messages."""

    at: int  # the message that it follows, counted as in a digest's depth
    text: str
    used: list[str]


class ExchangeMatch(msgspec.Struct, frozen=True):
    """A match is the point in a stored session that shares the most with a request."""

    session: str
    digest: str
    is_free: bool  # whether the session ends there, and no other request goes on with it


class ExchangeTable:
    """The table finds the session that a proxied request continues."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def nearest(
        self, digests: dict[str, bool], opening: str, busy: Collection[str]
    ) -> ExchangeMatch | None:
        """Return the deepest stored exchange that has one of the digests, or None.

        Each digest maps to whether a session that ends there could continue with the request.
        """
        sought = {"digests": list(digests), "open": [key for key in digests if digests[key]]}
        rows = self._database.rows(_NEAREST, **sought, opening=opening, busy=list(busy))
        return ExchangeMatch(**rows[0]) if rows else None

    def notes(self, session: str) -> dict[str, ExchangeNote]:
        """Return the session's notes, keyed by the digest of the exchange that added each."""
        rows = self._database.rows(_NOTES, session=session)
        return {row["digest"]: msgspec.convert(row["note"], ExchangeNote) for row in rows}

    def ends_at(self, session: str, digest: str) -> bool:
        last = exchanges.select().filter_by(session=session, digest=digest, is_last=True)
        return bool(self._database.rows(last))

    def add(
        self, session: str, opening: str, points: list[tuple[str, int, ExchangeNote | None]]
    ) -> None:
        """Store digests with their depths and notes.

        The session now ends at the last two, which are a request and its reply.
        """
        with self._database.transaction() as connection:
            earlier = exchanges.update().filter_by(session=session, is_last=True)
            connection.execute(earlier.values(is_last=False))
            for at, (digest, depth, note) in enumerate(points):
                row = {"session": session, "digest": digest, "depth": depth, "opening": opening}
                row |= {"is_last": at >= len(points) - 2, "time": time.time()}
                self._database.put(exchanges, [row | {"note": msgspec.to_builtins(note)}])
