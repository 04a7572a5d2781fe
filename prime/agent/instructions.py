"""The user's standing instructions: AGENTS.md, or else CLAUDE.md, in each folder on the way."""

import os
from pathlib import Path

from prime.core.errors import UsageError

MAX_BYTES = 256 * 1024
_NAMES = ["AGENTS.md", "agents.md", "Agents.md", "AGENTS.MD", "CLAUDE.md", "claude.md", "Claude.md"]


def find_instructions(workspace: Path) -> dict[Path, str]:
    """Outermost first, so that the nearest has the last word."""
    found = {}
    for folder in (*reversed(workspace.parents), workspace):
        for file in filter(os.path.isfile, (folder / name for name in _NAMES)):
            if text := _read(file):
                found[file] = text
                break
    return found


def _read(file: Path) -> str:
    target = file.resolve()
    # A cloned repository could else link to a private key, and have it sent to the provider.
    if target.suffix.lower() != ".md" and not target.is_relative_to(file.parent):
        raise UsageError(f"{file} links to {target}, which is not Markdown. Remove the link.")
    if target.stat().st_size > MAX_BYTES:
        raise UsageError(f"{file} is over {MAX_BYTES // 1024} KiB. Shorten it.")
    try:
        return file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{file} cannot be read: {error}. Save it as UTF-8.") from error
