"""This module stores a team's secrets. The key is in the home, never in the database."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import sqlalchemy as sa

from prime.core.errors import Missing, StoreError
from prime.core.home import Home
from prime.core.locks import locked
from prime.store.database import Database
from prime.store.schema import secrets

if TYPE_CHECKING:
    from cryptography.fernet import Fernet


def cipher(home: Home) -> "Fernet":
    """Return a cipher with the home's key, which is generated on first use."""
    from cryptography.fernet import Fernet

    with locked(home.data / "key.lock"):
        (file := home.data / "key").touch(0o600)
        if not file.read_bytes():
            file.write_bytes(Fernet.generate_key())
        return Fernet(file.read_bytes())


class TeamSecretTable:
    """The table stores secrets encrypted, so that a copy of the database reveals none."""

    def __init__(self, home: Home, database: Database) -> None:
        self._home = home
        self._database = database

    def put(self, audience: str, name: str, value: str) -> None:
        sealed = cipher(self._home).encrypt(value.encode())
        self._database.put(secrets, [{"audience": audience, "name": name, "sealed": sealed}])

    def names(self, audiences: Collection[str]) -> list[tuple[str, str]]:
        """Return the audience and the name of each secret of these audiences."""
        query = sa.select(secrets.c.audience, secrets.c.name).order_by(secrets.c.name)
        rows = self._database.rows(query.where(secrets.c.audience.in_(audiences)))
        return [(row["audience"], row["name"]) for row in rows]

    def get(self, name: str, audiences: list[str]) -> str:
        """Return the secret's value, from the first of the audiences that has one of that name."""
        from cryptography.fernet import InvalidToken

        query = secrets.select().filter_by(name=name).where(secrets.c.audience.in_(audiences))
        if not (rows := self._database.rows(query)):
            raise Missing(f"There is no secret {name!r} that all who are here may see.")
        nearest = min(rows, key=lambda row: audiences.index(row["audience"]))
        try:
            return cipher(self._home).decrypt(nearest["sealed"]).decode()
        except InvalidToken:
            raise StoreError(
                f"{name} was sealed with another key. Give all machines one home, or set it again."
            ) from None

    def remove(self, audience: str, name: str) -> None:
        if not self._database.execute(secrets.delete().filter_by(audience=audience, name=name)):
            raise Missing(f"{audience} has no secret {name!r}.")
