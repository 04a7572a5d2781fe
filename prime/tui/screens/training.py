"""Training: whether the model can be trained, the window, the buffer, and each run's curves."""

import asyncio
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from prime.runtime.runtime import Runtime
from prime.training import wording
from prime.training.process_state import TrainingState
from prime.training.status import TrainingStatus, refreshed, training_status
from prime.tui.formats import safe
from prime.tui.screens.picker import Choice, Picker

_NOW = "now"
_REFRESH_SECONDS = 5


class TrainingScreen(Picker[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+p", "pause", priority=True)]
    keys = "^p pauses or resumes"
    placeholder = "Search runs"
    previews = True

    def __init__(self, runtime: Runtime) -> None:
        super().__init__("Training")
        self._runtime = runtime
        self._switches = TrainingState(runtime.home)
        self._sections: dict[str, wording.Sections] = {}

    async def load(self) -> None:
        with self._runtime.with_model_flags() as runtime:
            status = await training_status(runtime)
            while True:  # the buffer takes long to read, and changes slowly
                self._show(status)
                await asyncio.sleep(_REFRESH_SECONDS)
                status = await refreshed(runtime, status)

    def preview(self, value: str) -> Content:
        parts = []
        for heading, lines in self._sections[value].items():
            parts += [safe(heading, "bold"), *map(safe, lines), safe("")]
        return Content("\n").join(parts)

    async def pick(self, value: str | None) -> None:
        """The preview shows all there is."""

    def action_pause(self) -> None:
        switches = self._switches
        switches.resume() if switches.paused else switches.pause()
        self.remark(f"Training is {'paused' if switches.paused else 'allowed again'}.")

    def _show(self, status: TrainingStatus) -> None:
        sections, choices = {_NOW: wording.overview(status)}, [Choice(_NOW, "Now")]
        for at, run in enumerate(status.runs):
            standing = wording.standing(run, status.training and not at)
            sections[run.id] = {run.model: wording.story(run)}
            choices.append(Choice(run.id, wording.title(run), standing))
        if sections != self._sections:
            self._sections = sections
            self.offer(choices)
