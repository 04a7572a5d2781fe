"""The user can edit text in their own editor while the agent goes on."""

import asyncio
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

from textual.app import App

from prime.core.errors import UsageError


async def edit(app: App[Any], text: str, suffix: str = ".md") -> str:
    """Suspend the app, open the text in $VISUAL or $EDITOR, and return it as it was saved."""
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    descriptor, name = tempfile.mkstemp(suffix, "prime-")
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    with app.batch_update(), app.suspend():  # nothing is drawn meanwhile
        process = await asyncio.create_subprocess_shell(f"{editor} {shlex.quote(name)}")
        status = await process.wait()
    app.refresh(layout=True)
    if status:
        raise UsageError(
            f"{editor} ended with status {status}. Check $EDITOR. The text is in {name}."
        )
    try:
        edited = Path(name).read_text("utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"{name} cannot be read: {error}. Save it as UTF-8.") from error
    Path(name).unlink()
    return edited.rstrip("\n")
