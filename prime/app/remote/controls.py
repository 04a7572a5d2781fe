"""What a front end asks for, as calls of the server's API."""

import base64
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast
from urllib.parse import quote

from msgspec.structs import replace

from prime.app import diffs
from prime.app.local_controls import LocalControls
from prime.app.log_reader import SessionView
from prime.app.remote.api import ServerApi
from prime.app.remote.log_cache import RemoteLogCache
from prime.app.remote.session import RemoteSession
from prime.core import events as e
from prime.core.errors import UsageError
from prime.core.home import Home
from prime.core.picks import remember
from prime.core.settings import Settings, checked, load_settings
from prime.sessions.session import Session
from prime.store.store import AgentInfo, SessionInfo

_OPTIONS = {
    "mode",
    "check",
    "profile",
    "audience",
    "max_steps",
    "max_tokens",
    "max_cost",
    "max_time",
}
_NOT_THERE = "That cannot be done on a server from here. Its API may have it: see /openapi.json."


class RemoteControls(LocalControls):
    """Whatever it inherits and that needs a home of its own is refused."""

    def __init__(self, url: str, cwd: str | None, flags: Mapping[str, Any]) -> None:
        self._options = checked({k: v for k, v in flags.items() if k != "server"}, "the options")
        if others := sorted(self._options.keys() - _OPTIONS):
            raise UsageError(f"The server decides on {others[0]}. Leave that flag out.")
        self._own = replace(load_settings(Home.find(), Path.cwd(), flags), server=url, model=url)
        self._options |= {"cwd": str(Path(cwd).resolve())} if cwd else {}
        self.api, self.last_view = ServerApi(url), cast(SessionView | None, None)
        self.api.call("GET", "sessions", list[SessionInfo], params={"limit": 1})
        self.read = self.mirror = RemoteLogCache(self)

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("__") else UsageError)(_NOT_THERE)

    def close(self) -> None:
        self.api.close()

    @contextlib.asynccontextmanager
    async def open(
        self, session: str | None = None, *, on_event: e.Listener | None = None
    ) -> AsyncIterator[Session]:
        key = self.info(session).id if session else self.create()
        yield cast(Session, RemoteSession(self, key, on_event or (lambda _: None)))

    def create(self, variant: object = None) -> str:
        return self.api.call("POST", "sessions", SessionInfo, json=self._options).id

    def sessions(
        self, *, here: bool = False, limit: int | None = None, proxied: bool = False
    ) -> list[SessionInfo]:
        return self.api.call(
            "GET",
            "sessions",
            list[SessionInfo],
            params={"limit": limit or 1000, "proxied": proxied},
        )

    def info(self, session: str) -> SessionInfo:
        return self.api.call("GET", _at(session), SessionInfo)

    def events(self, session: str, after: int = 0) -> list[e.Record]:
        self.mirror.fetch(session := self.info(session).id)
        return self.mirror.read(session, after=after)

    def remove(self, session: str) -> list[Path]:
        self.api.call("DELETE", _at(session), type(None))
        return []

    def agents(self, session: str) -> list[AgentInfo]:
        return self.api.call("GET", _at(session, "agents"), list[AgentInfo])

    def diff(self, path: str, before: str | None, after: str | None) -> diffs.Diff:
        given = {"path": path, "before": before, "after": after}
        params = {name: each for name, each in given.items() if each is not None}
        return self.api.call("GET", _at(self.mirror.root, "diff"), diffs.Diff, params=params)

    def send(
        self,
        session: str,
        message: str,
        *,
        queue: bool = False,
        pictures: Sequence[bytes] = (),
        typed: str | None = None,
    ) -> None:
        attached = [base64.b64encode(each).decode() for each in pictures]
        self._order(session, "messages", text=message, queue=queue, pictures=attached, typed=typed)

    def run_cell(self, session: str, code: str) -> None:
        self._order(session, "cells", text=code)

    def compact(self, session: str, focus: str) -> None:
        self._order(session, "compact", text=focus)

    def resume(self, session: str) -> None:
        self._order(session, "resume")

    def stop(self, session: str) -> None:
        self._order(session, "interrupt")

    def interrupt(self, agent: str) -> None:
        with contextlib.suppress(UsageError):  # it has just ended
            self.stop(agent)

    def feedback(self, session: str, good: bool, comment: str = "") -> None:
        self._order(session, "feedback", good=good, comment=comment)

    def decide(
        self, session: str, request: str, granted: bool, scope: e.Scope = "once", comment: str = ""
    ) -> None:
        self._order(session, f"requests/{request}", granted=granted, scope=scope, comment=comment)

    def set_mode(self, session: str | None, mode: str) -> None:
        self._options |= (chosen := checked({"mode": mode}, "the command"))
        if session:
            self._order(session, "mode", **chosen)

    def in_use(self, session: str | None) -> Settings:
        """A screen asks this first, and all else that it then shows is of the same glance."""
        self.last_view = self.view(session) if session else None
        mode = {"mode": self._options.get("mode", "auto")}
        theirs = self.last_view.settings if self.last_view else mode
        return replace(self._own, **{name: each for name, each in theirs.items() if each})

    def view(self, agent: str) -> SessionView:
        return self.api.call("GET", _at(agent, "overview"), SessionView)

    def requests(self, session: str) -> list[e.Requested]:
        return self.last_view.requests if self.last_view else []

    def variant_name(self, session: str | None) -> str:
        return self.last_view.variant if self.last_view else "server"

    def settings(self, session: str | None) -> Settings:
        return self._own

    def workspace(self, session: str | None) -> Path:
        """From which the user's commands and pictures are read."""
        return Path.cwd()

    def paths(self, session: str | None) -> list[str]:
        return []

    def withdraw(self, session: str) -> list[tuple[str, str]]:
        return []

    def has_unread(self, session: str) -> bool:
        return bool(self.view(session).overview.unread)

    def switch_model(self, session: str | None, address: object) -> None:
        raise UsageError("The server decides on the model.")

    def is_open(self, session: str) -> bool:
        return False

    def remember_theme(self, name: str) -> None:
        (home := Home.find()).create()
        remember(home, theme=name)

    def _order(self, session: str, route: str, **body: object) -> None:
        self.api.call("POST", _at(session, route), type(None), json=body)


def _at(session: str, route: str = "") -> str:
    return f"sessions/{quote(session, safe='')}/{route}".rstrip("/")
