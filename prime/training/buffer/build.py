"""What training and its status share: the model, its adapter, and what it may learn from."""

import dataclasses
from collections.abc import Collection

from msgspec.structs import replace

from prime.agent.prompts import Prompts
from prime.core.adapters import Adapter, adapter_for
from prime.core.text import counted
from prime.evaluation.search_backend import SessionBackend
from prime.learning.episode import digest_of_prompt
from prime.learning.worker import LearningWorker
from prime.library.library import Library
from prime.library.redaction import redact
from prime.training.buffer.buffer import TrainingBuffer, TrainingTarget


class BufferBuilder(SessionBackend):
    def _serving_adapter(self, revision: str = "") -> Adapter | None:
        found = adapter_for(self._home, self.settings_for(self.variant).adapter, self._model.name)
        fits = found and revision in ("", found.revision)
        return (
            found if found and fits and found.audience in (None, self.settings.audience) else None
        )

    def _buffer(self, adapters: Collection[str | None]) -> TrainingBuffer:
        settings = replace(self.settings_for(self.variant), check=None)
        library = Library(self._home, self._store, settings, None, self.notify)
        teachers = {*settings.train_teachers, self._teacher.get("model", "")}
        target = TrainingTarget(
            self._model.name, self._model.profile, adapters, Prompts(self.variant)
        )
        parts = self.splits()
        sealed, open_ = (
            {digest_of_prompt(task.prompt, redact) for day in parts[part] for task in day}
            for part in ("sealed", "train")
        )
        return TrainingBuffer(
            library, dataclasses.replace(target, teachers=teachers), sealed - open_
        )

    def _live_buffer(self, adapter: Adapter | None) -> TrainingBuffer:
        """Samples of the adapter before are near enough to be corrected for."""
        buffer = self._buffer([adapter.id, adapter.parent] if adapter else [None])
        buffer.add_live()
        return buffer

    def _unjudged(self) -> list[str]:
        """The model's sessions that ended before learning had read them."""
        name, store = self._model.name, self._store
        return [
            each for each in store.lessons.backlog() if store.options(each).get("model") == name
        ]

    async def catch_up(self) -> None:
        if self.settings.learn != "off" and (sessions := self._unjudged()):
            self.notify(f"Judging {counted(len(sessions), 'session')} first.")
            with LearningWorker(database_url=self._store.url or None) as student:
                problems = [each for session in sessions async for each in student.work(session)]
            for problem in filter(None, problems):
                self.notify(problem)
