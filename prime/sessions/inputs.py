"""The user's data, copied to where a kernel can read it as a variable."""

import keyword
import secrets
from pathlib import Path
from typing import BinaryIO

from prime.core.errors import UsageError

MAX_BYTES = 1024**3


def keep_input(name: str, source: BinaryIO, folder: Path) -> tuple[Path, str]:
    """Returns the copy, and what the model is told of it."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{name!r} cannot be the name of a variable. Choose another.")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / secrets.token_hex(6)
    with path.open("xb") as copy:
        while block := source.read(1024**2):
            copy.write(block)
            if copy.tell() > MAX_BYTES:
                path.unlink()
                raise UsageError("An input is over 1 GiB. Name its file in the task instead.")
    try:
        with path.open(encoding="utf-8-sig") as text:  # as the kernel will read it
            length = sum(map(len, iter(lambda: text.read(1024**2), "")))
    except UnicodeError:
        return path, f"bytes of length {path.stat().st_size:,}, as it is not UTF-8"
    return path, f"str of length {length:,}"
