"""Read the terminal's input, with each paste taken whole.

Textual's parser takes a paste one character at a time, which needs a second for each megabyte.
"""

import codecs
import os
import select
import time
from collections.abc import Iterator

from textual import events
from textual._xterm_parser import XTermParser
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message

from prime.core.events import MAX_MESSAGE_CHARACTERS

_START, _END = "\x1b[200~", "\x1b[201~"
_POLL_SECONDS = 0.05  # after which an escape character is the Esc key, and no start of a paste
_STALL_SECONDS = 5  # after which a paste is over, though its end never came


class PasteRefused(Message):
    """A paste was too long for a message, and was dropped as it came."""


class InputParser:
    """Cuts pastes out of the input, and leaves all else to Textual's parser."""

    def __init__(self) -> None:
        self._keys = XTermParser()
        self._held = ""  # which may be the beginning of a paste's start or end
        self._pasted: list[str] | None = None
        self._length = 0
        self._last_fed = 0.0

    def feed(self, text: str) -> Iterator[Message]:
        self._last_fed = time.monotonic()
        text = self._held + text
        while (mark := _START if self._pasted is None else _END) in text:
            before, _, text = text.partition(mark)
            yield from self._take(before)
            if self._pasted is None:
                self._pasted = []
                self._length = 0
            else:
                yield from self._end_paste()
        _, escape, rest = text[-len(mark) :].rpartition("\x1b")
        self._held = escape + rest if escape and mark.startswith(escape + rest) else ""
        yield from self._take(text.removesuffix(self._held))

    def pause(self) -> Iterator[Message]:
        """Act on what is unfinished, as no input has come for a moment."""
        if self._pasted is None or time.monotonic() - self._last_fed > _STALL_SECONDS:
            yield from self._take(self._held)
            self._held = ""
            yield from self._end_paste()
        yield from self._keys.tick()

    def _take(self, text: str) -> Iterator[Message]:
        if self._pasted is None:
            yield from self._keys.feed(text) if text else ()  # to Textual, "" is the end of input
        elif self._length <= MAX_MESSAGE_CHARACTERS:
            self._pasted.append(text)
            self._length += len(text)
            if self._length > MAX_MESSAGE_CHARACTERS:
                self._pasted.clear()
                yield PasteRefused()

    def _end_paste(self) -> Iterator[Message]:
        text = "".join(self._pasted or ()).replace("\0", "")
        self._pasted = None
        if text:
            yield events.Paste(text)


class PasteDriver(LinuxDriver):
    """Is Textual's driver, but for how it reads input."""

    def run_input_thread(self) -> None:
        parser = InputParser()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while not self.exit_event.is_set():
            is_ready = select.select([self.fileno], [], [], _POLL_SECONDS)[0]
            text = decoder.decode(os.read(self.fileno, 1024**2)) if is_ready else ""
            for message in parser.feed(text) if text else parser.pause():
                self.process_message(message)
