"""The request that waits for the user. It takes no focus, so that no typing can answer it."""

import time

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from prime.app import request_wording
from prime.core.events import Requested
from prime.core.text import spelled_out
from prime.tui.blocks import coloured

_READING_SECONDS = 0.4  # an Enter that comes sooner was meant for something else


class RequestPanel(VerticalScroll):
    def __init__(self) -> None:
        super().__init__()
        self.request: Requested | None = None
        self.display = False
        self._text = Static()
        self._since = 0.0

    @property
    def was_seen(self) -> bool:
        return bool(self.request) and time.monotonic() - self._since > _READING_SECONDS

    def compose(self) -> ComposeResult:
        yield self._text

    def show(self, waiting: list[Requested]) -> bool:
        """Returns whether a new one has come up."""
        request = waiting[0] if waiting else None
        more = f" · {len(waiting) - 1} more" * (len(waiting) > 1)
        self.border_title = Content(f"Approval{more}")
        if request == self.request:
            return False
        self.request, self._since, self.display = request, time.monotonic(), bool(request)
        if request:
            heading = Content.styled(spelled_out(request_wording.heading(request)), "bold")
            text = spelled_out(request_wording.body(request)).expandtabs(4)
            body = coloured(self.app, text) if request.need == "cell" else Content(text)
            self._text.update(Content("\n").join(filter(None, [heading, body])))
            self.scroll_home(animate=False)
        return bool(request)

    def on_mount(self) -> None:
        for name in ("scroll_y", "virtual_size"):
            self.watch(self, name, self.on_resize)

    def on_resize(self) -> None:
        self.call_after_refresh(self._label)  # only then is it known whether the text fits

    def _label(self) -> None:
        lasts = self.request and self.request.need == "unconfined"
        allows = "enter allows for this session" if lasts else "enter allows once"
        enter = allows if self.is_vertical_scroll_end else "enter shows the rest"
        self.border_subtitle = Content(f"{enter} · f4 for more · type to refuse")
