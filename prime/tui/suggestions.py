"""The prompt completes `/command` and `@file`."""

import heapq
import re
from collections.abc import Awaitable, Callable

from textual.content import Content
from textual.widgets import OptionList

from prime.tui.formats import safe

_MAX_PATHS = 50
_WORD = re.compile(r"\A/[\w:-]*\Z|(?<!\S)@\S*\Z")


class Suggestions(OptionList, can_focus=False):
    """This list, above the prompt, offers completions for the word before the cursor."""

    def __init__(self) -> None:
        super().__init__(compact=True)
        self.display = False
        self.commands: dict[str, str] = {}
        self.find_paths: Callable[[], Awaitable[list[str]]] | None = None
        self._paths: list[str] = []
        self._typed = ""
        self._completions: list[str] = []

    def follow(self, before_cursor: str) -> None:
        """Update the completions for the text before the cursor."""
        found = _WORD.search(before_cursor[-1000:])
        typed = found[0] if found else ""
        earlier = self._typed
        if typed == earlier:
            return
        self._typed = typed
        if typed.startswith("@") and not earlier.startswith("@"):
            self.run_worker(self._reload_paths(), exclusive=True)
        self._offer()

    @property
    def is_likely(self) -> bool:
        """Return whether Enter should complete: a word such as @put may just be a word."""
        return self.display and bool(
            self.highlighted or self._typed[1:].lower() in self._completions[0].lower()
        )

    def move(self, direction: int) -> None:
        self.highlighted = ((self.highlighted or 0) + direction) % len(self._completions)

    def take(self) -> tuple[str, str] | None:
        """Close the list, and return the typed word with its completion, or None if closed."""
        if not self.display:
            return None
        self.display = False
        return self._typed, f"{self._completions[self.highlighted or 0]} "

    async def _reload_paths(self) -> None:
        if self.find_paths:
            self._paths = await self.find_paths()
            self._offer()

    def _offer(self) -> None:
        prefix = self._typed[:1]
        start = self._typed[1:].lower()
        rows: dict[str, Content] = {}
        if prefix == "/":
            for name in sorted(self.commands, key=lambda name: name != start):
                if name.startswith(start):
                    about = self.commands[name], "dim"
                    rows[f"/{name}"] = Content.assemble(f"/{name:<10} ", about)
        elif prefix == "@":
            for path in best_paths(self._paths, start):
                rows[f'@"{path}"' if " " in path else f"@{path}"] = safe(path)
        self._completions = list(rows)
        self.set_options(rows.values())
        self.highlighted = 0 if rows else None
        self.display = bool(rows)


def best_paths(paths: list[str], typed: str) -> list[str]:
    """Return the paths that have the typed letters in order.

    Those whose path or file name starts with the text come first, then those that contain it.
    """
    in_order = re.compile("".join(f"[^{c}]*+{c}" for c in map(re.escape, typed)), re.I)

    def rank(path: str) -> tuple[bool, bool, int, str]:
        lower = path.lower()
        starts = lower.startswith(typed) or lower.rpartition("/")[2].startswith(typed)
        return not starts, typed not in lower, len(path), path

    return heapq.nsmallest(_MAX_PATHS, filter(in_order.match, paths), key=rank)
