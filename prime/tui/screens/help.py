"""`/help` and `/palette` show the keys and the commands."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from prime.tui.command_types import Command
from prime.tui.screens.picker import Choice, ListScreen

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
    """This screen lists the keys, and the commands that it is given."""

    AUTO_FOCUS = "#dialog"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,f1,q,question_mark,ctrl+c", "dismiss")]

    def __init__(self, commands: list[Command]) -> None:
        super().__init__()
        self._commands = commands

    def compose(self) -> ComposeResult:
        commands = {}
        for command in self._commands:
            key = f" ({command.key})" if command.key else ""
            commands[f"/{command.name} {command.argument}"] = command.about + key
        lines = []
        for heading, rows in (KEYS | {"Commands": commands}).items():
            lines += [Content(), Content.styled(heading, "bold")]
            for usage, about in rows.items():
                lines.append(Content.assemble((f"{usage:<20}", "$text-accent"), about))
        with VerticalScroll(id="dialog") as dialog:
            dialog.border_title = "Help"
            dialog.border_subtitle = "up/down scroll · esc closes"
            yield Static(Content("\n").join(lines[1:]))


class Palette(ListScreen[str]):
    """The palette searches the commands, and closes with the name of the one to run."""

    keys = "enter runs"

    def __init__(self, commands: list[Command]) -> None:
        choices = [
            Choice(each.name, each.about, each.key or "", f"/{each.name:<11}") for each in commands
        ]
        super().__init__("Commands", [each for each in choices if each.value != "palette"])
