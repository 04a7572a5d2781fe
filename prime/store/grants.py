"""This module stores the permissions that the user has granted permanently."""

import hashlib
import time
from pathlib import Path

import msgspec

from prime.core.errors import UsageError
from prime.core.events import Need
from prime.store.database import Database
from prime.store.schema import grants


class Grant(msgspec.Struct, frozen=True):
    """A grant is one permanent permission, given in one workspace."""

    id: str
    workspace: str
    need: Need
    subject: str
    created: float


class GrantTable:
    """The table stores grants, and finds those that apply in a workspace."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, workspace: Path, need: Need, subject: str) -> None:
        # Trust in a file takes the place of trust in an earlier version of it.
        what = [subject.rpartition(" ")[0]] if need == "trust" else [str(workspace), subject]
        key = hashlib.sha256(repr([need, *what]).encode()).hexdigest()[:12]
        grant = Grant(key, str(workspace), need, subject, time.time())
        self._database.put(grants, [msgspec.structs.asdict(grant)])

    def all(self) -> list[Grant]:
        rows = self._database.rows(grants.select().order_by(grants.c.created))
        return [Grant(**row) for row in rows]

    def held(self, workspace: Path) -> set[tuple[Need, str]]:
        """Return the grants that apply in the workspace. Trust in a file applies in all of them."""
        here = [
            each for each in self.all() if each.workspace == str(workspace) or each.need == "trust"
        ]
        return {(each.need, each.subject) for each in here}

    def remove(self, prefix: str) -> Grant:
        """Remove and return the one grant whose id starts with the prefix."""
        found = [each for each in self.all() if prefix and each.id.startswith(prefix.lower())]
        if len(found) != 1:
            raise UsageError(f"No one grant starts with {prefix!r}. See `prime approvals list`.")
        self._database.execute(grants.delete().filter_by(id=found[0].id))
        return found[0]
