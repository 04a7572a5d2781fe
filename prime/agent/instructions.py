"""The user's standing instructions: AGENTS.md, or else CLAUDE.md, in each folder on the way."""

import io
import os
from collections.abc import Callable
from pathlib import Path

from prime.core.errors import UsageError
from prime_kernels import nofollow

MAX_BYTES = 256 * 1024
_NAMES = ["AGENTS.md", "agents.md", "Agents.md", "AGENTS.MD", "CLAUDE.md", "claude.md", "Claude.md"]

Vet = Callable[[Path, bytes], bytes | None]
"""Gives what a file with that content is to count as holding."""


def _as_it_is(_file: Path, content: bytes) -> bytes:
    return content


def find_instructions(workspace: Path, vet: Vet = _as_it_is) -> dict[Path, str]:
    """Outermost first, so that the nearest has the last word."""
    found = {}
    for folder in (*reversed(workspace.parents), workspace):
        for file in filter(os.path.isfile, (folder / name for name in _NAMES)):
            if text := _read(file, vet):
                found[file] = text
                break
    return found


def own_instructions(workspace: Path, vet: Vet) -> dict[Path, str]:
    """Those of that folder alone, and not through a link."""
    files = (workspace / name for name in _NAMES)
    plain = [file for file in files if file.is_file() and not file.is_symlink()]
    return {file: text for file in plain[:1] if (text := read_instructions(file, workspace, vet))}


def _read(file: Path, vet: Vet) -> str:
    target = file.resolve()
    # A cell or a cloned repository could else link to a private file, and have the model see it.
    inside = target.is_relative_to(file.parent) and file.parent != Path.home().resolve()
    if not inside and target.name not in _NAMES:
        raise UsageError(
            f"{file} links to {target}, which is outside its folder. Remove the link, "
            "or name that file AGENTS.md too."
        )
    return read_instructions(file, file.parent if inside else target.parent, vet)


def read_instructions(file: Path, root: Path, vet: Vet = _as_it_is) -> str:
    """Below `root`, no link may be on the way to what the file stands for."""
    target = file.resolve()
    if target.stat().st_size > MAX_BYTES:
        raise UsageError(f"{file} is over {MAX_BYTES // 1024} KiB. Shorten it.")
    try:
        with nofollow.reader(root, target.relative_to(root)) as opened:
            content = vet(file, opened.read(MAX_BYTES + 1) or b"") or b""
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read().strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{file} cannot be read: {error}. Save it as UTF-8.") from error
