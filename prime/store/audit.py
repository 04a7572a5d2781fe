"""The audit trail records who did what in a team. It holds names and ids, never messages."""

import time

import msgspec

from prime.store.database import Database
from prime.store.schema import audit

_MAX_FIELD_CHARACTERS = 300


class AuditEntry(msgspec.Struct, frozen=True):
    """An entry records one action by one person."""

    id: int
    time: float
    person: str
    action: str
    subject: str
    detail: str


class AuditTable:
    """The table appends to the audit trail and lists its latest entries."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, person: str, action: str, subject: str, detail: str = "") -> None:
        row = {
            "person": person,
            "action": action,
            "subject": subject[:_MAX_FIELD_CHARACTERS],
            "detail": detail[:_MAX_FIELD_CHARACTERS],
        }
        self._database.execute(audit.insert().values(time=time.time(), **row))

    def latest(self, limit: int | None = None, **equal: str) -> list[AuditEntry]:
        query = audit.select().filter_by(**equal).order_by(audit.c.id.desc()).limit(limit)
        return [AuditEntry(**row) for row in self._database.rows(query)]
