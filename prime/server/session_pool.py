"""Run sessions in the server's own process, each for as long as it has work and a while more."""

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

News = asyncio.Queue[e.Record | e.Live]

MOST_OPEN = 32  # sessions, each with a kernel. Others wait their turn
_IDLE_SECONDS, _RETRY_SECONDS = 600, 0.5
_UNREAD_NEWS = 1000  # past which a slow follower misses deltas, and never an event
_log = logging.getLogger(__name__)


class SessionPool:
    """Opens a session when something is posted to it, and passes its events to followers."""

    def __init__(self, controls: LocalControls, prepare_workspace: Callable[[str], None]) -> None:
        self._controls = controls
        self._store = controls.runtime.store
        self._prepare_workspace = prepare_workspace
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wanted: set[str] = set()
        self._places = asyncio.Semaphore(MOST_OPEN)
        self._followers: dict[str, set[News]] = defaultdict(set)
        self.closing = False

    def wake(self, session: str) -> None:
        self._wanted.add(session)
        if session not in self._tasks:
            self._tasks[session] = asyncio.create_task(self._host(session))

    def has(self, session: str) -> bool:
        return session in self._tasks

    @contextlib.contextmanager
    def following(self, session: str) -> Iterator[News]:
        self._followers[session].add(news := News(_UNREAD_NEWS))
        try:
            yield news
        finally:
            self._followers[session].remove(news)
            if not self._followers[session]:
                del self._followers[session]

    async def close(self, grace: float) -> None:
        """Turns may end within the grace. Those that wait for a decision would wait in vain."""
        self.closing = True
        deadline = asyncio.get_running_loop().time() + grace
        while self._tasks:
            for session, task in self._tasks.items():
                late = asyncio.get_running_loop().time() >= deadline
                if not task.cancelling() and (late or self._controls.requests(session)):
                    task.cancel()
            await asyncio.wait(self._tasks.values(), timeout=_RETRY_SECONDS)

    async def run(self, session: str, idle: float) -> None:
        """Until it has been idle for so long. Raises InUse if another process has it."""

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
        except Exception as error:  # noqa: BLE001 - the other sessions go on, and this one says why
            self._wanted.discard(session)
            expected = isinstance(error, EXPECTED_FAILURES)
            _log.warning("Session %s: %s", session, error, exc_info=None if expected else error)
            if not opened:
                self.give_up(session, str(error) if expected else f"A bug in Prime: {error!r}")

    def give_up(self, session: str, reason: str) -> None:
        """Its messages stay in its inbox, for a resume."""
        with contextlib.suppress(PrimeError), self._store.together():
            (log := self._store.claim(session)).append(e.TurnEnded("error", reason=reason))
            log.release()

    async def _host(self, session: str) -> None:
        try:
            while session in self._wanted:
                try:
                    async with self._places:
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

    def _on_event(self, news: e.Record | e.Live) -> None:
        for follower in self._followers.get(news.session, ()):
            with contextlib.suppress(asyncio.QueueFull):
                follower.put_nowait(news)
