"""This is Prime's public Python API. Its names and arguments stay the same in later releases."""

import asyncio
import contextlib
import datetime
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Self, final

from prime.app.local_controls import LocalControls
from prime.app.rewind_and_fork import fork_session, list_rewinds, rewind_session
from prime.core.errors import UsageError
from prime.core.events import Listener, Record, Requested, Result, Scope
from prime.runtime.runtime import Runtime
from prime.sessions.rewind import RewindPlan
from prime.sessions.rewind_requests import Conflicts, Part, PastRewind
from prime.sessions.session import Session
from prime.store.inbox import check_message
from prime.store.spending import Usage
from prime.store.store import SessionInfo


@final
class Client:
    """A client runs and controls sessions. Wherever it takes an id, a unique prefix will do."""

    def __init__(self, cwd: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        """Work in `cwd`. The settings are those of config.toml, and outrank it."""
        self._runtime = Runtime(cwd, settings)
        self._controls = LocalControls(self._runtime)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._runtime.close()

    @contextlib.asynccontextmanager
    async def open(
        self, session: str | None = None, *, on_event: Listener | None = None
    ) -> AsyncIterator[Session]:
        """Own a new or a stored session. Its kernel lives until the block ends."""
        if session is not None:
            self._controls.adopt(session)
        async with self._controls.open(session, on_event=on_event) as opened:
            yield opened

    def sessions(
        self, *, here: bool = False, limit: int | None = None, proxied: bool = False
    ) -> list[SessionInfo]:
        """List sessions, the most recent first. With `here`, list only this folder's."""
        return self._controls.sessions(here=here, limit=limit, proxied=proxied)

    def info(self, session: str) -> SessionInfo:
        """Return a session's title, status and workspace."""
        return self._controls.info(session)

    def events(self, session: str, after: int = 0) -> list[Record]:
        """Return the session's log after that event's number."""
        return self._controls.events(session, after)

    def send(
        self,
        session: str,
        message: str,
        *,
        queue: bool = False,
        pictures: Sequence[bytes] = (),
        typed: str | None = None,
    ) -> None:
        """Steer a running agent at its next step, or with `queue` give it its next turn.

        If no process has the session open, the message waits until it is resumed. If the user
        did not write the message, `typed` has their own words, which alone can become a wish.
        """
        self._controls.send(session, message, queue=queue, pictures=pictures, typed=typed)

    def feedback(self, session: str, good: bool, comment: str = "") -> None:
        """Rate the work so far."""
        self._controls.feedback(session, good, comment)

    def requests(self, session: str) -> list[Requested]:
        """List what the session waits for the user to decide."""
        return self._controls.requests(session)

    def decide(
        self, session: str, request: str, granted: bool, scope: Scope = "once", comment: str = ""
    ) -> None:
        """Answer one of the session's requests."""
        self._controls.decide(session, request, granted, scope, comment)

    def stop(self, session: str) -> None:
        """Ask whichever process runs the session to interrupt it, or one of its subagents."""
        self._controls.stop(session)

    def rewind(
        self,
        session: str,
        step: int | None,
        *,
        dry_run: bool = False,
        only: Part | None = None,
        paths: Sequence[str | os.PathLike[str]] = (),
        conflicts: Conflicts | None = None,
        move_head: bool = False,
        before: int | None = None,
    ) -> RewindPlan:
        """Go back to the end of a step, or with None undo a rewind: by default the last."""
        return rewind_session(
            self._runtime,
            session,
            step,
            dry_run=dry_run,
            only=only,
            paths=paths,
            conflicts=conflicts,
            move_head=move_head,
            before=before,
        )

    def rewinds(self, session: str) -> list[PastRewind]:
        """List the rewinds that a session has had, by the numbers that `before` takes."""
        return list_rewinds(self._runtime, session)

    def fork(
        self, session: str, step: int | None = None, into: str | os.PathLike[str] | None = None
    ) -> RewindPlan:
        """Make a new session from the end of a step, by default the last, in the folder `into`."""
        return fork_session(self._runtime, session, step, into)

    def remove(self, session: str) -> list[Path]:
        """Delete a session with its subagents and saved state. What it spent stays in `usage`.

        Subagents' git worktrees may hold work, so they stay too. Return their folders.
        """
        return self._controls.remove(session)

    def usage(self, days: int = 30) -> list[Usage]:
        """Return the tokens and the cost of the last days, by day and model."""
        first = datetime.date.fromordinal(max(datetime.date.today().toordinal() - days + 1, 1))
        return self._runtime.store.spending.usage(first.isoformat())


def run(task: str, *, cwd: str | os.PathLike[str] | None = None, **settings: Any) -> Result:
    """Do one task in a new session. Where an event loop is running, use `Client.open`."""
    check_message(task)

    async def once() -> Result:
        with Client(cwd, **settings) as client:
            async with client.open() as session:
                return await session.run(task)

    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        raise UsageError("An event loop is running. Use `async with Client().open() as session`.")
    return asyncio.run(once())
