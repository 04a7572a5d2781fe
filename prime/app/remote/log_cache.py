"""A copy of a server's logs, for the screen to read."""

import itertools
import threading
from typing import TYPE_CHECKING, cast

from prime.app.log_reader import LogReader, Overview
from prime.core import events as e
from prime.core.home import Home
from prime.store.store import Store

if TYPE_CHECKING:
    from prime.app.remote.controls import RemoteControls


class RemoteLogCache(LogReader):
    """Logs are fetched as they grow, so that drawing waits for no network."""

    def __init__(self, client: "RemoteControls") -> None:
        super().__init__(cast(Store, self), Home.find())
        self._client, self.root = client, ""
        self._logs: dict[str, list[e.Record]] = {}
        self._adding = threading.Lock()

    def read(
        self,
        session: str,
        *kinds: str,
        after: int = 0,
        until: int | None = None,
        limit: int | None = None,
    ) -> list[e.Record]:
        if session not in self._logs:
            self.fetch(session)
        sign = -1 if limit and limit < 0 else 1
        records = self._logs[session][after:until][::sign]
        found = (r for r in records if not kinds or r.event.__struct_config__.tag in kinds)
        return list(itertools.islice(found, limit and abs(limit)))[::sign]

    def fetch(self, session: str) -> None:
        log = self._logs.setdefault(session, [])
        while page := self._client.api.log(session, len(log)):
            for record in page:
                self.add(record)

    def add(self, record: e.Record) -> None:
        with self._adding:
            if record.number == len(log := self._logs.setdefault(record.session, [])) + 1:
                log.append(record)

    def overview(self, root: str, agent: str) -> Overview:
        self.root, known = root, self._client.last_view
        self.fetch(agent)
        return (known if known and agent == root else self._client.view(agent)).overview

    def conversation(self, session: str) -> list[str]:
        return []  # a search goes by titles

    def typed(self, sessions: list[str]) -> list[e.UserMessage | e.UserCell]:
        return []
