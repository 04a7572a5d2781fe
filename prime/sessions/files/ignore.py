"""The `.gitignore` files on the way to a folder."""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class IgnoreRules:
    """Says whether git ignores a path, given relative to the workspace."""

    files: tuple[tuple[str, bytes], ...] = ()  # each one's folder and content, outermost first
    ignores_all: bool = False  # as in a folder that is ignored

    def adding(self, folder: str, content: bytes) -> "IgnoreRules":
        return IgnoreRules((*self.files, (folder, content)), self.ignores_all)

    def ignores(self, path: str) -> bool:
        """A folder's path ends with a slash."""
        verdict = False
        for folder, content in () if self.ignores_all else self.files:
            found = _spec(content).check_file(path.removeprefix(folder)).include
            verdict = verdict if found is None else found
        return verdict or self.ignores_all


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
