"""`/train` shows whether the model can be trained, the window, the buffer and each run's curves."""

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
    """This screen shows the state of training and its runs, and can pause or resume it."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+p", "pause", priority=True)]
    keys = "^p pauses or resumes"
    placeholder = "Search runs"
    has_preview = True

    def __init__(self, runtime: Runtime) -> None:
        super().__init__("Training")
        self._runtime = runtime
        self._training_state = TrainingState(runtime.home)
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
        """Do nothing, as the preview shows all there is."""

    def action_pause(self) -> None:
        state = self._training_state
        if state.paused:
            state.resume()
        else:
            state.pause()
        self.remark(f"Training is {'paused' if state.paused else 'allowed again'}.")

    def _show(self, status: TrainingStatus) -> None:
        sections = {_NOW: wording.overview(status)}
        choices = [Choice(_NOW, "Now")]
        for at, run in enumerate(status.runs):
            standing = wording.standing(run, status.training and not at)
            sections[run.id] = {run.model: wording.story(run)}
            choices.append(Choice(run.id, wording.title(run), standing))
        if sections != self._sections:
            self._sections = sections
            self.offer(choices)
