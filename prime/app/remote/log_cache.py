"""Keep a copy of a server's logs for the screen to read."""

import itertools
import threading

from prime.app.log_reader import Glance, LogReader, Overview
from prime.app.remote.api import ServerApi
from prime.core import events as e


class RemoteLogCache:
    """The cache fetches logs as they grow, so that drawing does not wait for the network."""

    def __init__(self, api: ServerApi) -> None:
        self._api = api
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
        direction = -1 if limit and limit < 0 else 1
        records = self._logs[session][after:until][::direction]
        found = (each for each in records if not kinds or each.event.__struct_config__.tag in kinds)
        return list(itertools.islice(found, limit and abs(limit)))[::direction]

    def fetch(self, session: str) -> None:
        """Download the records of a session that the cache does not have yet."""
        log = self._logs.setdefault(session, [])
        while page := self._api.log(session, len(log)):
            for record in page:
                self.add(record)

    def add(self, record: e.Record) -> None:
        """Append a record if it is the next in its log, and ignore it otherwise."""
        with self._adding:
            log = self._logs.setdefault(record.session, [])
            if record.number == len(log) + 1:
                log.append(record)


class RemoteLogReader(LogReader):
    """This reader takes pages from the cache, and asks the server for what is not in the log."""

    def __init__(self, api: ServerApi, cache: RemoteLogCache) -> None:
        super().__init__(cache)
        self._api = api
        self._cache = cache
        self.root = ""  # the session that the screen shows
        self.last_view: Glance | None = None

    def overview(self, root: str, agent: str) -> Overview:
        self.root = root
        self._cache.fetch(agent)
        known = self.last_view if agent == root else None
        return (known or self._api.view(agent)).overview

    def conversation(self, session: str) -> list[str]:
        return []  # A search of a server's sessions uses only their titles.

    def typed(self, sessions: list[str]) -> list[e.UserMessage | e.UserCell]:
        return []
