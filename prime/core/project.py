"""A project's own settings. They can start programs or redirect a key, so they need trust."""

import hashlib
import os
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path

from prime.core.errors import UsageError
from prime.core.home import Home
from prime_text import TextError, decode, read_bytes

SETTINGS, SERVERS = Path(".prime", "config.toml"), Path(".mcp.json")
MAX_BYTES = 256 * 1024


@dataclass(frozen=True)
class ProjectConfig:
    folder: Path
    content: bytes  # read once, so that what is trusted is what is used
    name: Path = SETTINGS

    @classmethod
    def find(cls, home: Home, workspace: Path, name: Path = SETTINGS) -> "ProjectConfig | None":
        """The nearest at or above the workspace that has that file."""
        for folder in (workspace, *workspace.parents):
            if os.path.isfile(file := folder / name) and file != home.config_file:
                if not file.resolve().is_relative_to(folder):
                    raise UsageError(f"{file} links out of its project. Make it a plain file.")
                try:
                    return cls(folder, read_bytes(file, MAX_BYTES), name)
                except TextError as error:
                    raise UsageError(f"{file} {error}.") from error
        return None

    @property
    def file(self) -> Path:
        return self.folder / self.name

    @property
    def text(self) -> str:
        """Return the file as Prime reads it, for the user who is asked to trust it."""
        try:
            return decode(self.content)
        except TextError as error:
            raise UsageError(f"{self.file} {error}.") from error

    @property
    def identity(self) -> str:
        """Trust is given to this, so it ends when the file changes."""
        return f"{self.file} {hashlib.sha256(self.content).hexdigest()[:32]}"

    def is_trusted(self, folders: Iterable[str], permits: Container[tuple[str, str]] = ()) -> bool:
        """By the `trusted` setting, or by what the user has granted."""
        named = any(self.folder == Path(each).expanduser().resolve() for each in folders)
        return named or ("trust", self.identity) in permits
