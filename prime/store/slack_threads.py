"""This module maps Slack threads to sessions, and tracks which events were posted."""

import msgspec
import sqlalchemy as sa

from prime.store.database import Database
from prime.store.schema import events, slack_messages

_COLUMN = slack_messages.c


class SlackPost(msgspec.Struct, frozen=True):
    """A post is one Slack message in a session's thread."""

    channel: str
    stamp: str
    thread: str
    session: str
    number: int = 0  # of the event that it reports, or 0 for a person's message


class SlackThreadTable:
    """The table stores the messages of each thread, and finds the events yet to be posted."""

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

    def last_posted(self, session: str) -> int:
        """Return the number of the session's last event that was posted, or 0."""
        query = sa.select(sa.func.max(_COLUMN.number)).where(_COLUMN.session == session)
        return self._database.value(query) or 0

    def unposted(self) -> list[SlackPost]:
        """Return the answers and approval requests that are yet to be posted, in order."""
        thread = _COLUMN.channel, _COLUMN.thread, _COLUMN.session
        last = sa.func.max(_COLUMN.number).label("last")
        posted = sa.select(*thread, last).group_by(*thread).subquery()
        is_later = (events.c.session == posted.c.session) & (events.c.number > posted.c.last)
        query = sa.select(posted.c.channel, posted.c.thread, posted.c.session, events.c.number)
        query = query.join_from(posted, events, is_later)
        query = query.where(events.c.kind.in_(["turn_ended", "requested"]))
        return [
            SlackPost(stamp="", **row)
            for row in self._database.rows(query.order_by(events.c.number))
        ]
