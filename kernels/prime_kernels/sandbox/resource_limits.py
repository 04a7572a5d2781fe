"""This module limits memory and processes from outside the sandbox, where no cell can stop it."""

import asyncio
import contextlib
from collections.abc import Callable

import psutil

from prime_kernels.sandbox.policy import Sandbox

POLL_SECONDS = 0.2


async def enforce(root: int, sandbox: Sandbox, notify: Callable[[str], None]) -> None:
    """Kill processes whenever those below `root` pass the sandbox's limits, until `root` ends."""
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            if breach := await asyncio.to_thread(_enforce_once, psutil.Process(root), sandbox):
                notify(breach)
        except psutil.NoSuchProcess:
            return


def _enforce_once(root: psutil.Process, sandbox: Sandbox) -> str | None:
    descendants = root.children(recursive=True)
    if sandbox.processes and len(descendants) > sandbox.processes:
        _kill(root, *descendants)  # all, as the survivors of a fork bomb would fill it again
        return f"The sandbox passed its limit of {sandbox.processes} processes, and was restarted."
    if sandbox.memory and sum(_memory(each, exact=False) for each in descendants) > sandbox.memory:
        sizes = {each: _memory(each, exact=True) for each in descendants}
        if sum(sizes.values()) > sandbox.memory:
            _kill(max(sizes, key=sizes.__getitem__))
            limit = f"{sandbox.memory / 2**20:,.0f} MiB"
            return f"The sandbox passed its limit of {limit}, so its largest process was killed."
    return None


def _memory(process: psutil.Process, *, exact: bool) -> int:
    """Return a process's size in bytes. The exact size counts shared pages once, and is slower."""
    with contextlib.suppress(psutil.Error):
        if exact and psutil.LINUX:
            with contextlib.suppress(psutil.AccessDenied):
                return process.memory_full_info().pss
        return process.memory_info().rss
    return 0


def _kill(*processes: psutil.Process) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
