"""Search all sessions, by their tasks, messages and answers."""

import asyncio
from pathlib import Path

from textual.content import Content

from prime.app.controls import SessionControls
from prime.core.events import TurnEnded, UserMessage
from prime.store.store import SessionInfo
from prime.tui import formats
from prime.tui.formats import folded, safe
from prime.tui.screens.picker import Choice, Picker


class SessionScreen(Picker[str]):
    """This screen lists sessions, this folder's first, and closes with the id of one."""

    keys = "enter opens"
    placeholder = "Search messages, answers, folders and ids"
    empty_message = "No session matches."
    has_preview = True

    def __init__(self, controls: SessionControls, current: str | None, words: str) -> None:
        super().__init__("Sessions", words)
        self._controls = controls
        self._current = current

    async def load(self) -> None:
        controls = self._controls
        here = str(self._controls.workspace(self._current))
        found = sorted(
            await asyncio.to_thread(controls.sessions), key=lambda info: info.workspace != here
        )
        # The list shows at once. Messages are slow to read, and become searchable afterwards.
        self.offer([self._choice(info, here, []) for info in found])
        self.offer(
            await asyncio.to_thread(
                lambda: [
                    self._choice(info, here, controls.read.conversation(info.id)) for info in found
                ]
            )
        )

    def preview(self, value: str) -> Content:
        info = self._controls.info(value)
        read = self._controls.read
        lines = [safe(f"{info.id} · {info.status} · step {read.last_step(value)}", "dim")]
        lines.append(safe(_place(info.workspace), "dim"))
        for record in read.kept(value, "user_message", "turn_ended", limit=-6):
            match record.event:
                case UserMessage(text):
                    lines.append(safe(f"> {folded(text, 3)}", "bold"))
                case TurnEnded(_, answer, reason):
                    lines.append(safe(folded(answer or reason or "", 4)))
        return Content("\n").join(lines)

    def _choice(self, info: SessionInfo, here: str, messages: list[str]) -> Choice[str]:
        notes = ["this one"] if info.id == self._current else []
        if info.status == "running":
            notes.append("running")
        if info.parent:
            notes.append("fork")
        if info.workspace != here:
            notes.append(f"in {info.workspace.rpartition('/')[2]}")
        lead = f"{formats.mark(info.status)} {formats.ago(info.updated):<10} "
        hidden = "\n".join([info.id, info.workspace, info.status, *messages]).casefold()
        label = formats.one_line(info.title or "(no task)", 50 if notes else 100)
        return Choice(info.id, label, ", ".join(notes), lead, hidden)


def _place(folder: str) -> str:
    """Return the folder's path, with ~ for the user's home."""
    inside = Path(folder).is_relative_to(Path.home())
    return f"~/{Path(folder).relative_to(Path.home())}" if inside else folder
