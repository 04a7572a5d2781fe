"""Slack's threads, each with its session and how much of that it has been told."""

import msgspec
import sqlalchemy as sa

from prime.store.database import Database
from prime.store.schema import events, slack_messages

_COLUMN = slack_messages.c


class SlackPost(msgspec.Struct, frozen=True):
    channel: str
    stamp: str
    thread: str
    session: str
    number: int = 0  # of the event that it tells of. A person's message has none


class SlackThreadTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, post: SlackPost) -> None:
        self._database.put(slack_messages, [msgspec.structs.asdict(post)])

    def find(self, channel: str, stamp: str) -> SlackPost | None:
        rows = self._database.rows(slack_messages.select().filter_by(channel=channel, stamp=stamp))
        return SlackPost(**rows[0]) if rows else None

    def session_of(self, channel: str, thread: str) -> str | None:
        query = slack_messages.select().filter_by(channel=channel, thread=thread).limit(1)
        return next((row["session"] for row in self._database.rows(query)), None)

    def told(self, session: str) -> int:
        query = sa.select(sa.func.max(_COLUMN.number)).where(_COLUMN.session == session)
        return self._database.value(query) or 0

    def untold(self) -> list[SlackPost]:
        """Answers and requests, in order."""
        place = _COLUMN.channel, _COLUMN.thread, _COLUMN.session
        told = (
            sa.select(*place, sa.func.max(_COLUMN.number).label("last")).group_by(*place).subquery()
        )
        query = sa.select(told.c.channel, told.c.thread, told.c.session, events.c.number).join_from(
            told, events, (events.c.session == told.c.session) & (events.c.number > told.c.last)
        )
        query = query.where(events.c.kind.in_(["turn_ended", "requested"]))
        return [
            SlackPost(stamp="", **row)
            for row in self._database.rows(query.order_by(events.c.number))
        ]
