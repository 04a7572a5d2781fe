"""Carry out what a front end asks for by calling a server's API."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from prime.app import diffs
from prime.app.remote.api import ServerApi, session_path
from prime.app.remote.log_cache import RemoteLogCache, RemoteLogReader
from prime.app.remote.session import RemoteSession
from prime.core import events as e
from prime.core.errors import UsageError
from prime.core.home import Home
from prime.core.settings import Settings, checked, load_settings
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
_LOCAL_ONLY = "That cannot be done on a server from here. Its API may have it: see /openapi.json."


class RemoteControls:
    """These controls act on a server's sessions. `SessionControls` describes each method."""

    def __init__(self, url: str, cwd: str | None, flags: Mapping[str, Any]) -> None:
        given = {name: value for name, value in flags.items() if name != "server"}
        self._options = checked(given, "the options")
        if others := sorted(self._options.keys() - _OPTIONS):
            raise UsageError(f"The server decides on {others[0]}. Leave that flag out.")
        self._local_settings = replace(
            load_settings(Home.find(), Path.cwd(), flags), server=url, model=url
        )
        if cwd:
            self._options["cwd"] = str(Path(cwd).resolve())
        self._api = ServerApi(url)
        # A wrong URL or token fails here, before anything is shown.
        self._api.call("GET", "sessions", list[SessionInfo], params={"limit": 1})
        self._log_cache = RemoteLogCache(self._api)
        self.read = RemoteLogReader(self._api, self._log_cache)

    @property
    def local(self) -> NoReturn:
        raise UsageError(_LOCAL_ONLY)

    def close(self) -> None:
        self._api.close()

    @contextlib.asynccontextmanager
    async def open(
        self, session: str | None = None, *, on_event: e.Listener | None = None
    ) -> AsyncIterator[RemoteSession]:
        key = self.info(session).id if session else self.create()
        yield RemoteSession(self._api, self._log_cache, key, on_event or (lambda _: None))

    def create(self) -> str:
        return self._api.call("POST", "sessions", SessionInfo, json=self._options).id

    def sessions(
        self, *, here: bool = False, limit: int | None = None, proxied: bool = False
    ) -> list[SessionInfo]:
        return self._api.call(
            "GET",
            "sessions",
            list[SessionInfo],
            params={"limit": limit or 1000, "proxied": proxied},
        )

    def info(self, session: str) -> SessionInfo:
        return self._api.info(session)

    def events(self, session: str, after: int = 0) -> list[e.Record]:
        session = self.info(session).id
        self._log_cache.fetch(session)
        return self._log_cache.read(session, after=after)

    def remove(self, session: str) -> list[Path]:
        self._api.call("DELETE", session_path(session), type(None))
        return []

    def agents(self, session: str) -> list[AgentInfo]:
        return self._api.call("GET", session_path(session, "agents"), list[AgentInfo])

    def diff(self, path: str, before: str | None, after: str | None) -> diffs.Diff:
        given = {"path": path, "before": before, "after": after}
        params = {name: each for name, each in given.items() if each is not None}
        return self._api.call(
            "GET", session_path(self.read.root, "diff"), diffs.Diff, params=params
        )

    def send(
        self,
        session: str,
        message: str,
        *,
        queue: bool = False,
        pictures: Sequence[bytes] = (),
        typed: str | None = None,
    ) -> None:
        self._api.send(session, message, queue=queue, pictures=pictures, typed=typed)

    def run_cell(self, session: str, code: str) -> None:
        self._api.post(session, "cells", text=code)

    def compact(self, session: str, focus: str) -> None:
        self._api.post(session, "compact", text=focus)

    def resume(self, session: str) -> None:
        self._api.post(session, "resume")

    def stop(self, session: str) -> None:
        self._api.post(session, "interrupt")

    def interrupt(self, agent: str) -> None:
        self._api.interrupt(agent)

    def feedback(self, session: str, good: bool, comment: str = "") -> None:
        self._api.post(session, "feedback", good=good, comment=comment)

    def decide(
        self, session: str, request: str, granted: bool, scope: e.Scope = "once", comment: str = ""
    ) -> None:
        self._api.post(
            session, f"requests/{request}", granted=granted, scope=scope, comment=comment
        )

    def set_mode(self, session: str | None, mode: str) -> None:
        chosen = checked({"mode": mode}, "the command")
        self._options |= chosen
        if session:
            self._api.post(session, "mode", **chosen)

    def settings_in_use(self, session: str | None) -> Settings:
        """Fetch the session's view, and return its settings.

        A screen calls this first, so all else that it then shows comes from the same view.
        """
        self.read.last_view = self._api.view(session) if session else None
        mode = {"mode": self._options.get("mode", "auto")}
        remote_settings = self.read.last_view.settings if self.read.last_view else mode
        return replace(
            self._local_settings, **{name: each for name, each in remote_settings.items() if each}
        )

    def requests(self, session: str) -> list[e.Requested]:
        return self.read.last_view.requests if self.read.last_view else []

    def variant_name(self, session: str | None) -> str:
        return self.read.last_view.variant if self.read.last_view else "server"

    def settings(self, session: str | None) -> Settings:
        return self._local_settings

    def workspace(self, session: str | None) -> Path:
        return Path.cwd()

    def paths(self, session: str | None) -> list[str]:
        return []

    def withdraw(self, session: str) -> list[tuple[str, str]]:
        return []

    def has_unread(self, session: str) -> bool:
        return bool(self._api.view(session).overview.unread)
