"""Redraw when there is news, but not too often; and now and then without, for other processes."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from prime.core.errors import PrimeError

POLL_SECONDS = 0.4


class Pulse:
    def __init__(self, rest: float) -> None:
        self._rest = rest
        self._news = asyncio.Event()

    def poke(self) -> None:
        self._news.set()

    async def beat(self, draw: Callable[[], Awaitable[None]], fail: Callable[[str], None]) -> None:
        while True:
            self._news.clear()
            try:
                await draw()
            except PrimeError as error:
                fail(str(error))
            await asyncio.sleep(self._rest)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._news.wait()
