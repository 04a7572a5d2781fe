"""The prompt is where the user types."""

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

SHELL = "!"
PYTHON = ">>>"
_PREFIXES = SHELL, PYTHON, "/"
# A paste that is longer than these is replaced by a label.
_SHOWN_LINES = 40
_SHOWN_CHARACTERS = 4000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PASTE_LABEL = re.compile(r"\[paste \d+: [\d,]+ lines?\]")


class Prompt(TextArea):
    """The prompt edits several lines, with history, completion, and labels for long pastes."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "tab"),
        Binding("escape", "escape"),
        Binding("pageup", "app.page(-1)"),
        Binding("pagedown", "app.page(1)"),
    ]

    @dataclass
    class Submitted(Message):
        """The user sent this text. With `queue`, it waits until the turn has ended."""

        text: str
        queue: bool = False

    class Withdraw(Message):
        """Up was pressed in an empty prompt while messages wait."""

    def __init__(self, suggestions: Suggestions) -> None:
        super().__init__(highlight_cursor_line=False, placeholder="What should Prime do?")
        self.suggestions = suggestions
        self.past: list[str] = []
        self.agent_works = False
        self.messages_wait = False
        self._history_offset = 0  # how many entries back the text is, or 0 for a new one
        self._unsent = ""
        self._pastes: dict[str, str] = {}  # by their labels

    @property
    def message(self) -> str:
        """Return the text, with the label of each paste replaced by the paste itself."""
        text = _PASTE_LABEL.sub(lambda found: self._pastes.get(found[0], found[0]), self.text)
        prefix_was_pasted = text.startswith(_PREFIXES) and not self.text.startswith(_PREFIXES)
        return f" {text}" if prefix_was_pasted else text

    @message.setter
    def message(self, text: str) -> None:
        prefix = next((prefix for prefix in _PREFIXES if text.startswith(prefix)), "")
        self.replace(
            prefix + self._text_or_label(text.removeprefix(prefix)), (0, 0), self.document.end
        )
        self.move_cursor(self.document.end)

    def restore_text(self, text: str) -> None:
        """Put text back into the prompt, before what has been typed since.

        Joining would change the meaning of code or a command. If either text is one, what has been
        typed goes to the history instead.
        """
        if not text:
            return
        if text.startswith(_PREFIXES) or self.text.startswith(_PREFIXES):
            self.clear_to_history()
        self.message = "\n".join(filter(None, [text, self.message]))
        if text.startswith("/"):  # so that whatever is typed next replaces it
            self.select_all()

    def clear_to_history(self) -> str:
        """Empty the prompt, and return its text. The Up key brings it back."""
        text = self.message
        self.message = ""
        self._history_offset = 0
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
        text = self._text_or_label(event.text.replace("\r\n", "\n").replace("\r", "\n"))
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
            self.post_message(self.Submitted(self.clear_to_history(), queue=True))

    def action_escape(self) -> None:
        if not self.suggestions.display:
            raise SkipAction
        self.suggestions.display = False

    def action_cursor_up(self, select: bool = False) -> None:
        if select or not self._handle_arrow(-1):
            super().action_cursor_up(select)

    def action_cursor_down(self, select: bool = False) -> None:
        if select or not self._handle_arrow(1):
            super().action_cursor_down(select)

    def _handle_arrow(self, direction: int) -> bool:
        """Let an arrow key pick a suggestion, withdraw messages or browse the history.

        Return False if it should move the cursor instead.
        """
        where = self.cursor_location
        lines = self.navigator
        at_edge = lines.is_first_wrapped_line if direction < 0 else lines.is_last_wrapped_line
        offset = self._history_offset - direction
        if self.suggestions.display:
            self.suggestions.move(direction)
        elif direction < 0 and self.messages_wait and not self.text:
            self.post_message(self.Withdraw())
        elif (at_edge(where) or self._shows_history_entry()) and 0 <= offset <= len(self.past):
            if not self._shows_history_entry():  # what was typed or edited is not lost by browsing
                self._unsent = self.message
            self._history_offset = offset
            self.message = self.past[-offset] if offset else self._unsent
        else:
            return False
        return True

    def _shows_history_entry(self) -> bool:
        """Return whether the text is an unedited entry of the history, with the cursor last."""
        at_end = self.cursor_location == self.document.end
        return (
            bool(self._history_offset)
            and at_end
            and self.message == self.past[-self._history_offset]
        )

    def _enter(self) -> None:
        self._suggest(reopen=False)
        is_command = self.text.startswith("/") and " " not in self.text
        if self._before_cursor().endswith("\\"):
            self.action_delete_left()
            self.insert("\n")
            return
        if self.suggestions.is_likely and self._complete() and not is_command:
            return
        self.post_message(self.Submitted(self.clear_to_history()))

    def _before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    def _suggest(self, *, reopen: bool = True) -> None:
        if reopen or self.suggestions.display:
            self.suggestions.follow("" if self._shows_history_entry() else self._before_cursor())

    def _complete(self) -> bool:
        if not (chosen := self.suggestions.take()):
            return False
        typed, whole = chosen
        row, column = self.cursor_location
        self.replace(self._text_or_label(whole), (row, column - len(typed)), (row, column))
        return True

    def _text_or_label(self, text: str) -> str:
        """Return the text, or a label for it if it is long or has control characters."""
        lines = text.rstrip("\n").count("\n") + 1
        if lines <= _SHOWN_LINES and len(text) <= _SHOWN_CHARACTERS and not _CONTROL.search(text):
            return text
        known = (label for label, paste in self._pastes.items() if paste == text)
        label = next(known, f"[paste {len(self._pastes) + 1}: {counted(lines, 'line')}]")
        self._pastes[label] = text
        return label


def typed_as(sent: UserMessage | UserCell) -> str:
    """Return what the user would type to send this message or cell again."""
    if isinstance(sent, UserMessage):
        return f" {sent.text}" if sent.text.startswith(_PREFIXES) else sent.text
    is_line = sent.code.startswith(SHELL) and "\n" not in sent.code
    return sent.code if is_line else f"{PYTHON} {sent.code}"
