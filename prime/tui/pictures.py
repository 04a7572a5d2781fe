"""Pictures are drawn in the terminal's own graphics where it has them, and else in half blocks."""

import os
import re
import sys

from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.content import Content
from textual.widgets import Static

from prime.core.pictures import opened
from prime.tui.blocks import Block

_GRAPHICS = re.compile("kitty|ghostty|wezterm|iterm|foot|konsole|contour|mlterm", re.I)
_COLUMNS = 64
_ROWS = 16


def probe_terminal() -> None:
    """Find out which graphics the terminal has. Call this before the app takes the terminal.

    Importing `textual_image` does the probing. That takes time, so it is done only in terminals
    that are likely to have graphics.
    """
    if _GRAPHICS.search(f"{os.environ.get('TERM')} {os.environ.get('TERM_PROGRAM')}"):
        import textual_image.widget  # noqa: F401


class Picture(Block, VerticalGroup):
    """This block shows a picture that the user attached or that a cell displayed."""

    def __init__(self, picture: str) -> None:
        super().__init__()
        self._picture = picture

    def compose(self) -> ComposeResult:
        image = opened(self._picture)
        self.source = f"A picture of {image.width} by {image.height}"
        if widgets := sys.modules.get("textual_image.widget"):
            drawn = widgets.Image(image)
            drawn.styles.width = "auto"
            drawn.styles.height = min(_ROWS, image.height // 16 + 1)
            yield drawn
            return
        image.thumbnail((max(min(_COLUMNS, self.app.size.width - 8), 1), 2 * _ROWS))

        def colour(x: int, y: int) -> str:
            return "#{:02x}{:02x}{:02x}".format(*image.getpixel((x, min(y, image.height - 1))))

        rows = (
            Content.assemble(
                *(("▀", f"{colour(x, y)} on {colour(x, y + 1)}") for x in range(image.width))
            )
            for y in range(0, image.height, 2)
        )
        yield Static(Content("\n").join(rows))
