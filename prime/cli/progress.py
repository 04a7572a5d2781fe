"""What the commands that run suites share: a bar with notices above it, and a clean stop."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Awaitable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from tqdm import tqdm

from prime.cli.transcript import TerminalTranscript
from prime.core.events import Live, Notice
from prime.evaluation.suites import find_suite
from prime.runtime.runtime import Runtime
from prime_archive.tasks import Suite
from prime_kernels.output import plain

T = TypeVar("T")
_Bar = tqdm[NoReturn] if TYPE_CHECKING else tqdm


class ProgressBar(_Bar):  # type: ignore[misc,valid-type,unused-ignore]
    def __init__(self, total: int, unit: str) -> None:
        self._stream = sys.stderr  # as it is now: DSPy's own prints are later sent elsewhere
        super().__init__(total=total, unit=unit, disable=None, leave=False, file=self._stream)
        self._transcript = TerminalTranscript(self._stream)

    def say(self, text: str) -> None:
        self.write(plain(text), self._stream)

    def tell(self, news: Notice | Live) -> None:
        if isinstance(news, Notice):
            self.say(news.text)
        else:
            self._transcript.show(news)


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def load_suite(runtime: Runtime, name: str) -> Suite:
    return asyncio.run(find_suite(runtime, name, say))


def until_signal(work: Awaitable[T]) -> tuple[T | None, int]:
    """Its result and 0, or else the number of the signal that stopped it."""

    async def run() -> tuple[T | None, int]:
        task, caught = asyncio.ensure_future(work), [0]

        def stop(number: int) -> None:
            caught.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            return await task, 0
        return None, caught[-1]

    return asyncio.run(run())
