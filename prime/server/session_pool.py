"""This module runs sessions in the server's process, each until it has been idle for a while."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator

from prime.app.local_controls import LocalControls
from prime.core import events as e
from prime.core.errors import InUse, PrimeError, StoreError
from prime.server import metrics
from prime.sessions.agent_runner import EXPECTED_FAILURES

EventQueue = asyncio.Queue[e.Record | e.Live]

MOST_OPEN = 32  # sessions, each with a kernel. Others wait their turn
_IDLE_SECONDS = 600
_RETRY_SECONDS = 0.5
_MAX_UNREAD = 1000  # past which a slow follower misses deltas, but never a logged event
_log = logging.getLogger(__name__)


class SessionPool:
    """The pool opens a session when something is posted to it, and passes on its events."""

    def __init__(self, controls: LocalControls, prepare_workspace: Callable[[str], None]) -> None:
        self._controls = controls
        self._store = controls.runtime.store
        self._prepare_workspace = prepare_workspace
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wanted: set[str] = set()
        self._slots = asyncio.Semaphore(MOST_OPEN)
        self._followers: dict[str, set[EventQueue]] = defaultdict(set)
        self.closing = False

    def wake(self, session: str) -> None:
        """Start running the session, unless the pool runs it already."""
        self._wanted.add(session)
        if session not in self._tasks:
            self._tasks[session] = asyncio.create_task(self._run_while_wanted(session))

    def has(self, session: str) -> bool:
        return session in self._tasks

    @contextlib.contextmanager
    def following(self, session: str) -> Iterator[EventQueue]:
        """Yield a queue that receives the session's events for the length of the block."""
        self._followers[session].add(queue := EventQueue(_MAX_UNREAD))
        try:
            yield queue
        finally:
            self._followers[session].remove(queue)
            if not self._followers[session]:
                del self._followers[session]

    async def close(self, grace: float) -> None:
        """Give turns `grace` seconds to end. Cancel at once those that wait for a decision."""
        self.closing = True
        deadline = asyncio.get_running_loop().time() + grace
        while self._tasks:
            for session, task in self._tasks.items():
                late = asyncio.get_running_loop().time() >= deadline
                if not task.cancelling() and (late or self._controls.requests(session)):
                    task.cancel()
            await asyncio.wait(self._tasks.values(), timeout=_RETRY_SECONDS)

    async def run(self, session: str, idle: float) -> None:
        """Run a session until it is idle for `idle` seconds. Raise `InUse` if it is held."""

        def has_waited(seconds: float) -> bool:
            self._wanted.discard(session)
            return seconds >= idle or self.closing or len(self._tasks) > MOST_OPEN

        opened = None
        try:
            self._prepare_workspace(session)
            with metrics.SESSIONS.track_inprogress():
                async with self._controls.open(session, on_event=self._on_event) as opened:
                    await opened.serve(has_waited)
        except (InUse, StoreError):
            raise
        except Exception as error:  # noqa: BLE001 - other sessions go on, and this one logs why
            self._wanted.discard(session)
            expected = isinstance(error, EXPECTED_FAILURES)
            _log.warning("Session %s: %s", session, error, exc_info=None if expected else error)
            if not opened:
                self.give_up(session, str(error) if expected else f"A bug in Prime: {error!r}")

    def give_up(self, session: str, reason: str) -> None:
        """End the session's turn with an error. Its messages stay in its inbox, for a resume."""
        with contextlib.suppress(PrimeError), self._store.transaction():
            (log := self._store.claim(session)).append(e.TurnEnded("error", reason=reason))
            log.release()

    async def _run_while_wanted(self, session: str) -> None:
        try:
            while session in self._wanted:
                try:
                    async with self._slots:
                        await self.run(session, _IDLE_SECONDS)
                except InUse:  # its holder reads the inbox, unless it ends first
                    await asyncio.sleep(_RETRY_SECONDS)
                    if not self._store.unread(session):
                        return
        except StoreError as error:
            _log.warning("Session %s: %s", session, error)
        finally:
            self._wanted.discard(session)
            del self._tasks[session]

    def _on_event(self, event: e.Record | e.Live) -> None:
        for follower in self._followers.get(event.session, ()):
            with contextlib.suppress(asyncio.QueueFull):
                follower.put_nowait(event)
