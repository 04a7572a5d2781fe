"""These locks work between processes, and are released when their holder ends."""

import asyncio
import contextlib
import fcntl
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from prime.core.errors import UsageError

_POLL_SECONDS = 0.1


@contextlib.contextmanager
def locked(file: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Hold a file's lock. Unless `wait` is set, raise BlockingIOError if another holds it."""
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with file.open("w+") as lock:  # on NFS, a shared lock needs a file that is open for reading
        fcntl.flock(lock, kind | (0 if wait else fcntl.LOCK_NB))
        yield


@contextlib.contextmanager
def locked_or_refused(file: Path, refusal: str) -> Iterator[None]:
    """Hold a file's lock, or raise UsageError with `refusal` if another process holds it."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(file, wait=False))
        except BlockingIOError:
            raise UsageError(refusal) from None
        yield


@contextlib.asynccontextmanager
async def locked_async(file: Path) -> AsyncIterator[None]:
    """Hold a file's lock, and wait for it without blocking the event loop."""
    with contextlib.ExitStack() as held:
        while True:
            with contextlib.suppress(BlockingIOError):
                held.enter_context(locked(file, wait=False))
                break
            await asyncio.sleep(_POLL_SECONDS)
        yield
