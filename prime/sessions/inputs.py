"""Copy the user's data to where a kernel can read it as a variable."""

import contextlib
import io
import keyword
import os
import secrets
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from prime.core.errors import UsageError

MAX_BYTES = 1024**3
_BLOCK_BYTES = 1024**2


def check_size(name: str, source: BinaryIO) -> None:
    """Refuse a file that is too large without reading it. A pipe shows its size only when read."""
    with contextlib.suppress(AttributeError, OSError):  # it has no descriptor
        status = os.fstat(source.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size - source.tell() > MAX_BYTES:
            raise _too_large(name)


def keep_inputs(sources: Mapping[str, BinaryIO], folder: Path) -> dict[str, tuple[Path, str]]:
    """Copy all the inputs, or none if one fails. Return each copy and its description by name."""
    kept = {}
    with contextlib.ExitStack() as undo:
        for name, source in sources.items():
            kept[name] = keep_input(name, source, folder)
            undo.callback(kept[name][0].unlink)
        undo.pop_all()
    return kept


def keep_input(name: str, source: BinaryIO, folder: Path) -> tuple[Path, str]:
    """Copy an input into the folder. Return the copy, and a description for the model."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{name!r} cannot be the name of a variable. Choose another.")
    check_size(name, source)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / secrets.token_hex(6)
    try:
        with path.open("xb") as copy:
            while block := source.read(_BLOCK_BYTES):
                copy.write(block)
                if copy.tell() > MAX_BYTES:
                    raise _too_large(name)
    except BaseException:  # also a full disk, and Ctrl+C
        path.unlink(missing_ok=True)
        raise
    try:
        with path.open(encoding="utf-8-sig") as text:  # as the kernel will read it
            length = sum(map(len, iter(lambda: text.read(_BLOCK_BYTES), "")))
    except UnicodeError:
        return path, f"bytes of length {path.stat().st_size:,}, as it is not UTF-8"
    return path, f"str of length {length:,}"


def keep_text(folder: Path, text: str) -> str:
    """Keep a text as an input, and return the path of its file."""
    return str(keep_input("text", io.BytesIO(text.encode()), folder)[0])


def _too_large(name: str) -> UsageError:
    return UsageError(
        f"The input `{name}` is over 1 GiB. Put its file in the workspace, and name it in the task."
    )
