"""The screen is redrawn on events, and polled now and then for the work of other processes."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from prime.core.errors import PrimeError

# These are the times between polls.
BUSY_SECONDS = 0.4
IDLE_SECONDS = 2
_MAX_DRAWING_SHARE = 0.3  # of the time. The rest is left for keys and for the agent.


class Refresher:
    """A refresher redraws on request or after a timeout, but never too often."""

    def __init__(self, min_interval: float) -> None:
        self.busy = False  # whether an agent works
        self._min_interval = min_interval
        self._requested = asyncio.Event()

    def request_refresh(self) -> None:
        self._requested.set()

    async def run(self, draw: Callable[[], Awaitable[None]], fail: Callable[[str], None]) -> None:
        """Keep calling `draw` until cancelled, and pass the text of each `PrimeError` to `fail`."""
        while True:
            self._requested.clear()
            started = time.thread_time()
            try:
                await draw()
            except PrimeError as error:
                fail(str(error))
            took = time.thread_time() - started
            await asyncio.sleep(
                min(max(self._min_interval, took / _MAX_DRAWING_SHARE - took), BUSY_SECONDS)
            )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BUSY_SECONDS if self.busy else IDLE_SECONDS):
                    await self._requested.wait()
