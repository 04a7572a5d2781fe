"""This module reserves budget for requests in flight, so that no two spend the same money."""

import secrets
import time
from collections import Counter
from collections.abc import Mapping

from prime.store import leases
from prime.store.database import Database
from prime.store.schema import reservations

_LONGEST_SECONDS = 3600  # after which one that another machine made counts as lost


class ReservationTable:
    """Each reservation holds amounts against limits, by their keys, until its request ends."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, amounts: Mapping[str, float]) -> str:
        key = secrets.token_hex(8)
        row = {"id": key, "holder": leases.this_process(), "time": time.time()}
        self._database.execute(reservations.insert().values(row | {"amounts": dict(amounts)}))
        return key

    def remove(self, key: str) -> None:
        self._database.execute(reservations.delete().filter_by(id=key))

    def held(self) -> Counter[str]:
        """Return the sum for each limit. A process that has died holds nothing."""
        rows = self._database.rows(reservations.select())
        latest = {row["holder"]: row["time"] for row in sorted(rows, key=lambda row: row["time"])}
        alive = {each for each in latest if leases.is_alive(each, latest[each] + _LONGEST_SECONDS)}
        sums: Counter[str] = Counter()
        for row in rows:
            if row["holder"] in alive:
                sums.update(row["amounts"])
            else:
                self.remove(row["id"])
        return sums
