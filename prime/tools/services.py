"""This module is the host's side of the `blobs`, `publish`, `schedule` and `secret` helpers.

What they manage outlives a session. A session reads what all of its audience may see, and changes
only what is that audience's own.
"""

import base64
import contextlib
import datetime
import re
import secrets
import shlex
import time
import zoneinfo
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from prime.agent.extension import Permissions
from prime.core import masking
from prime.core.audiences import EVERYONE
from prime.core.errors import Missing, PrimeError
from prime.core.events import Json
from prime.core.home import Home
from prime.core.settings import Settings
from prime.store.apps import App
from prime.store.schedules import Schedule
from prime.store.store import Store
from prime.store.team_secrets import TeamSecretTable
from prime.tools.blobs import BlobStore
from prime_kernels.kernel import HostCall

MOST_APPS = 100  # of one audience
_COMMAND_CHARACTERS = 10_000


class ServiceCalls:
    """These host calls give one session its audience's blobs, apps, schedules and secrets."""

    def __init__(
        self, home: Home, store: Store, settings: Settings, session: str, masked: masking.Secrets
    ) -> None:
        self._masked_secrets = masked
        self._store = store
        self._settings = settings
        self._session = session
        self._blobs = BlobStore(home, settings.blobs_url)
        self._secrets = TeamSecretTable(home, store.database)
        self._audience = settings.audience
        self.announce: Callable[[str], None] = lambda _: None

    def host_calls(self) -> dict[str, list[HostCall]]:
        """Return the host calls of each helper that the settings enable."""
        found: dict[str, list[HostCall]] = {}
        if self._settings.public_url or self._settings.blobs_url:
            found["blobs"] = [self.blob_put, self.blob_get, self.blob_list, self.blob_delete]
        if self._settings.public_url:
            found["publish"] = [self.publish, self.unpublish]
            found["schedule"] = [self.schedule_create, self.schedule_list, self.schedule_delete]
        if self._audience:
            found["secret"] = [self.secret]
        return found

    async def blob_put(self, permissions: Permissions, key: str, content: str) -> None:
        self._authorise_change(permissions, "put blob", key)
        await self._blobs.put(self._audience, key, base64.b64decode(content))

    async def blob_get(self, _: Permissions, key: str) -> str:
        """Return a blob in base64, from the first visible audience that has the key."""
        for audience in self._visible_audiences() or [None]:
            with contextlib.suppress(Missing):
                content = await self._blobs.get(audience, key)
                self._note_read(audience)
                return base64.b64encode(content).decode()
        raise Missing(f"There is no blob {key!r}. blobs.list() has their keys.")

    async def blob_list(self, _: Permissions, start: str) -> dict[str, int]:
        """Return the size of each visible blob whose key begins with `start`."""
        found = [
            blob
            for each in self._visible_audiences() or [None]
            for blob in await self._blobs.list(each, start)
        ]
        self._note_read(*(blob.audience for blob in found))
        return {blob.key: blob.size for blob in reversed(found)}

    async def blob_delete(self, permissions: Permissions, key: str) -> None:
        self._authorise_change(permissions, "delete blob", key)
        await self._blobs.delete(self._audience, key)

    async def publish(
        self, permissions: Permissions, name: str, folder: str, command: str | None, port: int
    ) -> str:
        """Register or update an app, and return its URL. With no command, serve the folder."""
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,39}", name):
            raise PrimeError("An app's name has up to 40 small letters, digits and hyphens.")
        if self._settings.remote:
            raise PrimeError("An app cannot be published from a remote kernel.")
        serve = command or f"python -P -m http.server --bind 127.0.0.1 {port}"
        command = f"cd {shlex.quote(folder)} && {serve}"
        is_valid_port = isinstance(port, int) and 1024 <= port <= 65535
        if not is_valid_port or len(command) > _COMMAND_CHARACTERS:
            raise PrimeError("Give a port from 1024 to 65535, and put a long command in a file.")
        self._authorise_change(permissions, "publish", name)
        own = self._own_apps()
        if name not in own and len(own) >= MOST_APPS:
            raise PrimeError(f"There are {MOST_APPS} apps already. Use publish.delete(name).")
        key = f"{name}-{secrets.token_hex(4)}"
        app = own.get(name) or App(
            key, self._session, name, self._audience, self._actor(), "", 0, 0
        )
        self._store.apps.save(
            replace(app, session=self._session, command=command, port=port, updated=time.time())
        )
        self.announce(f"Published {app.url(self._settings)}")
        return app.url(self._settings)

    async def unpublish(self, permissions: Permissions, name: str) -> None:
        own = self._own_apps()
        if name not in own:
            raise Missing(f"There is no app {name!r}. There are: {', '.join(own) or 'none'}.")
        self._authorise_change(permissions, "unpublish", name)
        self._store.apps.remove(own[name])

    async def schedule_create(
        self, permissions: Permissions, cron: str, task: str, zone: str | None
    ) -> Json:
        self._authorise_change(permissions, "schedule", cron)
        made = self._store.schedules.add(
            cron,
            zone,
            task,
            owner=self._actor(),
            audience=self._audience,
            workspace=self._store.find(self._session).workspace,
            options=self._store.options(self._session),
        )
        self.announce(f"Scheduled {made.id} for {made.cron} in {made.zone}.")
        return _schedule_as_json(made)

    async def schedule_list(self, _: Permissions) -> list[Json]:
        found = self._store.schedules.all(self._own_audiences())
        self._note_read(*(each.audience for each in found))
        return list(map(_schedule_as_json, found))

    async def schedule_delete(self, permissions: Permissions, key: str) -> None:
        self._authorise_change(permissions, "unschedule", key)
        self._store.schedules.remove(key, self._own_audiences())

    async def secret(self, _: Permissions, name: str | None) -> Any:
        """Return a secret, and mask it from now on. With no name, list the secrets' names."""
        if name is None:
            found = self._secrets.names(self._visible_audiences() or [])
            self._note_read(*(audience for audience, _ in found))
            return sorted({name for _, name in found})
        value = self._secrets.get(name, self._visible_audiences() or [])
        self._masked_secrets.add(name, value)
        self._store.lessons.note_secret(self._session, time.time())
        self._store.audit.add(self._actor(), "use secret", self._session, name)
        return value

    def _own_audiences(self) -> list[str] | None:
        return [self._audience] if self._audience else None

    def _visible_audiences(self) -> list[Any] | None:
        return self._store.people.visible_audiences(self._audience) if self._audience else None

    def _own_apps(self) -> dict[str, App]:
        """Return the audience's apps by name, or without a team those of the workspace.

        They are not only this session's, so that a later session can update one.
        """
        this_session = self._store.find(self._session)
        return {
            app.name: app
            for app in self._store.apps.all(self._visible_audiences())
            if (publisher := self._store.find(app.session)).audience == this_session.audience
            and (this_session.audience or publisher.workspace == this_session.workspace)
        }

    def _actor(self) -> str:
        return self._store.people.payer(self._session) or self._store.find(self._session).owner

    def _authorise_change(self, permissions: Permissions, action: str, detail: str) -> None:
        """Refuse a change in plan mode, and otherwise add it to a team's audit log."""
        if permissions.mode == "plan":
            raise PrimeError("Plan mode changes nothing.")
        if self._audience:
            self._store.audit.add(self._actor(), action, self._session, str(detail))

    def _note_read(self, *audiences: str | None) -> None:
        """Mark the session as having read private data, if any of the audiences is private."""
        if set(audiences) - {None, EVERYONE}:
            self._store.lessons.note_private(self._session)


def _schedule_as_json(schedule: Schedule) -> Json:
    due = datetime.datetime.fromtimestamp(schedule.due, zoneinfo.ZoneInfo(schedule.zone))
    return {
        "id": schedule.id,
        "cron": schedule.cron,
        "task": schedule.task,
        "next": due.isoformat(),
    }
