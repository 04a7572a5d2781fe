"""Find entries on shelves: by their words while they are few, and else through the index."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from prime_skills import words
from prime_skills.entry import SkillError
from prime_skills.folder import EntryFolder, StoredEntry
from prime_skills.index import IndexSource, SearchIndex

FEW = 50  # entries on a shelf. Reading so many is quicker than importing LanceDB
_REST = 100  # times as long as a look at every file takes, before the next


class EntryFinder:
    def __init__(
        self,
        index: Callable[[], SearchIndex],
        complain: Callable[[str], None],
        vet: Callable[[StoredEntry], StoredEntry | None] = lambda stored: stored,
    ) -> None:
        """`vet` gives what is to stand for an entry that was read, if anything is."""
        self._vet = vet
        self._index, self._complain = index, complain
        self._keys: dict[EntryFolder, tuple[int, list[str]]] = {}
        self._synced: tuple[object, float] = None, 0.0  # in which state, and until when that holds
        self._scanning = 0.0
        self._lock = threading.Lock()

    def read(self, shelf: EntryFolder, key: str) -> StoredEntry | None:
        """One bad file hides no other."""
        try:
            stored = _read(shelf, key, stamp) if (stamp := shelf.stamp(key)) else shelf.read(key)
            return stored and self._vet(stored)
        except SkillError as error:
            self._complain(str(error))
            return None

    def all(self, folders: Iterable[EntryFolder]) -> list[StoredEntry]:
        return _unique(self.read(shelf, key) for shelf in folders for key in shelf.list_keys())

    def is_small(self, shelf: EntryFolder) -> bool:
        changed, known = _changed(shelf), self._keys.get(shelf)
        if not known or known[0] != changed or len(known[1]) <= FEW:
            known = self._keys[shelf] = changed, shelf.list_keys()
        return len(known[1]) <= FEW

    def find(
        self, query: str, folders: Sequence[EntryFolder], limit: int, generation: int
    ) -> list[StoredEntry]:
        if not all(map(self.is_small, folders)):
            return self.search(query, folders, limit, generation)
        entries = self.all(folders)
        return [
            entries[at]
            for at in words.rank(query, [each.entry.searchable for each in entries])[:limit]
        ]

    def search(
        self, query: str, folders: Sequence[EntryFolder], limit: int, generation: int
    ) -> list[StoredEntry]:
        """Prime's own edits count at once, as they raise the `generation`."""
        sources = {self._source(shelf): shelf for shelf in folders}
        with self._lock:
            state, until = self._synced
            now = generation, [(shelf, _changed(shelf)) for shelf in folders]
            due, self._scanning = state != now or time.monotonic() >= until, 0.0
            hits = self._index().search(query, list(sources), limit, sync=due)
            if due:
                self._synced = now, time.monotonic() + _REST * self._scanning
        return _unique(self.read(sources[source], key) for source, key in hits)

    def _source(self, shelf: EntryFolder) -> IndexSource:
        def stamps() -> dict[str, str]:
            started, found = time.monotonic(), shelf.stamps()
            self._scanning += time.monotonic() - started
            return {key: stamp for key, stamp in found.items() if key.isprintable()}

        def text(key: str) -> str:
            return stored.entry.searchable if (stored := self.read(shelf, key)) else ""

        return IndexSource(str(shelf.folder), stamps, text)


@functools.lru_cache(8 * FEW)
def _read(shelf: EntryFolder, key: str, stamp: str) -> StoredEntry | None:
    return shelf.read(key)


def _changed(shelf: EntryFolder) -> int:
    return shelf.folder.stat().st_mtime_ns if os.path.exists(shelf.folder) else 0


def _unique(found: Iterable[StoredEntry | None]) -> list[StoredEntry]:
    """Of those with one name, the first counts."""
    named: dict[tuple[str, str], StoredEntry] = {}
    for stored in filter(None, found):
        named.setdefault((stored.shelf.kind, stored.entry.name), stored)
    return list(named.values())
