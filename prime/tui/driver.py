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

_PASTE_START = "\x1b[200~"
_PASTE_END = "\x1b[201~"
_POLL_SECONDS = 0.05  # after which an escape character is the Esc key, and no start of a paste
_STALL_SECONDS = 5  # after which a paste is over, though its end never came


class PasteRefused(Message):
    """A paste was too long for a message, and was dropped as it came."""


class InputParser:
    """The parser cuts pastes out of the input, and leaves all else to Textual's parser."""

    def __init__(self) -> None:
        self._key_parser = XTermParser()
        self._partial_marker = ""  # input that may be the beginning of a paste marker
        self._pasted: list[str] | None = None  # None outside a paste
        self._paste_length = 0
        self._last_fed = 0.0

    def feed(self, text: str) -> Iterator[Message]:
        """Yield the keys and pastes that this input completes."""
        self._last_fed = time.monotonic()
        text = self._partial_marker + text
        while (mark := _PASTE_START if self._pasted is None else _PASTE_END) in text:
            before, _, text = text.partition(mark)
            yield from self._take(before)
            if self._pasted is None:
                self._pasted = []
                self._paste_length = 0
            else:
                yield from self._end_paste()
        _, escape, rest = text[-len(mark) :].rpartition("\x1b")
        self._partial_marker = escape + rest if escape and mark.startswith(escape + rest) else ""
        yield from self._take(text.removesuffix(self._partial_marker))

    def pause(self) -> Iterator[Message]:
        """Act on what is unfinished, as no input has come for a moment."""
        if self._pasted is None or time.monotonic() - self._last_fed > _STALL_SECONDS:
            yield from self._take(self._partial_marker)
            self._partial_marker = ""
            yield from self._end_paste()
        yield from self._key_parser.tick()

    def _take(self, text: str) -> Iterator[Message]:
        if self._pasted is None:
            if text:  # to Textual, "" is the end of input
                yield from self._key_parser.feed(text)
        elif self._paste_length <= MAX_MESSAGE_CHARACTERS:
            self._pasted.append(text)
            self._paste_length += len(text)
            if self._paste_length > MAX_MESSAGE_CHARACTERS:
                self._pasted.clear()
                yield PasteRefused()

    def _end_paste(self) -> Iterator[Message]:
        text = "".join(self._pasted or ()).replace("\0", "")
        self._pasted = None
        if text:
            yield events.Paste(text)


class PasteDriver(LinuxDriver):
    """This driver is Textual's own, except that it reads input through `InputParser`."""

    def run_input_thread(self) -> None:
        parser = InputParser()
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while not self.exit_event.is_set():
            is_ready = select.select([self.fileno], [], [], _POLL_SECONDS)[0]
            text = decoder.decode(os.read(self.fileno, 1024**2)) if is_ready else ""
            for message in parser.feed(text) if text else parser.pause():
                self.process_message(message)
