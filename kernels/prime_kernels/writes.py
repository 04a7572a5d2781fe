"""This module separates the files that a session's processes wrote from those that others did."""

import contextlib
import fcntl
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from prime_kernels.supervisor.plan import UNLOGGED


@dataclass
class Writes:
    """This record holds what a session did to files during some span of time."""

    # What the supervisor saw it write. A path that ends with a slash stands for all below it.
    paths: set[str] = field(default_factory=set)
    ran: bool = False  # whether a cell or a command was running
    unlogged: bool = False  # whether one ran with no supervisor to log its writes
    until: int = 0  # the last moment at which it can have written, in nanoseconds
    streamed: set[str] = field(default_factory=set)  # open files that it has written at any time

    def names(self, path: str | Path) -> bool:
        """Return whether the path was logged as written, or as moved with a folder above it."""
        name = str(path) if self.paths else ""
        while name and f"{name}/" not in self.paths:
            name = name.rpartition("/")[0]
        return bool(name) or str(path) in self.paths

    def include(self, path: str | Path) -> bool:
        """Return whether a change to the path counts as the session's own."""
        return self.unlogged or self.names(path)

    def ended_before(self, path: str, moment: int) -> bool:
        """Return whether these writes ended before a change, which is then someone else's."""
        return self.until < moment and path not in self.streamed

    def add(self, other: "Writes") -> None:
        self.paths |= other.paths
        self.ran |= other.ran
        self.unlogged |= other.unlogged
        self.until = max(self.until, other.until)
        self.streamed |= other.streamed


class WriteLog:
    """The write log passes the paths that the supervisor logs to any readers, in any thread."""

    def __init__(self, file: Path, sandboxes: Callable[[], Iterable[int]]) -> None:
        """Prepare to read the log in `file`. `sandboxes` returns the supervisors' process ids."""
        self.file = file
        self.is_kept = False  # whether a supervisor logs the writes of cells
        self._sandboxes = sandboxes
        self._unread: list[Writes] = []
        self._running: list[bool] = []  # for each cell or command, whether it is outside
        self._lock = threading.Lock()

    def reader(self) -> Callable[[], Writes]:
        """Return a function that gives the writes since it was last called."""
        index = len(self._unread)
        self._unread.append(Writes())
        positions: dict[str, int | None] = {}

        def read() -> Writes:
            with self._lock:
                self._collect()
                writes = self._unread[index]
                # A file that is still open can change again with no call that is logged.
                sandboxes = self._sandboxes() if writes.paths else ()
                held = dict(_open_for_writing(sandboxes, writes.paths))
                writes.streamed = {
                    path for path, position in positions.items() if held.get(path) != position
                }
                positions.clear()
                positions.update(held)
                self._unread[index] = Writes({*held})
                return writes

        return read

    @contextlib.contextmanager
    def running(self, *, outside: bool = False) -> Iterator[None]:
        """Mark the time in which a cell runs, or in which something `outside` works for it."""
        with self._lock:
            self._running.append(outside)
        try:
            yield
        finally:
            with self._lock:
                self._collect()
                self._running.remove(outside)

    def _collect(self) -> None:
        paths = set()
        with contextlib.suppress(FileNotFoundError), self.file.open("r+b") as file:
            if paths := read_paths(file):
                file.truncate(0)
        if os.fsdecode(UNLOGGED) in paths:
            self.is_kept = False
        ran = bool(self._running)
        new = Writes(paths, ran, unlogged=any(self._running) or (ran and not self.is_kept))
        new.until = time.time_ns() if ran or paths else 0
        for writes in self._unread:
            writes.add(new)


def _open_for_writing(
    processes: Iterable[int], paths: set[str]
) -> Iterator[tuple[str, int | None]]:
    """Yield those of the paths that these processes and their descendants hold open for writing.

    Each comes with the position in it, which moves as it is written. A file that is open for
    reading too, such as a database, has none. psutil would read every process of the machine.
    """
    for process in processes:
        with contextlib.suppress(OSError):  # it has just ended
            for link in os.scandir(f"/proc/{process}/fd"):
                with contextlib.suppress(OSError):
                    mode = link.stat(follow_symlinks=False).st_mode
                    if mode & stat.S_IWUSR and (path := os.readlink(link.path)) in paths:  # noqa: PTH115
                        position = Path(f"/proc/{process}/fdinfo", link.name).read_text().split()[1]
                        yield path, None if mode & stat.S_IRUSR else int(position)
        with contextlib.suppress(OSError):
            for thread in os.scandir(f"/proc/{process}/task"):
                with contextlib.suppress(OSError):
                    children = Path(thread.path, "children").read_text().split()
                    yield from _open_for_writing(map(int, children), paths)


def read_paths(log: BinaryIO) -> set[str]:
    """Return the paths in a supervisor's log, which stays locked until it is closed."""
    fcntl.flock(log, fcntl.LOCK_EX)
    return set(os.fsdecode(log.read()).split("\0")[:-1])
