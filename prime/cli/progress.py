"""Commands that run suites share this progress bar, and this way to stop on a signal."""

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
    """This progress bar is drawn on stderr, and prints notices above itself."""

    def __init__(self, total: int, unit: str) -> None:
        self._stream = sys.stderr  # as it is now: DSPy's own prints are later sent elsewhere
        super().__init__(total=total, unit=unit, disable=None, leave=False, file=self._stream)
        self._transcript = TerminalTranscript(self._stream)

    def print_notice(self, text: str) -> None:
        """Print a line above the bar."""
        self.write(plain(text), self._stream)

    def on_event(self, item: Notice | Live) -> None:
        if isinstance(item, Notice):
            self.print_notice(item.text)
        else:
            self._transcript.show(item)


def print_notice(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def load_suite(runtime: Runtime, name: str) -> Suite:
    return asyncio.run(find_suite(runtime, name, print_notice))


def until_signal(work: Awaitable[T]) -> tuple[T | None, int]:
    """Run the work, and cancel it on SIGINT or SIGTERM.

    Return its result and 0, or else None and the number of the signal.
    """

    async def run() -> tuple[T | None, int]:
        task = asyncio.ensure_future(work)
        caught = 0

        def stop(number: int) -> None:
            nonlocal caught
            caught = number
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            return await task, 0
        return None, caught

    return asyncio.run(run())
