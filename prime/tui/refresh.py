"""Redraw when there is news, but not too often; and now and then without, for other processes."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from prime.core.errors import PrimeError

BUSY_SECONDS, IDLE_SECONDS = 0.4, 2  # between polls
_SHARE = 0.3  # of the time, at most, that drawing takes: the rest is for keys and for the agent


class Refresher:
    def __init__(self, rest: float) -> None:
        self.busy = False  # whether an agent works
        self._rest = rest
        self._news = asyncio.Event()

    def poke(self) -> None:
        self._news.set()

    async def beat(self, draw: Callable[[], Awaitable[None]], fail: Callable[[str], None]) -> None:
        while True:
            self._news.clear()
            started = time.thread_time()
            try:
                await draw()
            except PrimeError as error:
                fail(str(error))
            took = time.thread_time() - started
            await asyncio.sleep(min(max(self._rest, took / _SHARE - took), BUSY_SECONDS))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BUSY_SECONDS if self.busy else IDLE_SECONDS):
                    await self._news.wait()
