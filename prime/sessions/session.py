"""A session that this process owns. Its kernel lasts from turn to turn, until it is closed."""

import asyncio
import contextlib
import time

from prime.agent.journal import Journal
from prime.agent.loop import Agent
from prime.agent.prompts import Briefing
from prime.agent.replies import Replies
from prime.core.errors import PrimeError, StoreError, UsageError
from prime.core.events import Json, Listener, Live, Notice, Record, Result, TurnEnded
from prime.core.home import Home
from prime.models.choice import choose, fallbacks
from prime.models.model import Model
from prime.sessions.budget import Budget
from prime.sessions.workplace import start_launcher
from prime.store.holders import HEARTBEAT_SECONDS
from prime.store.log import Log
from prime_kernels.errors import KernelError

_INBOX_SECONDS = 0.25


class Session:
    def __init__(
        self, log: Log, briefing: Briefing, home: Home, options: Json, listener: Listener
    ) -> None:
        """`options` are the settings that a resume keeps."""
        self.id = log.session
        self._log, self._briefing, self._home = log, briefing, home
        self._settings, self._options, self._listener = briefing.settings, options, listener
        self._budget = Budget(self._settings)
        self._journal = Journal(log, self._hear)
        self._cleanup = contextlib.AsyncExitStack()
        self._agent: Agent | None = None
        self._models: list[Model] = []
        self._running: asyncio.Task[TurnEnded] | None = None
        self._stopped: TurnEnded | None = None

    async def run(self, task: str | None = None) -> Result:
        """Add a turn, or with no task go on where the session stopped."""
        if self._running:
            raise UsageError("This session is in a turn. Await it, or steer it with Client.send.")
        if task is not None:
            self._log.post(task)
        self._budget, ending = Budget(self._settings), self._journal.turn.ended
        if not (ending and ending.status == "done") or self._log.has_messages():
            try:
                ending = await self._supervised_turn()
            except StoreError as error:
                ending = TurnEnded("error", reason=str(error))
        spent = self._budget.steps, self._budget.tokens, self._budget.cost
        return Result(self.id, ending.status, ending.answer, *spent, ending.reason)

    def stop(self, reason: str = "Stopped by the user.") -> None:
        """Interrupt the running turn. The kernel keeps its variables."""
        self._end(TurnEnded("interrupted", reason=reason))

    def notify(self, text: str) -> None:
        self._journal.record(Notice(text))

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def _supervised_turn(self) -> TurnEnded:
        self._log.take_stop()  # one that came too late for an earlier turn
        self._log.update(status="running", options=self._options)
        self._stopped = None
        self._running = turn = asyncio.create_task(self._turn())
        try:
            await self._watch(turn)
        finally:  # also if the caller is cancelled, or the lease is lost
            self.stop()
            await asyncio.wait([turn])
            self._running = None
            assert self._stopped
            failure = None if turn.cancelled() else turn.exception()
            if failure:
                ending = TurnEnded("error", reason=str(failure))
            else:
                ending = self._stopped if turn.cancelled() else turn.result()
            self._journal.record(ending)
        if failure and (isinstance(failure, UsageError) or not _is_expected(failure)):
            raise failure
        return ending

    async def _watch(self, turn: asyncio.Task[TurnEnded]) -> None:
        started = beaten = time.monotonic()
        limit = self._settings.max_time
        while not (await asyncio.wait([turn], timeout=_INBOX_SECONDS))[0]:
            now = time.monotonic()
            if self._log.take_stop():
                self.stop()
            if limit and now - started >= limit:
                self._end(TurnEnded("limit", reason=f"The limit of {limit:g} s was reached."))
            if now - beaten >= HEARTBEAT_SECONDS:
                self._log.update()
                beaten = now

    def _end(self, ending: TurnEnded) -> None:
        if self._running and not self._stopped:  # once only, so that the cell's result is saved
            self._stopped = ending
            self._running.cancel()

    async def _turn(self) -> TurnEnded:
        if not self._agent:  # first, so that the kernel warms up while the model connects
            workspace = self._briefing.workspace
            launcher = await start_launcher(
                self._settings, self._home, workspace, self.id, self.notify
            )
            self._cleanup.push_async_callback(launcher.close)
            self._agent = Agent(self._briefing, self._journal, launcher)
            self._cleanup.callback(self._agent.close)
        self._journal.take_messages()
        self._models = self._models or await self._open_models()
        replies = Replies(self._models, self._briefing, self._journal)
        return await self._agent.run_turn(replies, self._budget.exhausted)

    async def _open_models(self) -> list[Model]:
        address, why = await choose(self._settings)
        if not self._settings.model:
            self.notify(f"Using {address.name}, {why}.")
        place = {"base_url": self._settings.base_url or address.url, "model": address.name}
        self._options |= {name: value for name, value in place.items() if value}
        self._log.update(options=self._options)
        models = []
        for each in (address, *fallbacks(self._settings)):
            models.append(Model(each, self._settings, self._home.cache))
            self._cleanup.push_async_callback(models[-1].close)
        return models

    def _hear(self, news: Record | Live) -> None:
        if isinstance(news, Record):
            self._budget.apply(news.event)
        self._listener(news)


def _is_expected(failure: BaseException) -> bool:
    return isinstance(failure, PrimeError | KernelError | OSError)
