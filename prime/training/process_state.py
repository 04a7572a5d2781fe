"""The processes of one home learn from files whether training is paused or under way."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx2
import msgspec

from prime.core.home import Home
from prime.core.locks import locked_or_refused
from prime.models.adapter_servers import Vllm
from prime.models.base import Outage
from prime.models.http import Endpoint
from prime.models.selection import ModelAddress
from prime.store import leases


@dataclass(frozen=True)
class ProcessRole:
    """A role, such as the trainer's, is held by only one process at a time."""

    file: Path
    taken: str  # the error message for a second process

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the role within the block. Raise if another process has it."""
        with locked_or_refused(self.file.with_suffix(".lock"), self.taken):
            self.file.write_text(leases.this_process())
            try:
                yield
            finally:
                self.file.unlink(missing_ok=True)

    def is_held(self) -> bool:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return leases.is_alive(self.file.read_text(), 0)
        return False


class TrainingState:
    """The state records a pause, who trains and watches, and any vLLM that was put to sleep."""

    def __init__(self, home: Home) -> None:
        folder = home.data / "training"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._pause = folder / "paused"
        self._asleep = folder / "asleep.json"  # has the address of a vLLM that was put to sleep
        self.trainer = ProcessRole(
            folder / "trainer", "Prime is training already. See `prime train status`."
        )
        self.watcher = ProcessRole(folder / "watcher", "`prime train watch` is running already.")

    @property
    def paused(self) -> bool:
        return self._pause.exists()

    def pause(self) -> None:
        self._pause.touch()

    def resume(self) -> None:
        self._pause.unlink(missing_ok=True)

    def note_sleep(self, address: ModelAddress) -> None:
        """Record that a vLLM is being put to sleep, so that any process can wake it."""
        self._asleep.write_bytes(msgspec.json.encode(address))

    @property
    def left_asleep(self) -> bool:
        """Return whether a run that was killed has left vLLM asleep."""
        return self._asleep.exists() and not self.trainer.is_held()

    async def wake(self) -> None:
        """Wake the vLLM that was put to sleep, if there is one."""
        if self._asleep.exists():
            address = msgspec.json.decode(self._asleep.read_bytes(), type=ModelAddress)
            try:
                async with contextlib.aclosing(Endpoint(str(address.url), address.key)) as server:
                    await Vllm(server, address.served_name).wake()
            except Outage as error:
                if not isinstance(error.__cause__, httpx2.ConnectError):  # else it has ended
                    raise
            self._asleep.unlink(missing_ok=True)
