"""`/diff` shows the files that cells have changed."""

from textual.content import Content

from prime.app.controls import SessionControls
from prime.app.log_reader import Edit
from prime.tui.blocks import diff_heading, diff_lines
from prime.tui.formats import folded
from prime.tui.screens.picker import Choice, Picker


class DiffScreen(Picker[str]):
    """This screen lists changed files, previews the diff of each, and copies it on Enter."""

    keys = "enter copies"
    placeholder = "Search files"
    has_preview = True

    def __init__(self, controls: SessionControls, title: str, edits: dict[str, Edit]) -> None:
        super().__init__(title)
        self._controls = controls
        self._edits = edits

    async def load(self) -> None:
        self.offer(
            [
                Choice(path, path, "new" if before is None else "" if after else "deleted")
                for path, (before, after) in self._edits.items()
            ]
        )

    def preview(self, value: str) -> Content:
        diff = self._controls.diff(value, *self._edits[value])
        lines = diff_lines(folded("\n".join(diff.lines), None))
        return Content("\n").join([diff_heading(diff), lines])

    async def pick(self, value: str | None) -> None:
        if value:
            diff = self._controls.diff(value, *self._edits[value])
            self.app.copy_to_clipboard("\n".join([diff.path, *diff.lines]))
            self.remark("Copied.")
