"""What the agent needs of the library, so that the loop knows nothing of learning."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from prime.agent.recorder import Recorder
from prime.core.events import Crashed, Event, Recalled, Record
from prime_kernels.kernel import HostCall
from prime_kernels.writes import Writes


class Lore(Protocol):
    def role(self, name: str) -> str | None:
        """Return the text of the role of that name."""

    def review(self, writes: Writes, granted: Sequence[Path]) -> list[Event]:
        """Look at what cells have written in the workspace and the granted folders, in a thread."""

    def host_calls(self, recorder: Recorder) -> dict[str, HostCall]: ...

    async def recall(self, recorder: Recorder, cue: str, window: int) -> Recalled: ...

    def attend(self, recorder: Recorder) -> None:
        """Once, with the journal of the root agent."""

    def crashed(self, crash: Crashed) -> None: ...

    def on_event(self, record: Record) -> None: ...

    async def close(self) -> None: ...
