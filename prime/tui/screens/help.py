"""The keys and the commands: as a page to read, and as a palette to search."""

from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from prime.tui.screens.picker import Choice, ListScreen

if TYPE_CHECKING:
    from prime.tui.commands import Command

KEYS = {
    "In the prompt": {
        "enter": "Send. While the agent works, steer its next step",
        "tab": "Complete. While the agent works, queue the message",
        "ctrl+j": "New line",
        "up, down": "History. Up also takes back unread messages",
        "@file": "Name a file",
        "!line, >>> code": "Run shell or Python in the agent's kernel",
        "pgup, pgdn": "Scroll the conversation",
        "ctrl+c": "Clear the prompt, else interrupt; twice quits",
    },
    "In the conversation and panes, which tab reaches": {
        "up, down": "Select",
        "home, end": "Go to the start, or follow the end",
        "enter": "Unfold, or open an agent",
        "c": "Copy",
        "d, r, f": "Diff, rewind or fork at the selected step",
    },
}


class HelpScreen(ModalScreen[None]):
    AUTO_FOCUS = "#dialog"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,f1,q,question_mark,ctrl+c", "dismiss")]

    def __init__(self, commands: list["Command"]) -> None:
        super().__init__()
        self._commands = commands

    def compose(self) -> ComposeResult:
        commands = {
            f"/{each.name} {each.argument}": f"{each.about} ({each.key})"
            if each.key
            else each.about
            for each in self._commands
        }
        lines = []
        for heading, rows in (KEYS | {"Commands": commands}).items():
            lines += [Content(), Content.styled(heading, "bold")]
            lines += [Content.assemble((f"{k:<20}", "$text-accent"), v) for k, v in rows.items()]
        with VerticalScroll(id="dialog") as dialog:
            dialog.border_title, dialog.border_subtitle = "Help", "up/down scroll · esc closes"
            yield Static(Content("\n").join(lines[1:]))


class Palette(ListScreen[str]):
    keys = "enter runs"

    def __init__(self, commands: list["Command"]) -> None:
        choices = [Choice(c.name, c.about, c.key or "", f"/{c.name:<11}") for c in commands]
        super().__init__("Commands", [each for each in choices if each.value != "palette"])
