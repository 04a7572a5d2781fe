"""This package decodes the files that people write, for Prime and all of its libraries."""

import os
import re
from pathlib import Path

_FENCED = re.compile(r"\s*```\w*[ \t]*(\n.*\n)```\s*", re.S)


class TextError(ValueError):
    """A file is too large, or is no text. The message follows its name, and gives the remedy."""


def read_bytes(file: Path, limit: int) -> bytes:
    """Return a file's content. One of more than `limit` bytes is refused before it is read."""
    with file.open("rb") as opened:
        size = os.fstat(opened.fileno()).st_size  # which is 0 for a pipe or a device
        if size <= limit and len(content := opened.read((size or limit) + 1)) <= limit:
            return content
    most = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    raise TextError(f"is over {most}. Shorten it")


def decode(content: bytes) -> str:
    """Return the text, with no byte-order mark, and with each line ended by a line feed."""
    from bs4 import UnicodeDammit

    # It follows a byte-order mark first. Guesses by statistics misread a text as short as "Señal".
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup
    if text is None or "\0" in text:
        raise TextError("has NULs or other bytes that are no text. Save it as plain text in UTF-8")
    return re.sub(r"\r\r?\n|\r", "\n", text)


def unfenced(text: str) -> str:
    """Return data without the code fence that it was copied with. Its lines keep their numbers."""
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
