"""Where training stands: the model, the window, the buffer and the runs."""

import asyncio
import functools
import time
from typing import Any

import msgspec

from prime.core.errors import PrimeError, UsageError
from prime.evaluation.suites import Suites
from prime.models.model import Model
from prime.models.selection import choose
from prime.sessions.session import options_for
from prime.training import readiness
from prime.training.buffer.buffer import REASONS, USES
from prime.training.buffer.build import BufferBuilder
from prime.training.process_state import TrainingState
from prime.training.runs import TrainingRun, latest_runs
from prime_archive.splits import kin
from prime_trainer.away.window import TrainingSchedule
from prime_trainer.episodes import TrainerError


class TrainingStatus(msgspec.Struct, frozen=True):
    model: str | None
    trainable: bool
    readiness: str
    buffer: dict[str, int] = {}
    left_out: dict[str, int] = {}
    new: int = 0  # in the buffer since the last run began
    unjudged: int = 0  # sessions
    sealed: int = 0  # tasks that the gate could use
    asleep: bool = False  # a run that was killed has left vLLM so
    paused: bool = False
    watching: bool = False
    training: bool = False
    window_open: bool = False
    window: str = ""
    runs: list[TrainingRun] = []  # the latest first


class TrainingInspector(BufferBuilder):
    @classmethod
    def of(cls, **flags: Any) -> "TrainingInspector":
        with Suites(**flags) as suites:
            return cls(suites.as_it_stands(suites.gate_name()), lambda _: None, **flags)

    @property
    def switches(self) -> TrainingState:
        return TrainingState(self._home)

    @functools.cached_property
    def schedule(self) -> TrainingSchedule:
        own = self.settings
        try:
            return TrainingSchedule(
                own.train_hours, own.train_idle, own.train_calendar, self._quiet_seconds
            )
        except TrainerError as error:
            raise UsageError(str(error)) from error

    async def status(self) -> TrainingStatus:
        try:
            ready = await self._readiness()
        except PrimeError as error:
            return await self.refreshed(TrainingStatus(None, False, str(error)))
        buffer = await asyncio.to_thread(self._live_buffer, self._serving_adapter())
        await asyncio.to_thread(buffer.add_examples)
        name, counts = self._model.name, buffer.counts
        since = next((run.collected for run in latest_runs(self._store) if run.model == name), 0)
        uses, reasons = ({key: int(counts[key]) for key in each} for each in (USES, REASONS))
        new = sum(each > since for each in buffer.times)
        counted = uses, reasons, new, len(self._unjudged()), len(kin(self.splits()["sealed"]))
        return await self.refreshed(TrainingStatus(name, ready.able, ready.text, *counted))

    async def refreshed(self, status: TrainingStatus) -> TrainingStatus:
        """In all but the model and the buffer."""
        switches, window = self.switches, await asyncio.to_thread(self.schedule.window)
        return msgspec.structs.replace(
            status,
            asleep=switches.left_asleep,
            paused=switches.paused,
            watching=switches.watcher.is_held(),
            training=switches.trainer.is_held(),
            window_open=window.open,
            window=window.why,
            runs=latest_runs(self._store),
        )

    def _quiet_seconds(self) -> float:
        """Since the user last set an agent to work. An open TUI only renews its lease."""
        latest = self._store.latest(limit=20, among="all")
        if any(session.status == "running" for session in latest):
            return 0
        times = [r.time for each in latest for r in self._store.read(each.id, limit=-1)]
        return time.time() - max(times, default=0)

    async def _readiness(self) -> readiness.Readiness:
        settings = msgspec.structs.replace(self.settings, adapter=None, retries=0)
        address, _ = await choose(settings)
        self._place = options_for(address, settings)
        self._model = model = Model(address, settings, self._home)
        try:
            if address.served_at:  # an engine would be loaded, and litellm imported, for nothing
                await model.connect(lambda _: None)
            return await readiness.examine(model, settings)
        finally:
            await model.close()
