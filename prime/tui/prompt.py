"""Where the user types: several lines, history, and pastes that are held out of sight."""

import re
from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.actions import SkipAction
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import TextArea

from prime.core.events import UserCell, UserMessage
from prime.core.text import counted
from prime.tui.suggestions import Suggestions

SHELL, PYTHON = "!", ">>>"
_SIGNS = SHELL, PYTHON, "/"
_SHOWN_LINES, _SHOWN_CHARACTERS = 40, 4000  # of a paste
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELD = re.compile(r"\[paste \d+: [\d,]+ lines?\]")


class Prompt(TextArea):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "tab"),
        Binding("escape", "escape"),
        Binding("pageup", "app.page(-1)"),
        Binding("pagedown", "app.page(1)"),
    ]

    @dataclass
    class Submitted(Message):
        text: str
        queue: bool = False

    class Withdraw(Message):
        """Up was pressed in an empty prompt while messages wait."""

    def __init__(self, suggestions: Suggestions) -> None:
        super().__init__(highlight_cursor_line=False, placeholder="What should Prime do?")
        self.suggestions = suggestions
        self.past: list[str] = []
        self.agent_works = self.messages_wait = False
        self._back = 0  # how far back in the past the text is
        self._unsent = ""
        self._held: dict[str, str] = {}

    @property
    def message(self) -> str:
        text = _HELD.sub(lambda found: self._held.get(found[0], found[0]), self.text)
        unseen_sign = text.startswith(_SIGNS) and not self.text.startswith(_SIGNS)
        return f" {text}" if unseen_sign else text

    @message.setter
    def message(self, text: str) -> None:
        sign = next((sign for sign in _SIGNS if text.startswith(sign)), "")
        self.replace(sign + self._shown(text.removeprefix(sign)), (0, 0), self.document.end)
        self.move_cursor(self.document.end)

    def give_back(self, text: str) -> None:
        """Messages join what has been typed since. With code that would change their meaning."""
        if not text:
            return
        if text.startswith(_SIGNS) or self.text.startswith(_SIGNS):
            self.put_away()
        self.message = "\n".join(filter(None, [text, self.message]))
        if text.startswith("/"):  # so that whatever is typed next replaces it
            self.select_all()

    def put_away(self) -> str:
        """Empty the prompt. Up brings the text back."""
        text, self.message, self._back = self.message, "", 0
        if text.strip() and self.past[-1:] != [text]:
            self.past.append(text)
        return text

    async def _on_key(self, event: events.Key) -> None:
        # Here, and not as priority bindings, which would overtake keys that were typed before them.
        if event.key == "enter":
            self._enter()
        elif event.key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.insert("\n")
        elif event.character == "?" and not self.text:
            await self.run_action("app.command('help')")
        elif event.key == "ctrl+d" and not self.text:
            self.app.exit()
        else:
            return
        event.stop()
        event.prevent_default()

    async def _on_paste(self, event: events.Paste) -> None:
        event.stop()
        event.prevent_default()
        text = self._shown(event.text.replace("\r\n", "\n").replace("\r", "\n"))
        self.move_cursor(self.replace(text, *self.selection).end_location)

    def on_text_area_selection_changed(self) -> None:
        self._suggest()

    def on_text_area_changed(self) -> None:
        self._suggest()

    def action_tab(self) -> None:
        if self._complete():
            return
        if not self.text:  # else what is typed next would be taken for the conversation's keys
            raise SkipAction
        if self.agent_works:
            self.post_message(self.Submitted(self.put_away(), queue=True))

    def action_escape(self) -> None:
        if not self.suggestions.display:
            raise SkipAction
        self.suggestions.display = False

    def action_cursor_up(self, select: bool = False) -> None:
        if select or not self._leaves(-1):
            super().action_cursor_up(select)

    def action_cursor_down(self, select: bool = False) -> None:
        if select or not self._leaves(1):
            super().action_cursor_down(select)

    def _leaves(self, direction: int) -> bool:
        """Whether an arrow key went to the suggestions or the history."""
        where, lines = self.cursor_location, self.navigator
        at_edge = lines.is_first_wrapped_line if direction < 0 else lines.is_last_wrapped_line
        if self.suggestions.display:
            self.suggestions.move(direction)
        elif direction < 0 and self.messages_wait and not self.text:
            self.post_message(self.Withdraw())
        elif (at_edge(where) or self._recalled()) and 0 <= self._back - direction <= len(self.past):
            if not self._recalled():  # what was typed or edited is not lost by browsing
                self._unsent = self.message
            self._back -= direction
            self.message = self.past[-self._back] if self._back else self._unsent
        else:
            return False
        return True

    def _recalled(self) -> bool:
        at_end = self.cursor_location == self.document.end
        return bool(self._back) and at_end and self.message == self.past[-self._back]

    def _enter(self) -> None:
        self._suggest(reopen=False)
        is_command = self.text.startswith("/") and " " not in self.text
        if self._before_cursor().endswith("\\"):
            self.action_delete_left()
            self.insert("\n")
            return
        if self.suggestions.is_likely and self._complete() and not is_command:
            return
        self.post_message(self.Submitted(self.put_away()))

    def _before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    def _suggest(self, *, reopen: bool = True) -> None:
        if reopen or self.suggestions.display:
            self.suggestions.follow("" if self._recalled() else self._before_cursor())

    def _complete(self) -> bool:
        if not (chosen := self.suggestions.take()):
            return False
        typed, whole = chosen
        row, column = self.cursor_location
        self.replace(self._shown(whole), (row, column - len(typed)), (row, column))
        return True

    def _shown(self, text: str) -> str:
        lines = text.rstrip("\n").count("\n") + 1
        if lines <= _SHOWN_LINES and len(text) <= _SHOWN_CHARACTERS and not _CONTROL.search(text):
            return text
        known = (label for label, held in self._held.items() if held == text)
        label = next(known, f"[paste {len(self._held) + 1}: {counted(lines, 'line')}]")
        self._held[label] = text
        return label


def typed_as(sent: UserMessage | UserCell) -> str:
    """What to type to send it again."""
    if isinstance(sent, UserMessage):
        return f" {sent.text}" if sent.text.startswith(_SIGNS) else sent.text
    is_line = sent.code.startswith(SHELL) and "\n" not in sent.code
    return sent.code if is_line else f"{PYTHON} {sent.code}"
