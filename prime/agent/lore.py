"""What the agent needs of the library, so that the loop knows nothing of learning."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from prime.agent.journal import Journal
from prime.core.events import Crashed, Event, Recalled, Record
from prime_kernels.kernel import Power
from prime_kernels.writes import Writes


class Lore(Protocol):
    def role(self, name: str) -> str | None:
        """Return the text of the role of that name."""

    def review(self, writes: Writes, granted: Sequence[Path]) -> list[Event]:
        """Look at what cells have written in the workspace and the granted folders, in a thread."""

    def powers(self, journal: Journal) -> dict[str, Power]: ...

    async def recall(self, journal: Journal, cue: str, window: int) -> Recalled: ...

    def attend(self, journal: Journal) -> None:
        """Once, with the journal of the root agent."""

    def crashed(self, crash: Crashed) -> None: ...

    def hear(self, record: Record) -> None: ...

    async def close(self) -> None: ...
