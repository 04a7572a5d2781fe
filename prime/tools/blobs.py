"""Store blobs in a folder or in S3, under one prefix for each audience."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from prime.core.errors import Missing, PrimeError, UsageError
from prime.core.home import Home

MAX_BYTES = 64 * 1024**2
MOST_LISTED = 10_000
_KEY_BYTES = 900
_PART_BYTES = 200
_NO_AUDIENCE = "_own"  # the prefix without a team; no audience can have this name


class Blob(msgspec.Struct, frozen=True):
    """This describes one stored blob, without its content."""

    key: str
    size: int
    updated: float
    audience: str | None


class BlobStore:
    """The store reads and writes each audience's blobs, at a URL or in Prime's home."""

    def __init__(self, home: Home, url: str | None) -> None:
        self._url = url or str(home.data / "blobs")

    async def put(self, audience: str | None, key: str, content: bytes) -> None:
        if len(content) > MAX_BYTES:
            raise UsageError(f"A blob has at most {MAX_BYTES >> 20} MiB. Split it.")
        with self._translating_errors(key):
            await self._store.put_async(_path(audience, key), content)

    async def get(self, audience: str | None, key: str) -> bytes:
        with self._translating_errors(key):
            return bytes(await (await self._store.get_async(_path(audience, key))).bytes_async())

    async def delete(self, audience: str | None, key: str) -> None:
        with self._translating_errors(key):
            path = _path(audience, key)
            await self._store.head_async(path)  # deleting from S3 does not report a missing key
            await self._store.delete_async(path)

    async def list(self, audience: str | None, start: str = "") -> list[Blob]:
        """Return the audience's blobs whose keys begin with `start`, sorted by key."""
        found = []
        prefix = f"{audience or _NO_AUDIENCE}/"
        folder = start.rpartition("/")[0]
        with self._translating_errors(start):
            async for page in self._store.list(_path(audience, folder) if folder else prefix):
                for each in page:
                    if (key := each["path"].removeprefix(prefix)).startswith(start):
                        updated = each["last_modified"].timestamp()
                        found.append(Blob(key, each["size"], updated, audience))
                if len(found) > MOST_LISTED:
                    raise UsageError(f"There are over {MOST_LISTED:,}. Give the start of a key.")
        return sorted(found, key=lambda blob: blob.key)

    @functools.cached_property
    def _store(self) -> Any:
        from obstore import store

        if "://" not in self._url:
            return store.LocalStore(
                Path(self._url).expanduser(), mkdir=True, automatic_cleanup=True
            )
        return store.from_url(self._url, retry_config={"max_retries": 3})

    @contextlib.contextmanager
    def _translating_errors(self, key: str) -> Iterator[None]:
        """Turn the storage library's errors into Prime's, with a remedy."""
        from obstore.exceptions import BaseError

        try:
            yield
        except FileNotFoundError:
            raise Missing(f"There is no blob {key!r}. List them for their keys.") from None
        except (BaseError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            if "a directory" in cause:  # in a folder, a and a/b cannot both be files
                raise UsageError(
                    f"{key!r} clashes with a key that begins it, or that it begins."
                ) from None
            raise PrimeError(
                f"The storage failed: {cause}. Check blobs_url and its keys."
            ) from error


def _path(audience: str | None, key: str) -> str:
    """Return the path at which a blob is stored. Raise if the key is not valid."""
    parts = key.split("/")
    has_odd_part = any(part in ("", ".", "..") for part in parts)
    is_plain = key.isprintable() and not has_odd_part and "\\" not in key and "#" not in key
    if (
        not is_plain
        or len(key.encode()) > _KEY_BYTES
        or max(len(p.encode()) for p in parts) > _PART_BYTES
    ):
        raise UsageError(f"{key[:100]!r} is no key. Write it as reports/may.csv, with no # or \\.")
    return f"{audience or _NO_AUDIENCE}/{key}"
