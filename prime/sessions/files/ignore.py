"""Apply the `.gitignore` files of a folder and of the folders above it."""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class IgnoreRules:
    """The rules say whether git ignores a path, given relative to the workspace."""

    files: tuple[tuple[str, bytes], ...] = ()  # each one's folder and content, outermost first
    ignores_all: bool = False  # as in a folder that is ignored

    def adding(self, folder: str, content: bytes) -> "IgnoreRules":
        """Return these rules with a folder's `.gitignore` added as the innermost."""
        return IgnoreRules((*self.files, (folder, content)), self.ignores_all)

    def ignores(self, path: str) -> bool:
        """Say whether git ignores the path. A folder's path must end with a slash."""
        if self.ignores_all:
            return True
        is_ignored = False
        for folder, content in self.files:
            verdict = _spec(content).check_file(path.removeprefix(folder)).include
            if verdict is not None:
                is_ignored = verdict
        return is_ignored


@functools.lru_cache(1024)
def _spec(content: bytes) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    def is_pattern(line: str) -> bool:
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):  # git passes over such a line
            return False
        return True

    lines = content.decode("utf-8-sig", "replace").splitlines()
    return GitIgnoreSpec.from_lines(filter(is_pattern, lines))
