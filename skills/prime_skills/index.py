"""The index does hybrid search in LanceDB. It is only a cache, and can be deleted at any time."""

import datetime
import fcntl
import hashlib
import itertools
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime_skills import words
from prime_skills.embedder import Embedder

_FORMAT = 3
# A short English word is in too many others. None of these characters means anything to SQL.
_LONE_WORD = re.compile(r"[a-z]{4,}|(?=.*[^a-z])[a-z\u00c0-\ud7ff]+")
_BATCH = 1000
_TIDY_EVERY = 50  # writes
_NEAR = 0.3  # the cosine from which texts are taken to be on one subject
_KEPT = datetime.timedelta(hours=1)  # old versions, for those who still read them


@dataclass(frozen=True)
class IndexSource:
    """A source is a set of texts that are searched together."""

    name: str
    stamps: Callable[[], Mapping[str, str]]  # by key. One changes when its text does
    text: Callable[[str], str]


class SearchIndex:
    """The index matches texts by their words and, with an embedder, by their meaning."""

    def __init__(self, folder: Path, embedder: Embedder | None) -> None:
        """Open the index in a folder, where each embedder has a table of its own."""
        self._folder = folder / _digest(f"{_FORMAT} {embedder.name if embedder else ''}")
        self._embed = embedder
        self._table: Any = None

    def search(
        self, query: str, sources: Sequence[IndexSource], limit: int, *, sync: bool = True
    ) -> list[tuple[IndexSource, str]]:
        """Return the best matches, each as its source and key. A damaged index is rebuilt."""
        try:
            return self._search(query, sources, limit, sync=sync)
        except (OSError, RuntimeError, ValueError):  # deleted or damaged, unless it fails again
            self._table = None
            shutil.rmtree(self._folder, ignore_errors=True)
            return self._search(query, sources, limit, sync=sync)

    def _search(
        self, query: str, sources: Sequence[IndexSource], limit: int, *, sync: bool
    ) -> list[tuple[IndexSource, str]]:
        if sync or self._table is None:
            self._sync(sources)
        query = query[: words.QUERY_CHARACTERS]
        if not (wanted := set(words.terms(query))):
            return []
        named = {_digest(source.name): source for source in sources}
        plain = " ".join(words.spaced(query).replace('"', " ").split())  # quotes ask for a phrase
        if self._embed:
            [vector] = self._embed([query])
            found = self._table.search(query_type="hybrid").vector(vector).text(plain)
        else:
            found = self._table.search(plain, query_type="fts")
        rows = found.where(_among("source", list(named))).limit(2 * limit).to_list()

        def related(row: dict[str, Any]) -> bool:
            """Return whether a row is really related, as a search always finds something."""
            if self._embed and vector @ row["vector"] >= _NEAR:
                return True
            shared = wanted & set(words.terms(row["text"]))
            return len(shared) >= min(len(wanted), 2 if self._embed else 1)

        rows = [*filter(related, rows), *self._containing(plain, list(named), limit)]
        keys = dict.fromkeys((row["source"], row["key"]) for row in rows)
        return [(named[source], key) for source, key in keys][:limit]

    def _containing(self, word: str, sources: list[str], limit: int) -> list[dict[str, Any]]:
        """Find a lone word within longer ones, as many languages join endings and words to it."""
        if not _LONE_WORD.fullmatch(word := word.lower()):
            return []
        within = f"{_among('source', sources)} AND lower(text) LIKE '%{word}%'"
        return list(self._table.search().where(within).limit(limit).to_list())

    def _sync(self, sources: Sequence[IndexSource]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            table = self._open()
            self._table = table
            before = table.version
            changes = sum(self._update(source) for source in sources)
            if changes >= _TIDY_EVERY or table.version // _TIDY_EVERY > before // _TIDY_EVERY:
                table.optimize(cleanup_older_than=_KEPT)

    def _open(self) -> Any:
        import lancedb
        import pyarrow as pa
        from lancedb.index import FTS

        fields = [(name, pa.string()) for name in ("id", "source", "key", "text")]
        if self._embed:
            fields.append(("vector", pa.list_(pa.float32(), self._embed.size)))
        database = lancedb.connect(self._folder, read_consistency_interval=datetime.timedelta(0))
        table = database.create_table("texts", schema=pa.schema(fields), exist_ok=True)
        if not table.list_indices():
            table.create_index("text", config=FTS())
        return table

    def _update(self, source: IndexSource) -> int:
        """Bring a source's rows up to date, and return how many were added or deleted."""
        name = _digest(source.name)
        wanted = {_digest(repr([name, *each])): each[0] for each in source.stamps().items()}
        rows = self._table.search().where(_among("source", [name])).select(["id"]).limit(None)
        held = set(rows.to_arrow()["id"].to_pylist())
        stale = iter(held - wanted.keys())
        new = iter(wanted.keys() - held)
        while ids := list(itertools.islice(stale, _BATCH)):
            self._table.delete(_among("id", ids))
        while ids := list(itertools.islice(new, _BATCH)):
            added = [
                {"id": i, "source": name, "key": wanted[i], "text": source.text(wanted[i])}
                for i in ids
            ]
            if self._embed:
                for row, vector in zip(added, self._embed([r["text"] for r in added]), strict=True):
                    row["vector"] = vector
            self._table.add([row | {"text": words.spaced(row["text"])} for row in added])
        return len(held ^ wanted.keys())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def _among(column: str, digests: list[str]) -> str:
    """Return an SQL condition. Sources and ids are digests, so no name is ever read as SQL."""
    return f"{column} IN ({', '.join(map(repr, digests))})"
