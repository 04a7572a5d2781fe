"""Write files atomically."""

import secrets
from pathlib import Path


def replace_file(file: Path, content: bytes) -> None:
    """Replace a file's content, so no reader sees half of it and a full disk keeps the old."""
    draft = file.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        draft.write_bytes(content)
        draft.replace(file)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(file)) from error
