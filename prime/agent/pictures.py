"""Answer a cell's calls of `show` on the host."""

import asyncio
import base64
from typing import Literal

from prime.agent.recorder import Recorder
from prime.core import pictures
from prime.core.errors import PrimeError
from prime.core.events import Shown


class PictureCalls:
    """This class records the pictures that a cell shows, each once and up to a limit."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._shown: set[Shown] = set()

    def next_cell(self) -> None:
        """Forget the pictures of the last cell, so that the limit starts again."""
        self._shown.clear()

    async def show(self, content: str, screen: Literal["before", "after"] | None) -> None:
        """Record a picture given in base64. `screen` marks a browser's screen for the judge."""
        if screen not in (None, "before", "after"):
            raise PrimeError("A screen is before or after.")
        if len([each for each in self._shown if each.screen == screen]) >= pictures.MAX_PICTURES:
            raise PrimeError(f"A cell shows at most {pictures.MAX_PICTURES} pictures.")
        picture = await asyncio.to_thread(pictures.fitted, base64.b64decode(content))
        shown = Shown(picture, screen)
        if shown not in self._shown:  # a figure that is the cell's value is also flushed
            self._shown.add(shown)
            self._recorder.record(shown)
