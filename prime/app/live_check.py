"""Take the user's model through all that a long session does, and report what it refuses."""

import asyncio
import contextlib
import io
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from prime.agent.prompts import fence
from prime.app.client import Client
from prime.app.doctor import Diagnosis
from prime.core import events as e
from prime.core.errors import PrimeError
from prime.core.settings import Settings
from prime.models.selection import ModelAddress, choose, fallbacks
from prime.sessions.session import Session

T = TypeVar("T")

_COPIED_SETTINGS = [
    "context_window",
    "max_reply_tokens",
    "temperature",
    "cell_format",
    "vision",
    "prices",
    "stall_timeout",
]
_LIMIT_FLAGS = {"max_steps": 5, "max_time": 300, "retries": 2, "fallback_models": []}
_FEATURE_FLAGS = {"learn": "off", "skills": False, "mode": "auto", "check": "", "outwait": False}


class _Unproven(Exception):
    """The provider took every request, but the stage could not show what it is for."""


async def check_live(settings: Settings) -> AsyncIterator[Diagnosis]:
    """Run the stages in one session, in an empty folder. The session stays if one has failed."""
    with tempfile.TemporaryDirectory(prefix="prime-doctor-") as folder:
        address, _ = await choose(settings)
        scenario = _Scenario(Path(folder), settings, address)
        has_failed = False
        for name, stage in scenario.stages().items():
            scenario.notices.clear()
            try:
                status = "ok"
                detail = await stage()
            except _Unproven as unproven:
                status = "note"
                detail = str(unproven)
            except PrimeError as error:
                status = "problem"
                detail = str(error)
                has_failed = True
            except asyncio.CancelledError:
                scenario.close(keep=has_failed)
                raise
            if status == "ok" and scenario.notices:
                status = "note"
            yield Diagnosis(name, status, "\n".join([detail, *scenario.notices]))
            if has_failed and not scenario.tokens:  # each later stage would say the same
                break
        yield Diagnosis("spent", "ok", scenario.close(keep=has_failed))


class _Scenario:
    """Each stage opens the session anew, and returns what it has shown."""

    def __init__(self, workspace: Path, settings: Settings, address: ModelAddress) -> None:
        self._workspace = workspace
        self._fallbacks = fallbacks(settings)
        own = {name: getattr(settings, name) for name in _COPIED_SETTINGS}
        own["reasoning_effort"] = settings.reasoning_effort or "low"
        self._flags: dict[str, Any] = {
            name: value for name, value in own.items() if value is not None
        }
        self._flags |= _LIMIT_FLAGS | _FEATURE_FLAGS | _flags_for(address)
        self._session: str | None = None
        self._events: list[e.Event] = []  # of the last turn
        self._costs: list[float | None] = []
        self._seen_notices: set[str] = set()
        self.notices: list[str] = []  # that are new in this stage
        self.tokens = 0

    def stages(self) -> dict[str, Callable[[], Awaitable[str]]]:
        return {
            "thinking": self._think,
            "picture": self._see,
            "subagent": self._spawn,
            "compaction": self._compact,
            "interrupt": self._interrupt,
            "model switch": self._switch,
            "rewind": self._rewind,
            "resume": self._resume,
        }

    def close(self, *, keep: bool) -> str:
        """Remove the session unless it is to be kept, and return a line on what it spent."""
        known = [cost for cost in self._costs if cost is not None]
        cost = f"${sum(known):.3f}" if len(known) == len(self._costs) else "cost unknown"
        spent = f"{self.tokens:,} tokens, {cost}"
        if self._session and keep:
            return f"{spent}. For the details: prime sessions show {self._session}"
        if self._session:
            with Client() as client:
                client.remove(self._session)
        return spent

    async def _think(self) -> str:
        # The padding is what the compaction will drop, so that it keeps the last step whole.
        await self._run_cell("n = 1234 * 5678; print(n, '.' * 4000)", "7006652")
        if not any(reply.reasoning or reply.extra for reply in self._events_of(e.Replied)):
            return "it ran a cell, and gave no reasoning"
        return "it ran a cell, and took its reasoning back"

    async def _see(self) -> str:
        from PIL import Image

        picture = io.BytesIO()
        Image.new("RGB", (64, 64), "red").save(picture, "png")
        result = await self._turn("Name this picture's colour.", pictures=[picture.getvalue()])
        if "red" not in (result.answer or "").lower():
            raise _Unproven("it did not name the picture's colour, so it may not see")
        return "it named the picture's colour"

    async def _spawn(self) -> str:
        await self._run_cell("print(spawn('Answer with the word pear.').result())", "pear")
        return "a subagent answered"

    async def _compact(self) -> str:
        await self._run_cell("compact(); print(n + 1)", "7006653")
        if not self._events_of(e.Compacted):
            raise _Unproven("it gave its answer from the cell, before the compaction")
        return "it went on after a summary, in the middle of a turn"

    async def _interrupt(self) -> str:
        code = "import time; print('waiting', flush=True); time.sleep(60)"
        for moment in (e.Printed, e.Delta):
            await self._turn(_asking_for(code), stop_at=moment)
        await self._run_cell("print(n + 2)", "7006654")
        return "it went on after a stop in a cell, and one in a reply"

    async def _switch(self) -> str:
        if not self._fallbacks:
            raise _Unproven("not tried: name a second model in fallback_models")
        other = self._fallbacks[0]
        await self._run_cell("print(n + 3)", "7006655", **_flags_for(other))
        await self._run_cell("print(n + 4)", "7006656")
        return f"to {other.name} and back"

    async def _rewind(self) -> str:
        assert self._session
        with Client(self._workspace) as client:
            client.rewind(self._session, 1)  # to a call's result, before the compaction
        await self._run_cell("print(n + 5)", "7006657")
        return "it went on from step 1"

    async def _resume(self) -> str:
        (self._workspace / "AGENTS.md").write_text("Keep answers short.\n")
        await self._run_cell("print(n + 6)", "7006658")
        return "it went on under another system prompt, as on the next day"

    async def _run_cell(self, code: str, expected: str, **flags: Any) -> None:
        await self._turn(_asking_for(code), **flags)
        outputs = [f"{each.output} {each.answer}" for each in self._events_of(e.CellFinished)]
        if not any(expected in each.lower() for each in outputs):
            raise _Unproven("every request was taken, but the model did not run the cell as asked")

    async def _turn(
        self,
        task: str,
        *,
        pictures: list[bytes] | None = None,
        stop_at: type | None = None,
        **flags: Any,
    ) -> e.Result:
        opened: list[Session] = []
        self._events = []

        def listen(update: e.Record | e.Live) -> None:
            if stop_at and isinstance(update, stop_at):
                opened[0].stop()
            elif isinstance(update, e.Record):
                self._collect(update.event)

        async with contextlib.AsyncExitStack() as cleanup:
            client = cleanup.enter_context(Client(self._workspace, **self._flags | flags))
            opening = client.open(self._session, on_event=listen)
            opened.append(await cleanup.enter_async_context(opening))
            self._session = opened[0].id
            result = await opened[0].run(task, pictures=pictures or ())
        self.tokens += result.tokens
        self._costs.append(result.cost)
        if result.status == "error":
            raise PrimeError(result.reason or "It ended with an error.")
        return result

    def _collect(self, event: e.Event) -> None:
        self._events.append(event)
        if isinstance(event, e.Notice) and event.text not in self._seen_notices:
            self._seen_notices.add(event.text)
            self.notices.append(event.text)

    def _events_of(self, kind: type[T]) -> list[T]:
        return [event for event in self._events if isinstance(event, kind)]


def _flags_for(address: ModelAddress) -> dict[str, str]:
    return {"model": address.name, "base_url": address.url or "", "api_key_env": address.key or ""}


def _asking_for(code: str) -> str:
    return f"Run exactly this cell. Once you have its output, say its first word.\n{fence(code)}"
