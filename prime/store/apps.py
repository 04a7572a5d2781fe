"""This module stores the web apps that sessions have published."""

from collections.abc import Collection
from urllib.parse import urlsplit

import msgspec

from prime.core.errors import Missing
from prime.core.settings import Settings
from prime.store.database import Database
from prime.store.schema import apps, of_audiences


class App(msgspec.Struct, frozen=True):
    """An app is a web server that a session has published, with the command that starts it."""

    id: str
    session: str  # in whose workspace it runs
    name: str
    audience: str | None
    owner: str
    command: str
    port: int
    updated: float

    def url(self, settings: Settings) -> str:
        """Return the app's URL. Each app has its own origin, so none can read another's pages."""
        server = urlsplit(settings.public_url or "")
        port = f":{server.port}" if server.port else ""
        return f"{server.scheme}://{self.id}.{settings.apps_domain}{port}"


class AppTable:
    """The table stores published apps, and finds those that an audience may see."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, app: App) -> None:
        self._database.put(apps, [msgspec.structs.asdict(app)])

    def all(self, audiences: Collection[str] | None, **equal: str) -> list[App]:
        """Return the apps of the audiences whose columns match `equal`, oldest first."""
        query = apps.select().where(of_audiences(apps, audiences)).filter_by(**equal)
        return [App(**row) for row in self._database.rows(query.order_by(apps.c.updated))]

    def get(self, key: str, audiences: Collection[str] | None) -> App:
        if not (found := self.all(audiences, id=key)):
            raise Missing("There is no such app, or it is not shared with you.")
        return found[0]

    def hand_over(self, session: str, owner: str, audience: str) -> None:
        """Give every app of the session a new owner and audience."""
        own = apps.update().filter_by(session=session)
        self._database.execute(own.values(owner=owner, audience=audience))

    def exists(self, key: str) -> bool:
        return bool(self._database.rows(apps.select().filter_by(id=key)))

    def remove(self, app: App) -> None:
        self._database.execute(apps.delete().filter_by(id=app.id))
