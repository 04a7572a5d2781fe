"""A session that a server runs, as `prime run` and the TUI see it."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, cast

from prime.agent.budget import Budget
from prime.app.remote.api import PATIENCE_SECONDS, ServerApi
from prime.app.remote.log_cache import RemoteLogCache
from prime.core import events as e
from prime.core.errors import UsageError
from prime.core.settings import Settings
from prime.core.text import well_formed


class RemoteSession:
    """Follows a session's events on a server, and posts its task there."""

    def __init__(
        self, api: ServerApi, log_cache: RemoteLogCache, session: str, listener: e.Listener
    ) -> None:
        self.id = session
        self._api = api
        self._log_cache = log_cache
        self._listener = listener
        self._task: str | None = None
        self._typed: str | None = None
        self._pictures: Sequence[bytes] = ()
        self._stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def post(
        self,
        task: str,
        inputs: Mapping[str, BinaryIO] | None = None,
        *,
        pictures: Sequence[bytes] = (),
        typed: str | None = None,
    ) -> None:
        if inputs:
            raise UsageError("A server takes no --input. Upload it to /v1/blobs.")
        self._task, self._pictures, self._typed = task, pictures, typed

    def stop(self, reason: str) -> None:
        self._api.interrupt(self.id)
        if not self._stopped.done():
            self._stopped.set_result(reason)

    async def serve(self) -> None:
        await asyncio.to_thread(self._log_cache.fetch, self.id)
        async for news in self._api.follow(
            self.id, len(self._log_cache.read(self.id)), self._lost, self._found
        ):
            if isinstance(news, e.Record):
                self._log_cache.add(news)
            self._listener(news)

    async def run(self) -> e.Result:
        budget = Budget(Settings())
        turn = asyncio.ensure_future(self._turn(budget))
        either: list[asyncio.Future[Any]] = [turn, self._stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        stopped = turn.cancel()
        end = (
            e.TurnEnded("interrupted", reason=self._stopped.result()) if stopped else turn.result()
        )
        return e.Result(
            self.id, end.status, end.answer, budget.steps, budget.tokens, budget.cost, end.reason
        )

    def _lost(self, why: str) -> None:
        self._tell(f"{why} Trying again for {PATIENCE_SECONDS} s.")

    def _found(self) -> None:
        """A server that was killed in a turn does not take it up again by itself."""
        if (
            self._api.info(self.id).status == "interrupted"
            or self._api.view(self.id).overview.unread
        ):
            [*_, last] = [None, *self._api.log(self.id, limit=-1)]
            if (
                not (last and isinstance(last.event, e.TurnEnded))
                or self._api.view(self.id).overview.unread
            ):
                self._tell("The server is back, and goes on from where it stopped.")
                with contextlib.suppress(UsageError):  # a worker has taken it up meanwhile
                    self._api.order(self.id, "resume")

    def _tell(self, text: str) -> None:
        """The log is the server's, so this notice has no number in it."""
        self._listener(e.Record(self.id, 0, time.time(), e.Notice(text)))

    async def _turn(self, budget: Budget) -> e.TurnEnded:
        begun = self._task is None
        [*_, last] = [None, *self._api.log(self.id, limit=-1)]
        if self._task is not None:
            self._api.send(
                self.id, self._task, queue=True, pictures=self._pictures, typed=self._typed
            )
        elif (status := self._api.info(self.id).status) == "done":
            return cast(e.TurnEnded, self._api.log(self.id, limit=-1, kind="turn_ended")[0].event)
        elif status != "running":
            self._api.order(self.id, "resume")
        after = last.number if last else 0
        async for news in self._api.follow(self.id, after, self._lost, self._found):
            self._listener(news)
            if isinstance(news, e.Record):
                budget.apply(event := news.event)
                begun |= isinstance(event, e.UserMessage) and event.text == well_formed(
                    self._task or ""
                )
                if isinstance(event, e.TurnEnded) and (begun or event.status != "done"):
                    return event
        raise AssertionError("it follows for ever")
