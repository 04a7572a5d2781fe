"""The host's side of `show`."""

import asyncio
import base64
from typing import Literal

from prime.agent.recorder import Recorder
from prime.core import pictures
from prime.core.errors import PrimeError
from prime.core.events import Shown


class PictureCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._shown: set[Shown] = set()

    def next_cell(self) -> None:
        self._shown.clear()

    async def show(self, content: str, screen: Literal["before", "after"] | None) -> None:
        if screen not in (None, "before", "after"):
            raise PrimeError("A screen is before or after.")
        if sum(each.screen == screen for each in self._shown) >= pictures.MOST:
            raise PrimeError(f"A cell shows at most {pictures.MOST} pictures.")
        shown = Shown(await asyncio.to_thread(pictures.fitted, base64.b64decode(content)), screen)
        if shown not in self._shown:  # a figure that is the cell's value is also flushed
            self._shown.add(shown)
            self._recorder.record(shown)
