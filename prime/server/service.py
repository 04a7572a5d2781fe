"""What the routes need of Prime, for the one person whose home it is."""

import asyncio
import getpass
import hmac
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from prime.agent.spending_limits import SpendingLimit, daily_limits, reached
from prime.app.client import LIMITS, Client, check_own, folder_at
from prime.core.errors import UsageError
from prime.core.events import CompactionAsked, Json, Mode, UserCell
from prime.core.settings import Settings, checked
from prime.learning.worker_process import WorkerProcess
from prime.library.library import Library
from prime.server import metrics
from prime.server.session_pool import SessionPool
from prime.sessions.profiles import profiled
from prime.store.inbox import Resume, SetMode
from prime.store.store import SessionInfo


class Service(Client):
    _for_one_run = Client._for_one_run - LIMITS  # which then hold for each turn

    def __init__(self, cwd: str | None, token: str = "", **settings: Any) -> None:
        super().__init__(cwd, **{"wait_for_approval": True} | settings)
        self.home, self.store, self.archive = self._home, self._store, self._archive
        self._folder, self._cwd = self._cwd or Path.cwd(), None  # each session keeps its own
        self._token, self.operator = token.encode(), getpass.getuser()
        self.pool, self.learning_worker = (
            SessionPool(self),
            WorkerProcess(self.home, self.store, _studied),
        )
        self.settings = self._settings(self._folder, None)

    def identify(self, token: str) -> str | None:
        return self.operator if token and hmac.compare_digest(token.encode(), self._token) else None

    def visible_audiences(self, person: str) -> list[str] | None:
        """The audiences that they belong to. None where there is no team."""
        return None

    def audience(self, person: str, named: str | None) -> str | None:
        """The one that a new thing of theirs is for."""
        if named:
            raise UsageError("This server has no team. Leave out the audience.")
        return None

    def may_manage(self, person: str, owner: str, audience: str | None) -> bool:
        return True

    def did(self, person: str, action: str, subject: str, detail: str = "") -> None:
        """For a team's audit trail."""

    def reach(self, person: str, session: str) -> SessionInfo:
        return self._store.find(session, self.visible_audiences(person))

    def create(
        self,
        person: str,
        options: Json,
        *,
        cwd: str | None = None,
        audience: str | None = None,
        session: str = "",
        purpose: str | None = None,
    ) -> str:
        session, audience = session or secrets.token_hex(6), self.audience(person, audience)
        options = self.options(options)
        return self._store.create(
            self.workspace_for(session, cwd),
            self._archive.promotions.active(),
            session=session,
            purpose=purpose,
            options=options,
            owner=person,
            audience=audience,
        )

    def options(self, given: Json) -> Json:
        """A new session's, with this server's flags, which a worker does not have."""
        options = checked(given, "the request")
        profiled(replace(self.settings, profile=options.get("profile")))
        options |= {name: self._flags[name] for name in self._flags.keys() - self._for_one_run}
        return dict(msgspec.to_builtins(options))

    def announce_at(self, url: str) -> None:
        """Where it listens, unless the settings know it by another name."""
        self._flags["public_url"] = self.settings.public_url or url
        self.settings = self._settings(self._folder, None)

    async def post(
        self,
        person: str,
        session: str,
        action: str,
        act: Callable[[], object],
        *,
        wakes: bool = True,
    ) -> None:
        """`act` on a session, and see that some process takes that up."""
        await asyncio.to_thread(self._post, person, session, action, act, wakes)
        if wakes:
            self._host(self._store.lineage(session)[0])

    async def rate(self, person: str, session: str, good: bool, comment: str = "") -> None:
        # Not in one commit with a claim that may fail, which would then not be taken back.
        self.did(person, "feedback", session)
        await asyncio.to_thread(self.feedback, session, good, comment)
        if self._store.has_post(session):  # its holder may be about to close it
            await self.post(person, session, "", lambda: None)
        if self.settings.learn != "off":
            self.learning_worker.wake()

    def _post(
        self, person: str, session: str, action: str, act: Callable[[], object], wakes: bool
    ) -> None:
        with self._store.together():
            act()

    def _host(self, root: str) -> None:
        self.pool.wake(root)

    def workspace_for(self, session: str, cwd: str | None) -> Path:
        return folder_at(self._folder / os.path.expanduser(cwd)) if cwd else self._folder  # noqa: PTH111

    def resume(self, session: str) -> None:
        check_own(info := self._whole(session))
        if info.status in ("new", "done", "running") and not self._store.unread(info.id):
            raise UsageError(f"Session {info.id} has no turn to resume: it is {info.status}.")
        self._signal(info.id, Resume())

    def mail(self, session: str, item: UserCell | CompactionAsked) -> None:
        self._mail(self._whole(session).id, item)

    def set_mode(self, session: str, mode: Mode) -> None:
        check_own(info := self._whole(session))
        self._signal(info.id, SetMode(mode))

    def settings_of(self, person: str, audience: str | None = None) -> Settings:
        return self._settings(self._folder, None, audience=self.audience(person, audience))

    def settings_in(self, session: SessionInfo) -> Settings:
        return self._settings(Path(session.workspace), session.id)

    def edition(self, person: str) -> object:
        """It changes whenever their variant or their shelves may have."""
        return self._store.changes.generation(), self.visible_audiences(person)

    def library(self, settings: Settings, tell: Callable[[str], None]) -> Library:
        return Library(self._home, self._store, settings, self._folder, tell)

    def awaits_lessons(self, person: str) -> bool:
        """Whether a correction of theirs is yet to be learned."""
        return bool(self._store.lessons.backlog(urgent=True, audience=self.audience(person, None)))

    def limits(self, person: str) -> list[SpendingLimit]:
        """Return the limits on what the person spends today."""
        return daily_limits(self._store, self.settings, self.audience(person, None))

    def exhausted(self, person: str) -> str | None:
        return reached(self.limits(person))


def _studied(problem: str) -> None:
    if problem:
        metrics.LEARNING_FAILURES.inc()
        logging.getLogger(__name__).warning(problem)
