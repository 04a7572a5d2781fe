"""Put a secret back where a cell has written its mask.

A cell whose code holds a mask is not run, but one can come in a model's answer to `ask`.
"""

from collections.abc import Iterable
from pathlib import Path

from prime.core.events import Event, FileChanges, Saved
from prime.core.masking import MASK, Secrets
from prime.sessions.files.entries import content_key, file_entry, mode_of
from prime.sessions.files.writing import write_files
from prime.store.file_contents import FileContents

_MAX_BYTES = 4 * 1024**2  # a model does not write a larger file out


def restore_secrets(
    events: Iterable[Event], workspace: Path, secrets: Secrets, contents: FileContents
) -> list[str]:
    """Replace masks with their secrets in the files just changed. Return the repaired paths."""
    repaired: FileChanges = {}
    for saved in (event for event in events if isinstance(event, Saved)):
        for path, before in saved.replaced.items():
            entry = saved.files[path]
            old_key = content_key(before)
            if not (entry and (key := content_key(entry)) and contents.size(key) <= _MAX_BYTES):
                continue
            content = contents.get(key) or b""
            if b"[secret:" in content and MASK.search(content.decode(errors="replace")):
                earlier = (contents.get(old_key) if old_key else None) or b""
                unmasked = secrets.unmasked(content, earlier, workspace / path)
                if unmasked != content:
                    repaired[path] = file_entry(mode_of(entry), contents.put(unmasked))
    return sorted(repaired.keys() - write_files(workspace, repaired, contents).keys())
