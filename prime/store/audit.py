"""Who did what in a team. It holds names and ids, and nothing that anyone said."""

import time

import msgspec

from prime.store.database import Database
from prime.store.schema import audit


class AuditEntry(msgspec.Struct, frozen=True):
    id: int
    time: float
    person: str
    action: str
    subject: str
    detail: str


class AuditTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, person: str, action: str, subject: str, detail: str = "") -> None:
        row = {"person": person, "action": action, "subject": subject[:300], "detail": detail[:300]}
        self._database.execute(audit.insert().values(time=time.time(), **row))

    def latest(self, limit: int | None = None, **equal: str) -> list[AuditEntry]:
        query = audit.select().filter_by(**equal).order_by(audit.c.id.desc()).limit(limit)
        return [AuditEntry(**row) for row in self._database.rows(query)]
